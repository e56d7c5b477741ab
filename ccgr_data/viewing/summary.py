"""What a selection holds, counted from the manifest and the indexes alone."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ccgr_data.catalog import AGE_GROUPS, COVARIATES, VIEWS, WALKS, Person
from ccgr_data.catalog.keys import CELLS
from ccgr_data.catalog.names import Record
from ccgr_data.catalog.selection import Selection
from ccgr_data.catalog.subjects import LAST_SUBJECT, split_of
from ccgr_data.store import Store


class Count(Record):
    subjects: int
    sequences: int


class Lengths(Record):
    """Frames in a sequence."""

    shortest: int
    median: float
    mean: float
    longest: int
    total: int


class ModalitySummary(Count):
    frames: Lengths
    stored_bytes: int


class Summary(Count):
    """A sequence counts once, however many modalities it has. Ages and genders count subjects."""

    root: str
    synthetic: bool
    filters: dict[str, list[Any]]
    gaps: int  # in the whole store: source files that --skip-bad left out
    splits: dict[str, Count]
    modalities: dict[str, ModalitySummary]
    covariates: dict[str, int]
    views: dict[str, int]
    ages: dict[str, int]
    genders: dict[str, int]
    coverage: dict[str, list[int]]  # for each walk, the subjects at each view in catalog order


def summarize(store: Store, selection: Selection, modalities: Sequence[str] = ()) -> Summary:
    """Count the selected sequences that have any of `modalities` (default: any at all)."""
    tables = {modality: store.rows(modality) for modality in modalities or store.shards}
    grid = np.zeros((LAST_SUBJECT + 1, len(WALKS), len(VIEWS)), np.bool_)
    chosen = grid.reshape(-1)  # the same memory, by code
    for rows in tables.values():
        chosen[rows["code"]] = True
    codes = np.flatnonzero(chosen).astype(np.int32)
    chosen[codes] = selection.mask(codes, store.manifest.people, store.codes)

    by_subject, coverage = grid.sum(axis=(1, 2)), grid.sum(axis=0)
    splits = np.array([split_of(subject) for subject in range(len(grid))])
    people = [store.manifest.people.get(int(s), Person()) for s in np.flatnonzero(by_subject)]
    ages = Counter(_age_group(person.age) for person in people)
    genders = Counter(person.gender or "unknown" for person in people)
    by_walk = {walk.name: coverage[walk.number].tolist() for walk in WALKS}
    return Summary(
        **_count(by_subject),
        root=str(store.location),
        synthetic=store.synthetic,
        filters=selection.filters,
        gaps=len(store.manifest.gaps),
        splits={name: Count(**_count(by_subject[splits == name])) for name in ("train", "test")},
        modalities={
            modality: _describe(rows, keep)
            for modality, rows in tables.items()
            if (keep := chosen[rows["code"]]).any()
        },
        covariates={c.name: sum(sum(by_walk[walk]) for walk in c.walks) for c in COVARIATES},
        views={view.name: int(coverage[:, view.number].sum()) for view in VIEWS},
        ages={name: ages[name] for name in (*(group.name for group in AGE_GROUPS), "unknown")},
        genders={name: genders[name] for name in ("female", "male", "unknown")},
        coverage=by_walk,
    )


def _count(by_subject: NDArray[Any]) -> dict[str, int]:
    return {"subjects": int(np.count_nonzero(by_subject)), "sequences": int(by_subject.sum())}


def _describe(rows: NDArray[np.void], keep: NDArray[np.bool_]) -> ModalitySummary:
    frames = rows["frames"][keep]
    total = int(frames.sum(dtype=np.int64))
    return ModalitySummary(
        **_count(np.bincount(rows["code"][keep] // CELLS)),
        frames=Lengths(
            shortest=int(frames.min()),
            median=float(np.median(frames)),
            mean=round(total / len(frames), 1),
            longest=int(frames.max()),
            total=total,
        ),
        stored_bytes=int(rows["size"][keep].sum(dtype=np.int64)),
    )


def _age_group(age: int | None) -> str:
    return "unknown" if age is None else next(g.name for g in AGE_GROUPS if age <= g.oldest)
