"""From a job's rows to samples or a batch: pick frames, read, decode, crop."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import chain
from typing import TypeVar

import numpy as np
import torch

from ccgr_data._runtime.hashing import Hashes
from ccgr_data._runtime.threads import stop_if_abandoned
from ccgr_data.loading.clips import Frames, same_moments
from ccgr_data.loading.collate import (
    Batch,
    ClipList,
    Clips,
    PaddedClips,
    Sample,
    collate,
    declared,
)
from ccgr_data.loading.delivery import Delivery
from ccgr_data.loading.order import Numbers
from ccgr_data.loading.pipeline import Job, single_job
from ccgr_data.loading.resizing import Resizer
from ccgr_data.loading.rows import Subset
from ccgr_data.modalities import Fit, RGBFit, make_fit
from ccgr_data.modalities.base import Array
from ccgr_data.store.decode import decode_members, read_frames
from ccgr_data.store.format.index import Rows
from ccgr_data.store.format.members import Member, is_video

C = TypeVar("C", bound=Clips)


@dataclass(frozen=True)
class Decoder:
    subset: Subset
    frames: Frames | None
    crop: bool
    rgb_size: tuple[int, int] | None
    transform: Callable[[Sample], Sample] | None
    rgb_fit: RGBFit = "stretch"

    def samples(self, job: Job) -> list[Sample]:
        """Samples, before the transform."""
        modalities = self.subset.modalities
        clips = self._decode(job, lambda name, lengths: ClipList(lengths, modalities[name].dtype))
        columns = self.subset.about(job.numbers) | {n: c.tensors for n, c in clips.items()}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def load(self, numbers: Numbers, seeds: Hashes) -> list[Sample]:
        """Finished samples, read and decoded on the caller's thread."""
        return list(map(self.finish, self.samples(single_job(self.subset, numbers, seeds))))

    def finish(self, sample: Sample) -> Sample:
        return declared(
            self.transform(sample) if self.transform else sample, self.subset.modalities
        )

    def batch(self, job: Job, delivery: Delivery) -> Batch:
        """The same as collating the samples, but each clip is written straight into its place."""
        if self.transform:
            return collate([self.finish(sample) for sample in self.samples(job)])
        batch = self.subset.batch_fields(job.numbers)

        def padded(name: str, lengths: list[int]) -> PaddedClips:
            modality = self.subset.modalities[name]
            dtype = torch.from_numpy(np.empty(0, modality.dtype)).dtype
            scale = modality.is_image and delivery.image_dtype != dtype
            empty = partial(delivery.empty, dtype=delivery.image_dtype if scale else dtype)
            return PaddedClips(name, batch["key"], lengths, empty, scale=scale)

        for name, clips in self._decode(job, padded).items():
            batch[name] = clips.finish()
            batch[f"{name}_length"] = torch.from_numpy(np.array(clips.lengths, np.int64))
        return batch

    @cached_property
    def _fit(self) -> Fit | None:
        return make_fit(self.rgb_size, self.rgb_fit)

    @cached_property
    def _resizers(self) -> dict[str, Resizer]:
        names = (name for name, kind in self.subset.source_modalities.items() if kind.may_be_video)
        return {n: Resizer(self.subset.store, n, self._fit) for n in names} if self._fit else {}

    def _decode(self, job: Job, collector: Callable[[str, list[int]], C]) -> dict[str, C]:
        """Decode each modality into `collector(name, the lengths of its clips)`."""
        subset, results = self.subset, dict[str, C]()
        stored = {name: rows[job.numbers] for name, rows in subset.stored.items()}
        shortest = reduce(np.minimum, (rows["frames"] for rows in stored.values()))
        common, counts = self.frames.pick(job.seeds, shortest) if self.frames else (None, None)
        for source, rows in stored.items():
            picks, lengths = common, rows["frames"]
            if picks is not None and len(stored) > 1 and (lengths != shortest).any():
                picks = same_moments(picks, lengths[:, None], shortest[:, None])
            names = [name for name in subset.rows if subset.measured.get(name, name) == source]
            outputs = {name: collector(name, counts or lengths.tolist()) for name in names}
            self._fill(outputs, job, source, rows, picks)
            results |= outputs
        return results

    def _fill(
        self, outputs: Mapping[str, Clips], job: Job, name: str, rows: Rows, picks: Numbers | None
    ) -> None:
        """Read a stored modality, and add its clips and any measured from them to `outputs`."""
        store, fetcher = self.subset.store, self.subset.fetchers[name]
        modality, picked = store.modalities[name], None if picks is None else picks.shape[1]
        fit = self._fit if modality.may_be_video else None
        is_measured = outputs.keys() != {name}
        resize = self._resizers[name].for_rows(rows, picks) if fit else None

        def view(stored: Array) -> Array:
            frames = modality.as_loaded(stored)
            return modality.crop(frames) if self.crop else frames

        groups: Iterator[Array]
        if not is_measured and (tables := fetcher.tables(rows, picked)):
            allocate = np.empty if fit else outputs[name].allocate
            groups = read_frames(fetcher, rows, tables, picks, view, allocate)
        else:
            members = job.members(name)
            if is_measured or (modality.may_be_video and any(map(is_video, members))):
                for n, member in enumerate(members):
                    picked_frames = None if picks is None else picks[n]
                    if is_measured or is_video(member):
                        self._add_video(outputs, name, rows[n], member, picked_frames)
                    else:
                        code, length = int(rows[n]["code"]), int(rows[n]["frames"])
                        clip = store.decode(name, code, length, member, picked_frames)
                        outputs[name].add((resize(n, clip) if resize else clip)[None])
                return
            groups = decode_members(store, name, rows, members, picks, view)
        if resize:
            groups = (resize(n, clip)[None] for n, clip in enumerate(chain.from_iterable(groups)))
        for group in groups:
            outputs[name].add(group)

    def _add_video(
        self,
        outputs: Mapping[str, Clips],
        name: str,
        row: np.void,
        member: Member,
        picks: Numbers | None,
    ) -> None:
        """Decode a member once, for its fitted frames and for the sizes of their contents."""
        stop_if_abandoned()  # a batch of videos takes seconds
        store, fit, code, length = (
            self.subset.store,
            self._fit,
            int(row["code"]),
            int(row["frames"]),
        )
        count, out, ratios = length if picks is None else len(picks), None, None
        for measured in outputs.keys() - {name}:
            self.subset.check_measurable(measured, code, member)
            ratios = np.empty((count, 2), np.int64)
        if fit and name in outputs:
            out = outputs[name].allocate((count, 3, fit.height, fit.width), np.dtype(np.uint8))
        clip = store.decode(name, code, length, member, picks, fit=fit, out=out, ratios=ratios)
        for field, output in outputs.items():
            output.add((clip if field == name or ratios is None else ratios)[None])
