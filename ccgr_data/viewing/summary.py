"""What a selection holds, counted from the manifest and the indexes."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ccgr_data.catalog import AGE_GROUPS, COVARIATES, VIEWS, WALKS, Person
from ccgr_data.catalog.keys import CELLS
from ccgr_data.catalog.names import Record
from ccgr_data.catalog.selection import Selection
from ccgr_data.catalog.subjects import LAST_SUBJECT, split_of
from ccgr_data.errors import CCGRError
from ccgr_data.modalities import COMPANIONS
from ccgr_data.modalities.derived import Description
from ccgr_data.store import Store
from ccgr_data.store.format.frame_shapes import format_shape
from ccgr_data.store.format.index import Rows

_AGES = (*(group.name for group in AGE_GROUPS), "unknown")
_GENDERS = ("female", "male", "unknown")
# Format 1 does not record frame sizes, so they are read from up to this many bytes of local shards.
_QUICKLY_READ = 2**30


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
    codec: str
    stored_bytes: int
    #: Sequences by the size of their frames, such as "64x64". None if that would take long to find.
    frame_sizes: dict[str, int] | None
    derived: Description | None  #: None for a built-in modality


class Summary(Count):
    """A sequence counts once, however many modalities it has. Ages and genders count subjects."""

    root: str
    synthetic: bool
    mini: bool
    passed_over: list[str]  # modalities that this release cannot read
    filters: dict[str, list[Any]]
    gaps: int  # in the whole store: source files that --skip-bad left out
    splits: dict[str, Count]
    modalities: dict[str, ModalitySummary]
    covariates: dict[str, int]
    views: dict[str, int]
    ages: dict[str, int]
    genders: dict[str, int]
    genders_by_age: dict[str, dict[str, int]]
    coverage: dict[str, list[int]]  # for each walk, the subjects at each view in catalog order


def summarize(store: Store, selection: Selection, modalities: Sequence[str] = ()) -> Summary:
    """Count the selected sequences that have any of `modalities` (default: any at all)."""
    tables = {modality: store.rows(modality) for modality in modalities or store.shards}
    grid = np.zeros((LAST_SUBJECT + 1, len(WALKS), len(VIEWS)), np.bool_)
    chosen = grid.reshape(-1)  # the same memory, by code
    for modality in modalities or tables.keys() - COMPANIONS.keys() or tables:
        chosen[tables[modality]["code"]] = True
    codes = np.flatnonzero(chosen).astype(np.int32)
    chosen[codes] = selection.mask(codes, store.manifest.people, store.codes)

    by_subject, coverage = grid.sum(axis=(1, 2)), grid.sum(axis=0)
    splits = np.array([split_of(subject) for subject in range(len(grid))])
    people = [store.manifest.people.get(int(s), Person()) for s in np.flatnonzero(by_subject)]
    pairs = Counter[tuple[str, str]](
        (_age_group(person.age), person.gender or "unknown") for person in people
    )
    by_age = {age: {gender: pairs[age, gender] for gender in _GENDERS} for age in _AGES}
    by_walk = {walk.name: coverage[walk.number].tolist() for walk in WALKS}
    return Summary(
        **_count(by_subject),
        root=str(store.location),
        synthetic=store.synthetic,
        mini=store.mini,
        passed_over=list(store.manifest.unknown),
        filters=selection.filters,
        gaps=len(store.manifest.gaps),
        splits={name: Count(**_count(by_subject[splits == name])) for name in ("train", "test")},
        modalities={
            modality: _describe(store, modality, rows[keep])
            for modality, rows in tables.items()
            if (keep := chosen[rows["code"]]).any()
        },
        covariates={c.name: sum(sum(by_walk[walk]) for walk in c.walks) for c in COVARIATES},
        views={view.name: int(coverage[:, view.number].sum()) for view in VIEWS},
        ages={age: sum(by_age[age].values()) for age in _AGES},
        genders={gender: sum(by_age[age][gender] for age in _AGES) for gender in _GENDERS},
        genders_by_age=by_age,
        coverage=by_walk,
    )


def _count(by_subject: NDArray[np.intp]) -> dict[str, int]:
    return {"subjects": int(np.count_nonzero(by_subject)), "sequences": int(by_subject.sum())}


def _describe(store: Store, modality: str, rows: Rows) -> ModalitySummary:
    frames = rows["frames"]
    total = int(frames.sum(dtype=np.int64))
    return ModalitySummary(
        **_count(np.bincount(rows["code"] // CELLS)),
        frames=Lengths(
            shortest=int(frames.min()),
            median=float(np.median(frames)),
            mean=round(total / len(frames), 1),
            longest=int(frames.max()),
            total=total,
        ),
        stored_bytes=int(rows["size"].sum(dtype=np.int64)),
        codec=store.contents(modality).codec,
        derived=store.contents(modality).derived,
        frame_sizes=_frame_sizes(store, modality, rows),
    )


def _frame_sizes(store: Store, modality: str, rows: Rows) -> dict[str, int] | None:
    is_quick = store.location.folder and rows["size"].sum(dtype=np.int64) <= _QUICKLY_READ
    if is_quick or store.recorded_frame_shapes(modality):
        with suppress(CCGRError):  # damaged shards are for `ccgr verify` to report
            found = store.frame_shapes(modality, rows)
            return {format_shape(shape): len(codes) for shape, codes in found.items()}
    return None


def _age_group(age: int | None) -> str:
    return "unknown" if age is None else next(g.name for g in AGE_GROUPS if age <= g.oldest)
