"""From checked members to samples and batches: decode, pick frames, crop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from ccgr_data.catalog.hashing import Hashes
from ccgr_data.loading.collation import Batch, Sample, collate
from ccgr_data.loading.delivery import Delivery
from ccgr_data.loading.frames import Frames, same_moments
from ccgr_data.loading.order import Numbers
from ccgr_data.loading.padding import padded
from ccgr_data.loading.subset import Members, Subset
from ccgr_data.modalities import MODALITIES
from ccgr_data.modalities.base import Array
from ccgr_data.store.codecs import Member
from ccgr_data.store.index import Rows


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

    def _clips(self, fetched: Fetched) -> Iterator[tuple[str, list[int], Iterator[Array]]]:
        """For each modality, the clips' lengths, and the clips in groups as `padded` takes them."""
        stored = {name: rows[fetched.numbers] for name, rows in self.subset.rows.items()}
        shortest = reduce(np.minimum, (rows["frames"] for rows in stored.values()))
        common, counts = self.frames.pick(fetched.seeds, shortest) if self.frames else (None, None)
        for modality, rows in stored.items():
            picks, lengths = common, rows["frames"]
            if picks is not None and len(stored) > 1 and (lengths != shortest).any():
                picks = same_moments(picks, lengths[:, None], shortest[:, None])
            groups = self._decode(modality, rows, fetched.members[modality], picks)
            yield modality, counts or lengths.tolist(), groups

    def _decode(
        self, modality: str, rows: Rows, members: list[Member], picks: Numbers | None
    ) -> Iterator[Array]:
        declared = MODALITIES[modality]

        def view(stored: Array) -> Array:
            frames = declared.as_loaded(stored)
            return declared.crop(frames) if self.crop else frames

        groups = self.subset.store.decode_many(modality, rows, members, picks, view)
        if (size := self.rgb_size) and declared.may_be_video:
            return (declared.resize(clip, size)[None] for clip in chain.from_iterable(groups))
        return groups
