"""From checked members to samples and batches: decode, pick frames, crop."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from ccgr_data.catalog.hashing import Hashes
from ccgr_data.loading.clips import Frames, same_moments
from ccgr_data.loading.collate import Batch, Sample, collate
from ccgr_data.loading.delivery import Delivery
from ccgr_data.loading.order import Numbers
from ccgr_data.loading.padding import padded
from ccgr_data.loading.rows import Members, Subset
from ccgr_data.modalities import COMPANIONS, MODALITIES
from ccgr_data.modalities.base import Array
from ccgr_data.store.format.index import Rows
from ccgr_data.store.format.packed import Packed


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
        columns: dict[str, Sequence[object]] = {**self.subset.about(fetched.numbers)}
        for modality, lengths, groups in self._clips(fetched):
            dtype = MODALITIES[modality].dtype
            # Copies, so that a sample that is kept does not keep its whole group.
            clips = (clip.copy() if len(group) > 1 else clip for group in groups for clip in group)
            columns[modality] = [
                torch.from_numpy(np.require(clip[:length], dtype, ["C", "W"]))
                for clip, length in zip(clips, lengths, strict=True)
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
        for modality, lengths, groups in self._clips(fetched):
            declared = MODALITIES[modality]
            as_declared = getattr(torch, declared.dtype.__name__)
            dtype = delivery.image_dtype if declared.is_image else as_declared
            scale = declared.is_image and dtype != torch.uint8
            empty = partial(delivery.empty, dtype=dtype)
            batch[modality] = padded(modality, batch["key"], lengths, groups, empty, scale=scale)
            batch[f"{modality}_length"] = torch.from_numpy(np.array(lengths, np.int64))
        return batch

    def _clips(self, fetched: Fetched) -> Iterator[tuple[str, list[int], Iterable[Array]]]:
        """For each modality, the clips' lengths, and the clips in groups as `padded` takes them."""
        stored = {name: rows[fetched.numbers] for name, rows in self.subset.stored.items()}
        shortest = reduce(np.minimum, (rows["frames"] for rows in stored.values()))
        common, counts = self.frames.pick(fetched.seeds, shortest) if self.frames else (None, None)
        for modality, rows in stored.items():
            picks, lengths = common, rows["frames"]
            if picks is not None and len(stored) > 1 and (lengths != shortest).any():
                picks = same_moments(picks, lengths[:, None], shortest[:, None])
            groups = self._decode(modality, rows, fetched.members[modality], picks)
            for name, finished in self._made_from(modality, groups).items():
                yield name, counts or lengths.tolist(), finished

    def _decode(
        self, modality: str, rows: Rows, members: Packed, picks: Numbers | None
    ) -> Iterator[Array]:
        declared = MODALITIES[modality]

        def view(stored: Array) -> Array:
            frames = declared.as_loaded(stored)
            return declared.crop(frames) if self.crop else frames

        return self.subset.store.decode_many(modality, rows, members, picks, view)

    def _made_from(self, modality: str, groups: Iterator[Array]) -> dict[str, Iterable[Array]]:
        """The modalities that these decoded clips give: their own, and those measured from them."""
        names = [n for n in self.subset.rows if self.subset.measured.get(n, n) == modality]
        if names == [modality] and not (self.rgb_size and MODALITIES[modality].may_be_video):
            return {modality: groups}
        # Clip by clip, so that a video is decoded once and only one is held at its full size.
        clips = ([self._make(name, clip) for name in names] for clip in chain.from_iterable(groups))
        return dict(zip(names, zip(*clips, strict=True), strict=True))

    def _make(self, name: str, clip: Array) -> Array:
        """A group of one clip."""
        if name in self.subset.measured:
            return COMPANIONS[name].measure(clip)[None]
        return (MODALITIES[name].resize(clip, self.rgb_size) if self.rgb_size else clip)[None]
