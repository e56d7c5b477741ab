"""`CCGR`, the dataset."""

import os
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cached_property
from inspect import signature
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from ccgr_data._runtime.devices import Device
from ccgr_data._runtime.filters import FILTERS, Filters, Names
from ccgr_data.catalog.hashing import mix
from ccgr_data.catalog.names import choose, unknown
from ccgr_data.catalog.selection import Selection, as_list
from ccgr_data.errors import UsageError
from ccgr_data.loading import pipeline
from ccgr_data.loading.arguments import whole_number
from ccgr_data.loading.batches import Batches, IdentityBatches, Output
from ccgr_data.loading.collation import Sample
from ccgr_data.loading.decoder import Decoder
from ccgr_data.loading.frames import Frames
from ccgr_data.loading.passes import Passes
from ccgr_data.loading.plan import Plan, default_threads, given_rank, this_worker
from ccgr_data.loading.resumable import Resumable, Steps
from ccgr_data.loading.subset import Subset
from ccgr_data.modalities import MODALITIES, modality_named
from ccgr_data.roots import Root, open_store

if TYPE_CHECKING:
    from typing_extensions import Unpack


class CCGR(Resumable):
    """Gait sequences from a store on disk or at any fsspec URL, as a torch IterableDataset.

        ds = CCGR("s3://lab/ccgr", modality="parsing", covariates=["BG", "CL"], frames=30)
        for batch in ds.identity_batches(8, 16, device="cuda", dtype=torch.float32): ...

    Filters combine with AND, and one value works where a list does. `split` is "train" unless you
    say otherwise. Iteration gives this rank's share; `len`, indexing and `table` cover the whole
    selection. docs/reference.md describes each argument.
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
        super().__init__(Passes())
        modalities = list(dict.fromkeys(map(modality_named, as_list(modality) or [modality])))
        for name in filters.keys() - FILTERS.keys():
            raise unknown("argument", name, [*FILTERS, *signature(CCGR).parameters])
        selection = Selection(**{**filters, "split": filters.get("split") or "train"})
        clips = frames if frames is None or isinstance(frames, Frames) else Frames(frames)
        policy = choose("value of unequal", unequal, ("refuse", "skip", "resample"))
        size, seed = _rgb_size(rgb_size), whole_number("seed", seed, 0, 2**64 - 1)
        given = given_rank(rank, world_size)

        store = open_store(root, storage_options, cache, cache_size)
        self._subset = subset = Subset(store, modalities, selection, policy == "skip")
        if clips and policy == "refuse":
            subset.refuse_unequal('Pass unequal="skip" or unequal="resample".')
        self._plan = Plan(Decoder(subset, clips, crop, size, transform), bool(shuffle), seed, given)

    @property
    def root(self) -> str:
        """Where the store is, without any credentials."""
        return str(self._subset.store.location)

    @property
    def synthetic(self) -> bool:
        return self._subset.store.synthetic

    @property
    def subjects(self) -> tuple[int, ...]:
        """The selection's subjects. `subjects[label]` is the subject with that label."""
        return self._subset.subjects

    @property
    def gallery(self) -> tuple[str, ...]:
        """CCGR-Mini's gallery keys, if `ccgr ingest --partition` recorded them."""
        return self._subset.store.manifest.gallery

    @cached_property
    def table(self) -> Any:
        """A pyarrow table with a row for each sequence, in the order of `ds[0]`, `ds[1]`, ..."""
        return self._subset.table()

    def __len__(self) -> int:
        return len(self._subset)

    def __getitem__(self, which: int | str) -> Sample:
        """One sample, by position or key, with the clip that the current epoch gives it."""
        numbers = np.array([self._subset.find(which)])
        seeds = mix(self._plan.clip_seed(self._passes.current_epoch()), self._subset.codes[numbers])
        fetched = pipeline.single_job(self._subset, numbers, seeds).fetch()
        return self._plan.decoder.finish(self._plan.decoder.samples(fetched)[0])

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
        modality = "+".join(subset.rows)
        return (
            f"<CCGR {self.root} {modality}, {subset.selection}: {'; '.join(filter(None, facts))}>"
        )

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
        return Batches(self._plan, self._passes, size, Output(device, dtype, threads))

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

        Batch n depends on the seed, n and the selection alone.
        """
        return IdentityBatches(self._plan, P, K, Output(device, dtype, threads))

    def download(self) -> None:
        """Fill the cache with the selection, in large reads. A local root needs nothing."""
        self._subset.store.download(self._subset.rows)

    def webdataset(self) -> Any:
        """The same samples as a `webdataset.DataPipeline`, with `__key__` and `__url__` added."""
        from ccgr_data.loading.webdataset import as_pipeline

        return as_pipeline(self, self._subset)

    def state_dict(self) -> dict[str, Any]:
        begun = self._passes.begun
        if begun and not begun.finished and begun is not self._cursor:
            raise UsageError(
                "This pass is being made by ds.batches(...). Save that stream's state_dict()."
            )
        return super().state_dict()

    def _settings(self) -> dict[str, Any]:
        return self._plan.pass_settings("samples")

    def _steps(self, epoch: int, start: int, position: int) -> Steps:
        plan, subset, worker = self._plan, self._subset, this_worker()
        order = plan.order(epoch)[start:]
        places = np.arange(start, start + len(order))
        # In store order, workers take turns at whole runs, so that each run is one read.
        turns = (
            places - start
            if plan.shuffle
            else pipeline.run_starts(subset.codes[order]).cumsum() - 1
        )
        mine = (turns % worker.world_size == worker.rank) & (places >= position)
        size = 1 if any(MODALITIES[name].may_be_video for name in subset.rows) else 32
        jobs = pipeline.pass_jobs(subset, order[mine], size, plan.clip_seed(epoch))
        with closing(pipeline.run(subset, jobs, plan.decoder.samples, default_threads())) as groups:
            for place, sample in zip(places[mine], chain.from_iterable(groups), strict=True):
                yield int(place) + 1, plan.decoder.finish(sample)


def _rgb_size(given: Any) -> tuple[int, int] | None:
    if given is None:
        return None
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    height, width = (
        whole_number("rgb_size", n, 1, 4096) for n in (given if is_pair else [given] * 2)
    )
    return height, width
