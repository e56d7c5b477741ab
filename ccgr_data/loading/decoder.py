"""From checked members to samples and batches: decode, pick frames, crop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ccgr_data._runtime.threads import stop_if_abandoned
from ccgr_data.catalog.hashing import Hashes
from ccgr_data.loading.collation import Batch, Sample, collate
from ccgr_data.loading.delivery import Delivery
from ccgr_data.loading.frames import Frames
from ccgr_data.loading.order import Numbers
from ccgr_data.loading.padding import padded
from ccgr_data.loading.subset import Members, Subset
from ccgr_data.modalities import MODALITIES

Array = NDArray[Any]


class Fetched(NamedTuple):
    """Rows of a subset, the seeds of their clips, and their members."""

    numbers: Numbers
    seeds: Hashes
    members: Members


@dataclass(frozen=True)
class Decoder:
    subset: Subset
    frames: Frames | None
    crop: bool
    rgb_size: tuple[int, int] | None
    transform: Callable[[Sample], Sample] | None

    def samples(self, fetched: Fetched) -> list[Sample]:
        """Samples, before the transform."""
        columns = self.subset.about(fetched.numbers)
        for modality, _, clips in self._clips(fetched):
            kind = MODALITIES[modality].dtype
            columns[modality] = [
                torch.from_numpy(np.require(clip, kind, ["C", "W"])) for clip in clips
            ]
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def load(self, numbers: Numbers, seeds: Hashes) -> list[Sample]:
        """Finished samples, read and decoded on the caller's thread."""
        samples = self.samples(Fetched(numbers, seeds, self.subset.read(numbers)))
        return [self.finish(sample) for sample in samples]

    def finish(self, sample: Sample) -> Sample:
        return self.transform(sample) if self.transform else sample

    def batch(self, fetched: Fetched, delivery: Delivery) -> Batch:
        """The same as collating the samples, but each clip is written straight into its place."""
        if self.transform:
            return collate([self.finish(sample) for sample in self.samples(fetched)])
        batch: Batch = {
            name: values if isinstance(values[0], str) else torch.from_numpy(np.array(values))
            for name, values in self.subset.about(fetched.numbers).items()
        }
        for modality, lengths, clips in self._clips(fetched):
            declared = MODALITIES[modality]
            as_declared = getattr(torch, declared.dtype.__name__)
            dtype = delivery.image_dtype if declared.is_image else as_declared
            scale = declared.is_image and dtype != torch.uint8
            groups, empty = (clip[None] for clip in clips), partial(delivery.empty, dtype=dtype)
            batch[modality] = padded(modality, batch["key"], lengths, groups, empty, scale=scale)
            batch[f"{modality}_length"] = torch.tensor(lengths)
        return batch

    def _clips(self, fetched: Fetched) -> Iterator[tuple[str, list[int], Iterator[Array]]]:
        """For each modality, the clips' lengths and the clips, which are decoded one at a time."""
        stored = {name: rows["frames"][fetched.numbers] for name, rows in self.subset.rows.items()}
        shortest = np.min(list(stored.values()), axis=0)
        common = self.frames.pick(fetched.seeds, shortest) if self.frames else None
        for modality, lengths in stored.items():
            picks = common
            if picks and (lengths != shortest).any():  # the same moments, on a longer timeline
                picks = [
                    (2 * pick + 1) * length // (2 * short)
                    for pick, length, short in zip(picks, lengths, shortest, strict=True)
                ]
            clips = self._decode(modality, fetched, lengths.tolist(), picks)
            yield modality, list(map(len, picks)) if picks else lengths.tolist(), clips

    def _decode(
        self, modality: str, fetched: Fetched, lengths: list[int], picks: list[Numbers] | None
    ) -> Iterator[Array]:
        declared = MODALITIES[modality]

        def view(stored: Array) -> Array:
            frames = declared.as_loaded(stored)
            return declared.crop(frames) if self.crop else frames

        codes = self.subset.codes[fetched.numbers].tolist()
        for number, member in enumerate(fetched.members[modality]):
            pick = picks[number] if picks else None
            clip = self.subset.store.decode(
                modality, codes[number], lengths[number], member, pick, view
            )
            if declared.may_be_video:
                stop_if_abandoned()  # a batch of video takes seconds
            yield declared.resize(clip, self.rgb_size) if self.rgb_size else clip
