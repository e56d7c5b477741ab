"""What a report says of CCGR's probes: its columns, its groups, and whether it has them all."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ccgr_data.catalog.covariates import COVARIATES, WALKS
from ccgr_data.catalog.keys import CELLS, GRID, PUBLISHED_SEQUENCES
from ccgr_data.catalog.presets import preset_mask
from ccgr_data.catalog.subjects import AGE_GROUPS, LAST_SUBJECT, SUBJECTS, Person, split_of
from ccgr_data.catalog.views import VIEWS
from ccgr_data.keys import Codes

#: Easy and hard need at least this `density`.
MIN_DENSITY = 0.25

_TEST_SUBJECTS = {subject.id for subject in SUBJECTS if subject.split == "test"}
_MINI_GALLERY = 795
_MINI_WALKS = len(WALKS) - 1  # MP is rare or absent there
# The size of the test split is not published, so a whole one needs nearly its share of the dataset.
_MIN_SHARE = 0.95 * len(_TEST_SUBJECTS) / len(SUBJECTS)


def probe_columns(codes: Codes, people: Mapping[int, Person]) -> dict[str, pa.Array]:
    """Each probe's subject, walk and view and, if there is a subject table, its age and gender."""
    subjects, names = codes // CELLS, GRID.columns(codes)
    columns = {"subject": pa.array(subjects), "walk": names["condition"], "view": names["view"]}
    if people:
        everyone = [people.get(subject, Person()) for subject in range(LAST_SUBJECT + 1)]
        for name, kind in (("age", pa.int32()), ("gender", pa.string())):
            columns[name] = pa.array([getattr(one, name) for one in everyone], kind).take(subjects)
    return columns


def codes_of(table: pa.Table) -> Codes:
    """From the columns of `probe_columns`."""
    walks = pc.index_in(table["walk"], pa.array(GRID.conditions))
    views = pc.index_in(table["view"], pa.array(GRID.views))
    return GRID.pack(table["subject"].to_numpy(), walks.to_numpy(), views.to_numpy())


def people_of(table: pa.Table) -> dict[int, Person]:
    if "age" not in table.column_names:
        return {}
    rows = table.group_by(["subject", "age", "gender"]).aggregate([]).to_pylist()
    return {row.pop("subject"): Person(**row) for row in rows}


def groups_of_people(table: pa.Table) -> Iterator[tuple[str, str, pa.Table]]:
    """The breakdown, the name and the rows of each age group and gender that the table knows."""
    age, gender = pc.field("age"), pc.field("gender")
    tests = {
        "age": {one.name: (age >= one.youngest) & (age <= one.oldest) for one in AGE_GROUPS},
        "gender": {name: gender == name for name in ("female", "male")},
    }
    for column, named in tests.items():
        if column in table.column_names and table[column].null_count < len(table):
            for name, test in {**named, "unknown": pc.field(column).is_null()}.items():
                if len(rows := table.filter(test)):
                    yield f"by_{column}", name, rows


def groups_of_probes(codes: Codes) -> Iterator[tuple[str, str, NDArray[np.bool_]]]:
    """The breakdown, the name and the mask of each covariate, covariate group, view and layer."""
    _, walks, views = GRID.unpack(codes)
    group_of = {covariate.name: covariate.group for covariate in COVARIATES}
    labels: dict[str, tuple[list[str], Codes]] = {
        "by_covariate": ([walk.covariate for walk in WALKS], walks),
        "by_group": ([group_of[walk.covariate] for walk in WALKS], walks),
        "by_view": ([view.name for view in VIEWS], views),
        "by_layer": ([f"L{view.layer}" for view in VIEWS], views),
    }
    for breakdown, (names, numbers) in labels.items():
        for name in dict.fromkeys(names):
            if (chosen := (np.array(names) == name)[numbers]).any():
                yield breakdown, name, chosen


def nested_covariates(codes: Codes) -> Iterator[tuple[int, NDArray[np.bool_]]]:
    """Each N at which the preset `covariates-N` gains some of these probes, with its mask."""
    before = 0
    for count in range(1, len(COVARIATES) + 1):
        if (chosen := preset_mask(f"covariates-{count}", codes, codes)).sum() > before:
            before = chosen.sum()
            yield count, chosen


def density(codes: Codes) -> float:
    """The share of the other subjects that a sequence's cell holds: 0.9 in CCGR, 0.03 in Mini."""
    others = max(1, len(np.unique(codes // CELLS)) - 1)
    return float((np.bincount(codes % CELLS)[codes % CELLS] - 1).mean() / others)


def grid_caveat(codes: Codes) -> str | None:
    """How these sequences differ from the full test set; None if they do not."""
    if caveat := _sequences_caveat(codes, "CCGR"):
        return caveat
    cells = len(np.unique(codes % CELLS))
    return f"a subset with {cells:,} of the {CELLS:,} cells" if cells < CELLS else None


def mini_caveat(codes: Codes, gallery: int) -> str | None:
    """How these sequences, and a gallery of this size, differ from Mini's; None if they do not."""
    if gallery != _MINI_GALLERY:
        return f"the gallery has {gallery:,} sequences, and Mini's has {_MINI_GALLERY}"
    if len(codes) > len(_TEST_SUBJECTS) * len(WALKS):
        return f"{len(codes):,} sequences are more than Mini's test set can hold"
    _, walks, views = (len(np.unique(numbers)) for numbers in GRID.unpack(codes))
    if walks < _MINI_WALKS or views < len(VIEWS):
        return f"a subset with {walks} of the {len(WALKS)} walks, in {views} of {len(VIEWS)} views"
    return _sequences_caveat(codes, "CCGR-Mini")


def _sequences_caveat(codes: Codes, dataset: str) -> str | None:
    subjects = set(np.unique(codes // CELLS).tolist())
    if trained := sum(split_of(subject) == "train" for subject in subjects):
        return f"{trained} of the {len(subjects)} subjects belong to the training split"
    if not subjects >= _TEST_SUBJECTS:
        present = len(subjects & _TEST_SUBJECTS)
        return f"a subset with {present} of the {len(_TEST_SUBJECTS)} test subjects"
    if len(codes) < PUBLISHED_SEQUENCES[dataset] * _MIN_SHARE:
        return f"a subset with only {len(codes):,} of the test sequences"
    return None
