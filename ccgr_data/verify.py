"""Checking a whole store. `python -m ccgr_data.verify` is `ccgr verify`."""

import multiprocessing
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np

from ccgr_data import catalog
from ccgr_data._runtime.cores import cores
from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.threads import read_ahead
from ccgr_data.catalog.keys import CELLS, PUBLISHED_SEQUENCES
from ccgr_data.catalog.names import Record
from ccgr_data.errors import DataError
from ccgr_data.modalities import COMPANIONS
from ccgr_data.modalities.base import Shape
from ccgr_data.roots import Root, open_store
from ccgr_data.store import Store
from ccgr_data.store.audit import Audit, Fault, audit_shard, prepare_worker
from ccgr_data.store.format.frame_shapes import format_shape
from ccgr_data.store.format.index import Rows, rows_of
from ccgr_data.store.format.manifest import Contents, Gap
from ccgr_data.store.io.location import ForbiddenError

_CAN_FORK = sys.platform == "linux"  # Windows has no fork, and on macOS it is unsafe


class Coverage(Record):
    """How much of CCGR one modality holds. Holes are normal: the full set fills 91% of the grid."""

    sequences: int
    subjects: int
    percent_of_grid: float
    percent_of_published: dict[str, float]
    subjects_not_in_catalog: list[int]
    # None in a quick check.
    one_frame: int | None = None
    with_nan: int | None = None
    frame_sizes: dict[str, int] | None = None  #: sequences by size, such as "64x64"


class Verification(Record):
    root: str
    synthetic: bool
    quick: bool
    passed_over: list[str]  #: modalities that this release cannot read, and so has not checked
    coverage: dict[str, Coverage]
    unequal_lengths: int | None  #: sequences whose modalities differ in length
    gaps: tuple[Gap, ...]
    faults: list[Fault]

    @property
    def ok(self) -> bool:
        return not self.faults


def verify(
    root: Root = None, *, quick: bool = False, storage_options: Mapping[str, Any] | None = None
) -> Verification:
    """Check the manifest, the indexes and the shards against each other, using every core.

        result = verify("s3://lab/ccgr")
        result.ok, result.faults, result.coverage["silhouette"].frame_sizes

    `quick` checks only that every file is there and has the right size. With no store, this raises.
    """
    store = open_store(root, storage_options, cache=False)
    faults, coverage, indexes = [], {}, {}
    for modality, contents in store.manifest.modalities.items():
        sizes = _sizes(store, modality)
        for file in (contents.index, *contents.shards):
            if (size := sizes.get(file.path)) != file.size:
                cause = "is missing" if size is None else f"has {size:,} of {file.size:,} bytes"
                faults.append(Fault(file.path, None, cause))
        coverage[modality] = _coverage(contents)
        if quick or contents.index.path not in sizes:
            continue
        try:
            rows = store.rows(modality)
        except DataError as error:
            faults.append(Fault(contents.index.path, None, str(error)))
            continue
        if modality not in COMPANIONS:
            indexes[modality] = rows
        audits = list(_audit(store, modality, rows, sizes))
        faults += [fault for audit in audits for fault in audit.faults]
        coverage[modality] = _with_details(coverage[modality], rows, audits)
    return Verification(
        root=str(store.location),
        synthetic=store.synthetic,
        quick=quick,
        passed_over=list(store.manifest.unknown),
        coverage=coverage,
        unequal_lengths=_count_unequal(list(indexes.values())) if indexes else None,
        gaps=store.manifest.gaps,
        faults=faults,
    )


def _sizes(store: Store, modality: str) -> dict[str, int]:
    """The size of each of a modality's files that exists."""
    location, contents = store.location, store.contents(modality)
    if location.is_s3:  # one listing instead of a request for each file, where that is allowed
        with suppress(ForbiddenError):
            return location.sizes(modality)

    def size(name: str) -> int | None:
        try:
            return location.size(name)
        except ForbiddenError:
            if location.is_s3:  # without permission to list, S3 answers 403 for a missing key
                return None
            raise

    names = [file.path for file in (contents.index, *contents.shards)]
    sizes = read_ahead(size, names, 16, 16) if location.is_s3 else map(size, names)
    return {name: found for name, found in zip(names, sizes, strict=True) if found is not None}


def _audit(store: Store, modality: str, rows: Rows, sizes: dict[str, int]) -> Iterator[Audit]:
    shards = [shard for shard in store.contents(modality).shards if sizes.get(shard.path)]
    own_rows = [rows_of(rows, shard.subject) for shard in shards]
    with ExitStack() as stack:
        pool = _pool()
        stack.callback(pool.shutdown, cancel_futures=True)
        check = partial(
            audit_shard, store.location, store.modalities[modality], store.codec(modality)
        )
        audits = pool.map(check, shards, own_rows)  # forks before the bar's thread starts
        advance = stack.enter_context(progress(f"Checking {modality}", sum(s.size for s in shards)))
        for shard, audit in zip(shards, audits, strict=True):
            advance(shard.size)
            yield audit


def _pool() -> Executor:
    """Processes if they can be forked, because webdataset's reader holds the GIL. Else threads.

    A process that is started in any other way would run the user's script again.
    """
    if _CAN_FORK:
        return ProcessPoolExecutor(cores(), multiprocessing.get_context("fork"), prepare_worker)
    return ThreadPoolExecutor(cores())


def _coverage(contents: Contents) -> Coverage:
    subjects = {shard.subject for shard in contents.shards}
    percent = 100 * contents.sequences
    return Coverage(
        sequences=contents.sequences,
        subjects=len(subjects),
        percent_of_grid=percent / (len(catalog.SUBJECTS) * CELLS),
        percent_of_published={name: percent / n for name, n in PUBLISHED_SEQUENCES.items()},
        subjects_not_in_catalog=sorted(subjects - {subject.id for subject in catalog.SUBJECTS}),
    )


def _with_details(coverage: Coverage, rows: Rows, audits: list[Audit]) -> Coverage:
    shapes = Counter[Shape]()
    for audit in audits:
        shapes.update(audit.frame_shapes)
    details = {
        "one_frame": int(np.count_nonzero(rows["frames"] == 1)),
        "with_nan": sum(audit.with_nan for audit in audits),
        "frame_sizes": {format_shape(shape): count for shape, count in shapes.most_common()},
    }
    return coverage.model_copy(update=details)


def _count_unequal(indexes: list[Rows]) -> int:
    longest = np.zeros(max(rows["code"][-1] for rows in indexes) + 1, np.int32)
    for rows in indexes:
        longest[rows["code"]] = np.maximum(longest[rows["code"]], rows["frames"])
    shorter = [rows["code"][rows["frames"] < longest[rows["code"]]] for rows in indexes]
    return len(np.unique(np.concatenate(shorter)))


if __name__ == "__main__":
    from ccgr_data.cli import main

    main(["verify", *sys.argv[1:]])
