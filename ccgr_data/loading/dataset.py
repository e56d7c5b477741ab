"""`GaitDataset`, which opens any store."""

import os
from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from PIL.Image import Image

from ccgr_data._runtime.devices import Device
from ccgr_data._runtime.filters import FILTERS, Filters, Names
from ccgr_data._runtime.hashing import mix
from ccgr_data._runtime.names import choose, unknown
from ccgr_data.catalog import Person
from ccgr_data.datasets import DatasetInfo
from ccgr_data.errors import UsageError
from ccgr_data.loading.arguments import given_rank, height_and_width, whole_number
from ccgr_data.loading.clips import Frames
from ccgr_data.loading.collate import Sample
from ccgr_data.loading.decoder import Decoder
from ccgr_data.loading.fields import Fields, named_fields
from ccgr_data.loading.indexed import Indexed
from ccgr_data.loading.passes import EpochCounter
from ccgr_data.loading.resume import Resumable, Steps
from ccgr_data.loading.rows import ShapeCount, Subset
from ccgr_data.loading.sampling import Preparation, Sampling, StreamSettings
from ccgr_data.loading.streams import (
    Batches,
    BatchMaker,
    IdentityBatches,
    SampledBatches,
    Sampler,
    Samples,
    sample_steps,
)
from ccgr_data.modalities import Modality, RGBFit, make_fit, modality_name
from ccgr_data.modalities.base import Shape
from ccgr_data.roots import Root, open_store
from ccgr_data.selection import as_list
from ccgr_data.store import Store
from ccgr_data.store.download import download
from ccgr_data.store.format.limits import MAX_FRAMES
from ccgr_data.viewing.sheet import draw_rows

if TYPE_CHECKING:
    from typing_extensions import Unpack
    from webdataset import DataPipeline


class GaitDataset(Resumable):
    """Gait sequences from a store on disk or at any fsspec URL, as a torch IterableDataset.

        ds = GaitDataset("s3://lab/casia", conditions=["nm-*", "bg-01"], frames=30)
        for batch in ds.identity_batches(8, 16, device="cuda", dtype=torch.float32): ...

    Filters combine with AND, and one value works where a list does. `split` is "train" unless you
    say otherwise. Iteration and `len` cover this rank's share; `indexed()` and `table` cover the
    whole selection. docs/reference.md describes each argument.
    """

    def __init__(
        self,
        root: Root = None,
        *,
        modality: Names = "silhouette",
        frames: int | tuple[int, int] | Frames | None = None,
        unequal: Literal["refuse", "skip", "resample"] = "refuse",
        crop: bool = False,
        rgb_size: int | tuple[int, int] | None = None,
        rgb_fit: RGBFit = "stretch",
        transform: Callable[[Sample], Sample] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        cache: bool | str | os.PathLike[str] = True,
        cache_size: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **filters: "Unpack[Filters]",
    ) -> None:
        modalities = list(dict.fromkeys(map(modality_name, as_list(modality) or [modality])))
        for name in filters.keys() - FILTERS.keys():
            raise unknown("argument", name, [*FILTERS, *signature(GaitDataset).parameters])
        clips = frames if frames is None or isinstance(frames, Frames) else Frames(frames)
        policy = choose("value of unequal", unequal, ("refuse", "skip", "resample"))
        size = height_and_width("rgb_size", rgb_size)
        make_fit(size, rgb_fit)  # refuses a wrong one now, and not at the first batch
        seed = whole_number("seed", seed, 0, 2**64 - 1)
        given = given_rank(rank, world_size)

        store = open_store(root, storage_options, cache, cache_size)
        fields = self._fields(store)
        selection = store.selection(**{**filters, "split": filters.get("split") or "train"})
        self._subset = subset = Subset(store, modalities, selection, policy == "skip", fields)
        if clips and policy == "refuse":
            subset.refuse_unequal('Pass unequal="skip" or unequal="resample".')
        decoder = Decoder(subset, clips, crop, size, transform, rgb_fit)
        super().__init__(Sampling(decoder, bool(shuffle), seed, given), EpochCounter())
        self._endless_streams = EpochCounter()

    @property
    def root(self) -> str:
        """Where the store is, without any credentials."""
        return str(self._subset.store.location)

    @property
    def synthetic(self) -> bool:
        return self._subset.store.synthetic

    @property
    def dataset(self) -> DatasetInfo:
        """Which dataset the store holds, with its partition and its protocol."""
        return self._subset.store.dataset

    @property
    def subjects(self) -> tuple[str, ...]:
        """The selection's subjects. `subjects[label]` is the subject with that label."""
        return self._subset.subjects

    @property
    def qualified_subjects(self) -> tuple[str, ...]:
        """The same among the people of all datasets, such as "casia-b:001"."""
        return tuple(map(self.dataset.qualified, self._subset.subjects))

    @property
    def ids(self) -> NDArray[np.int64]:
        """A number for each row of `table`, which depends on its key alone."""
        return self._subset.ids.astype(np.int64)

    @property
    def from_old_store(self) -> NDArray[np.bool_]:
        """For each row of `table`, whether the sequence was first stored in format 1 or 2."""
        stored = self._subset.stored.values()
        return np.all([r["state_checksum"] != r["content_checksum"] for r in stored], axis=0)

    @property
    def preparation(self) -> Preparation:
        return self._sampling.preparation

    @property
    def table(self) -> pa.Table:
        """A row for each sequence of the whole selection, in the order of `indexed()`."""
        return self._subset.table

    @property
    def modalities(self) -> dict[str, Modality]:
        """Each modality's declaration by its name, in the order asked for."""
        return dict(self._subset.modalities)

    @property
    def filters(self) -> dict[str, list[Any]]:
        """The filters as plain lists. `GaitDataset(root, **ds.filters)` applies the same ones."""
        return self._subset.selection.filters

    @property
    def people(self) -> dict[int, Person]:
        """The store's subject table: the age and gender of each subject in it."""
        return dict(self._subset.store.manifest.people)

    @property
    def resampled(self) -> int:
        """How many of the selected sequences have modalities of unequal lengths."""
        return int(self._subset.unequal().sum())

    def frame_shapes(self) -> dict[str, dict[Shape, ShapeCount]]:
        """For each modality, the shapes of its frames before `crop`, the commonest first.

        {"silhouette": {(64, 64): ShapeCount(sequences=1433, first_key="0001/NM1/L1-000")}}
        """
        rgb_size = self._sampling.decoder.rgb_size
        return {name: self._subset.frame_shapes(name, rgb_size) for name in self._subset.rows}

    def contents_digest(self, modality: str | None = None) -> str:
        """A digest of the selection's keys and data, the same under any root, codec or format.

        It covers one modality, or all. In a store of format 1 or 2 the selection is decoded, once.
        """
        return self._subset.contents_digest(modality)

    def lengths_digest(self) -> str:
        """A digest of the selection's keys and lengths alone."""
        return self._subset.lengths_digest()

    def __len__(self) -> int:
        """How many samples a pass gives on this rank."""
        return self._sampling.length()

    @overload
    def __getitem__(self, which: int | str) -> Sample: ...
    @overload
    def __getitem__(self, which: slice) -> list[Sample]: ...
    def __getitem__(self, which: int | str | slice) -> Sample | list[Sample]:
        """By position, a sample with a new clip. By key, with the clip of the current epoch."""
        if isinstance(which, slice):
            return self._draw(range(len(self))[which])
        if not isinstance(which, str):
            return self._draw([which])[0]
        numbers = np.array([self._subset.find(which)])
        seed = self._sampling.clip_seed(self._passes.current_epoch())
        return self._sampling.decoder.load(numbers, mix(seed, self._subset.ids[numbers]))[0]

    def __getitems__(self, wanted: Sequence[int | str]) -> list[Sample]:
        """How a DataLoader over a split of this dataset asks for a batch."""
        if (
            type(self).__getitem__ is not GaitDataset.__getitem__
        ):  # do not bypass a subclass's override
            return [self[which] for which in wanted]
        return self._draw(wanted)

    def _draw(self, wanted: Sequence[int | str]) -> list[Sample]:
        ranks = self._sampling.rank.world_size
        if ranks > 1 and not all(isinstance(which, str) for which in wanted):
            raise UsageError(
                f"On {ranks} ranks, len(ds) is one rank's share, so a position is ambiguous. "
                "Index, split or sample ds.indexed(), which covers the whole selection."
            )
        return self.indexed().__getitems__(wanted)

    def __contains__(self, key: object) -> bool:
        try:
            self._subset.find(str(key))
        except (KeyError, UsageError):
            return False
        return True

    def __repr__(self) -> str:
        subset = self._subset
        facts = [
            f"{len(subset):,} {'synthetic ' * self.synthetic}sequences of "
            f"{len(subset.subjects):,} subjects",
            subset.describe_left_out(),
        ]
        what = f"{type(self).__name__} {self.root} {'+'.join(subset.rows)}"
        return f"<{what}, {subset.selection}: {'; '.join(filter(None, facts))}>"

    def samples(self, *, threads: int | None = None) -> Samples:
        """The same pass as iterating over the dataset, with a choice of decoding threads."""
        return Samples(self._sampling, self._passes, threads)

    def batches(
        self,
        size: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        threads: int | None = None,
    ) -> Batches:
        """One pass, in batches of `size` on each rank. The last may be smaller.

        With a float `dtype`, images are scaled to 0..1.
        """
        return Batches(self._sampling, self._passes, size, BatchMaker(device, dtype, threads))

    def identity_batches(
        self,
        P: int,
        K: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        threads: int | None = None,
    ) -> IdentityBatches:
        """Endless batches of P subjects x K sequences, shared out among the ranks.

        Batch n of the first stream depends on the seed, n and the selection alone. Each later
        stream has other batches, unless `set_epoch` pins them.
        """
        return IdentityBatches(
            self._sampling, self._endless_streams, P, K, BatchMaker(device, dtype, threads)
        )

    def sampled_batches(
        self,
        sampler: Sampler,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        threads: int | None = None,
    ) -> SampledBatches:
        """Endless batches of the rows that `sampler(ds, step, rng)` gives, shared among the ranks.

            ds.sampled_batches(lambda ds, step, rng: rng.choice(len(ds.table), 128))

        Every rank calls the sampler for the whole batch, so the rows must depend on its arguments
        alone. It is called a few steps ahead of the batch in use, and never by two threads at once.
        """
        maker = BatchMaker(device, dtype, threads)
        return SampledBatches(self._sampling, self._endless_streams, self, sampler, maker)

    def indexed(self) -> Indexed:
        """A plain map-style dataset over the whole selection, for any sampler or framework."""
        return Indexed(self._sampling)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._endless_streams.pin(epoch)

    def show(self, *, limit: int = 36, frames: int | None = None, size: int = 64) -> Image:
        """A contact sheet of the selection as it is stored, which a notebook displays inline.

        The options are those of `ccgr show`.
        """
        return draw_rows(
            self._subset.store,
            self._subset.stored,
            animated=False,
            limit=whole_number("limit", limit, 1, 2000),
            frames=None if frames is None else whole_number("frames", frames, 1, MAX_FRAMES),
            size=whole_number("size", size, 16, 1024),
        ).pages[0]

    def download(self) -> None:
        """Fill the cache with the selection, in large reads. A local root needs nothing."""
        download(self._subset.store, self._subset.stored)

    def webdataset(self) -> "DataPipeline":
        """The same samples as a `webdataset.DataPipeline`, with `__key__` and `__url__` added."""
        from ccgr_data.loading.webdataset import as_pipeline

        store = self._subset.store
        paths = {
            n: shard.path for n, shard in store.shards[next(iter(self._subset.stored))].items()
        }
        numbers = store.shard_of(self._subset.codes[self._subset.starts[:-1]]).tolist()
        urls = (f"{self.root}/{paths[number]}" for number in numbers)
        return as_pipeline(self, dict(zip(self.subjects, urls, strict=True)))

    def state_dict(self) -> dict[str, Any]:
        begun = self._passes.begun
        if begun and not begun.finished and begun is not self._cursor:
            raise UsageError(
                "This pass is being made by ds.batches() or ds.samples(). "
                "Save that stream's state_dict()."
            )
        return super().state_dict()

    def _fields(self, store: Store) -> Fields:
        return named_fields(store.keys)

    def _settings(self) -> StreamSettings:
        return self._sampling.pass_settings("samples")

    def _steps(self, epoch: int, start: int, position: int) -> Steps:
        return sample_steps(self._sampling, None, epoch, start, position)
