"""Checking a whole store. `python -m ccgr_data.verify` is `ccgr verify`."""

import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from ccgr_data import catalog
from ccgr_data._runtime.cores import cores
from ccgr_data._runtime.progress import progress
from ccgr_data.catalog.keys import CELLS, PUBLISHED_SEQUENCES
from ccgr_data.catalog.names import Record
from ccgr_data.errors import DataError
from ccgr_data.roots import Root, open_store
from ccgr_data.store import Store
from ccgr_data.store.audit import Audit, Fault, audit_shard, prepare_worker
from ccgr_data.store.index import Rows, rows_of
from ccgr_data.store.manifest import Contents, Gap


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


class Verification(Record):
    root: str
    synthetic: bool
    quick: bool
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
    """Check manifest, index and shards against each other, on one process a core.

    `quick` checks only that every file is there and has the right size. With no store, this raises.
    """
    store = open_store(root, storage_options, cache=False)
    faults, coverage, indexes = [], {}, {}
    for modality, contents in store.manifest.modalities.items():
        files = (contents.index, *contents.shards)
        if store.location.is_s3:  # one listing instead of a request for each file
            sizes = store.location.sizes(modality)
        else:  # not every filesystem can list
            sizes = {f.path: n for f in files if (n := store.location.size(f.path)) is not None}
        for file in files:
            if (size := sizes.get(file.path)) != file.size:
                cause = "is missing" if size is None else f"has {size:,} of {file.size:,} bytes"
                faults.append(Fault(file.path, None, cause))
        details = {}
        if not quick and contents.index.path in sizes:
            try:
                indexes[modality] = rows = store.rows(modality)
            except DataError as error:
                faults.append(Fault(contents.index.path, None, str(error)))
            else:
                audits = list(_audit(store, modality, rows, sizes))
                faults += [fault for audit in audits for fault in audit.faults]
                details["one_frame"] = int(np.count_nonzero(rows["frames"] == 1))
                details["with_nan"] = sum(audit.with_nan for audit in audits)
        coverage[modality] = _coverage(contents, **details)
    return Verification(
        root=str(store.location),
        synthetic=store.synthetic,
        quick=quick,
        coverage=coverage,
        unequal_lengths=_count_unequal(list(indexes.values())) if indexes else None,
        gaps=store.manifest.gaps,
        faults=faults,
    )


def _audit(store: Store, modality: str, rows: Rows, sizes: dict[str, int]) -> Iterator[Audit]:
    # Processes, because webdataset's reader is pure Python.
    shards = [shard for shard in store.contents(modality).shards if sizes.get(shard.path)]
    own_rows = [rows_of(rows, shard.subject) for shard in shards]
    with ExitStack() as stack:
        pool = ProcessPoolExecutor(cores(), initializer=prepare_worker)
        stack.callback(pool.shutdown, cancel_futures=True)
        check = partial(audit_shard, store.location, modality, store.codec(modality))
        audits = pool.map(check, shards, own_rows)  # forks before the bar's thread starts
        advance = stack.enter_context(progress(f"Checking {modality}", sum(s.size for s in shards)))
        for shard, audit in zip(shards, audits, strict=True):
            advance(shard.size)
            yield audit


def _coverage(contents: Contents, **details: int) -> Coverage:
    subjects = {shard.subject for shard in contents.shards}
    percent = 100 * contents.sequences
    return Coverage(
        sequences=contents.sequences,
        subjects=len(subjects),
        percent_of_grid=percent / (len(catalog.SUBJECTS) * CELLS),
        percent_of_published={name: percent / n for name, n in PUBLISHED_SEQUENCES.items()},
        subjects_not_in_catalog=sorted(subjects - {subject.id for subject in catalog.SUBJECTS}),
        **details,
    )


def _count_unequal(indexes: list[Rows]) -> int:
    longest = np.zeros(max(rows["code"][-1] for rows in indexes) + 1, np.int32)
    for rows in indexes:
        longest[rows["code"]] = np.maximum(longest[rows["code"]], rows["frames"])
    shorter = [rows["code"][rows["frames"] < longest[rows["code"]]] for rows in indexes]
    return len(np.unique(np.concatenate(shorter)))


if __name__ == "__main__":
    from ccgr_data.cli import main

    main(["verify", *sys.argv[1:]])
