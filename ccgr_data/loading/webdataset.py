"""A selection as a webdataset pipeline, for code that composes those."""

from collections.abc import Iterable, Iterator
from typing import Any

import webdataset as wds

Sample = dict[str, Any]


class _Pipeline(wds.DataPipeline, wds.FluidInterface):  # type: ignore[misc]
    """Has `.map`, `.shuffle`, `.to_tuple`, `.batched` and the rest, as `wds.WebDataset` does."""

    def decode(self, *handlers: object, **options: object) -> wds.DataPipeline:
        """Samples are decoded already, so this only applies to bytes that a later stage added."""
        return super().decode(*handlers, **{**options, "partial": True})


class _AddNames:
    def __init__(self, urls: dict[Any, str]) -> None:
        self._urls = urls

    def __call__(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for sample in samples:
            if isinstance(sample, dict) and sample.keys() >= {"key", "subject"}:
                sample = {
                    "__key__": sample["key"],
                    "__url__": self._urls[sample["subject"]],
                } | sample
            yield sample


def as_pipeline(samples: Iterable[Sample], urls: dict[Any, str]) -> wds.DataPipeline:
    """A pipeline whose source is `samples`. `urls` has each subject's shard."""
    return _Pipeline(samples, _AddNames(urls))
