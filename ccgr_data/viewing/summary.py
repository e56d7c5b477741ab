"""What a selection holds, counted from the manifest and the indexes."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from pydantic import Field

from ccgr_data._runtime.names import Record
from ccgr_data.catalog import AGE_GROUPS, COVARIATES, Person
from ccgr_data.catalog.keys import GRID
from ccgr_data.catalog.layers import LAYERS
from ccgr_data.errors import CCGRError
from ccgr_data.keys import Codes, distinct
from ccgr_data.modalities import COMPANIONS
from ccgr_data.modalities.derived import Description
from ccgr_data.selection import Selection
from ccgr_data.store import Store
from ccgr_data.store.format.frame_shapes import format_shape
from ccgr_data.store.format.index import Rows

_AGES = (*(group.name for group in AGE_GROUPS), "unknown")
_GENDERS = ("female", "male", "unknown")
# Format 1 does not record frame sizes, so they are read from up to this many bytes of local shards.
_QUICKLY_READ = 2**30
# GREW has a view for each sequence, which no table could show.
_MOST_NAMES = 100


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
    dataset: str  # as papers print it
    mini: bool
    passed_over: list[str]  # modalities that this release cannot read
    filters: dict[str, list[Any]]
    gaps: int  # in the whole store: source files that --skip-bad left out
    splits: dict[str, Count]
    modalities: dict[str, ModalitySummary]
    # The rest is empty where a dataset has too many names to list, or is CCGR's alone.
    conditions: dict[str, int]
    views: dict[str, int]
    coverage: dict[str, list[int]]  # for each condition, the subjects at each view
    covariates: dict[str, int] = Field(default={})
    ages: dict[str, int] = Field(default={})
    genders: dict[str, int] = Field(default={})
    genders_by_age: dict[str, dict[str, int]] = Field(default={})


def summarize(store: Store, selection: Selection, modalities: Sequence[str] = ()) -> Summary:
    """Count the selected sequences that have any of `modalities` (default: any at all)."""
    keys, partition = store.keys, store.dataset.partition
    tables = {modality: store.rows(modality) for modality in modalities or store.shards}
    counted = modalities or tables.keys() - COMPANIONS.keys() or tables
    codes = distinct(np.concatenate([tables[modality]["code"] for modality in counted]))
    codes = codes[selection.mask(codes, store.codes)]
    subjects, conditions, views = keys.unpack(codes)
    by_condition, by_view = _tally(keys.conditions, conditions), _tally(keys.views, views)
    coverage = {}
    if by_condition and by_view:
        cells = np.bincount(codes % keys.cells, minlength=keys.cells).reshape(-1, len(keys.views))
        coverage = dict(zip(keys.conditions, cells.tolist(), strict=True))
    splits = {"train": partition.train, "test": partition.test}
    return Summary(
        **_count(store, codes),
        root=str(store.location),
        synthetic=store.synthetic,
        dataset=store.dataset.title,
        mini=store.dataset.name == "ccgr-mini",
        passed_over=list(store.manifest.unknown),
        filters=selection.filters,
        gaps=len(store.manifest.gaps),
        splits={
            name: Count(**_count(store, codes[np.isin(keys.subjects, listed)[subjects]]))
            for name, listed in splits.items()
        },
        modalities={
            modality: _describe(store, modality, rows[keep])
            for modality, rows in tables.items()
            if (keep := np.isin(rows["code"], codes)).any()
        },
        conditions=by_condition,
        views=by_view,
        coverage=coverage,
        **(_catalog_counts(store, distinct(subjects), by_condition) if keys is GRID else {}),
    )


def _catalog_counts(store: Store, subjects: Codes, by_walk: dict[str, int]) -> dict[str, Any]:
    people = [store.manifest.people.get(subject, Person()) for subject in subjects.tolist()]
    pairs = Counter[tuple[str, str]](
        (_age_group(person.age), person.gender or "unknown") for person in people
    )
    by_age = {age: {gender: pairs[age, gender] for gender in _GENDERS} for age in _AGES}
    return {
        "covariates": {c.name: sum(by_walk[walk] for walk in c.walks) for c in COVARIATES},
        "ages": {age: sum(by_age[age].values()) for age in _AGES},
        "genders": {gender: sum(by_age[age][gender] for age in _AGES) for gender in _GENDERS},
        "genders_by_age": by_age,
    }


def _tally(names: Sequence[str], numbers: Codes) -> dict[str, int]:
    counts = np.bincount(numbers, minlength=len(names)).tolist()
    return dict(zip(names, counts, strict=True)) if len(names) <= _MOST_NAMES else {}


def _count(store: Store, codes: Codes) -> dict[str, Any]:
    return {"subjects": len(distinct(codes // store.keys.cells)), "sequences": len(codes)}


def view_groups(summary: Summary) -> dict[str, range]:
    """The positions of the views that are drawn together, by a heading: CCGR's layers."""
    if not summary.covariates:
        return {"": range(len(summary.views))}
    return {str(n): range(views[0].number, views[-1].number + 1) for n, views in LAYERS.items()}


def _describe(store: Store, modality: str, rows: Rows) -> ModalitySummary:
    frames = rows["frames"]
    total = int(frames.sum(dtype=np.int64))
    return ModalitySummary(
        **_count(store, rows["code"]),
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
