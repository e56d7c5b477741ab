"""The table of each probe's result, and the figures that follow from any of its rows."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ccgr_data.catalog import VIEWS, WALKS, Person
from ccgr_data.catalog.keys import Codes, pack, unpack
from ccgr_data.catalog.subjects import LAST_SUBJECT
from ccgr_data.evaluation.intervals import Tally
from ccgr_data.evaluation.points import Floats

GRID_FIGURES = {
    "rank1_hard": "rank-1 hard",
    "rank1_easy": "rank-1 easy",
    "rank5_hard": "rank-5 hard",
    "rank5_easy": "rank-5 easy",
}
RETRIEVAL_FIGURES = {
    "rank1": "rank-1",
    "rank5": "rank-5",
    "rank10": "rank-10",
    "map": "mAP",
    "minp": "mINP",
    "minp_authors": "authors' mINP",
}
LABELS = GRID_FIGURES | RETRIEVAL_FIGURES

_SUBJECTS = pa.array(f"{subject:04d}" for subject in range(LAST_SUBJECT + 1))
_WALKS, _VIEWS = (pa.array(record.name for record in records) for records in (WALKS, VIEWS))


def key_column(codes: Codes) -> pa.Array:
    subjects, walks, views = unpack(codes)
    names = _SUBJECTS.take(subjects), _WALKS.take(walks), _VIEWS.take(views)
    return pc.binary_join_element_wise(*names, "/")


def probe_table(
    codes: Codes,
    people: Mapping[int, Person],
    results: Mapping[str, NDArray[np.generic] | pa.Array],
) -> pa.Table:
    """A row for each probe: who and what it is, then its results. NaN becomes null."""
    subjects, walks, views = unpack(codes)
    columns = {
        "key": key_column(codes),
        "subject": subjects,
        "walk": _WALKS.take(walks),
        "view": _VIEWS.take(views),
    }
    if people:
        everyone = [people.get(subject, Person()) for subject in range(LAST_SUBJECT + 1)]
        columns["age"] = pa.array([person.age for person in everyone], pa.int32()).take(subjects)
        columns["gender"] = pa.array([person.gender for person in everyone], pa.string()).take(
            subjects
        )
    return pa.table(columns | {name: pa.array(v, from_pandas=True) for name, v in results.items()})


def codes_of(table: pa.Table) -> Codes:
    walks, views = pc.index_in(table["walk"], _WALKS), pc.index_in(table["view"], _VIEWS)
    return pack(table["subject"].to_numpy(), walks.to_numpy(), views.to_numpy())


def people_of(table: pa.Table) -> dict[int, Person]:
    if "age" not in table.column_names:
        return {}
    rows = table.group_by(["subject", "age", "gender"]).aggregate([]).to_pylist()
    return {row.pop("subject"): Person(**row) for row in rows}


def tallies(table: pa.Table) -> dict[str, Tally]:
    """Each headline figure that these probes give. Subjects keep the order of the rows."""
    subjects = table["subject"].combine_chunks().dictionary_encode().indices.to_numpy()
    found = {}
    for figure, (shares, weights) in _shares(table).items():
        sums, totals = np.bincount(subjects, weights * shares), np.bincount(subjects, weights)
        if totals.any():
            found[figure] = Tally(*np.array([sums, totals], float)[:, totals > 0])
    return found


def _shares(table: pa.Table) -> dict[str, tuple[Floats, Floats]]:
    """For each figure, every probe's share of it from 0 to 1, and its weight."""

    def column(name: str) -> Floats:
        return table[name].fill_null(0).to_numpy().astype(float)

    if "rank" not in table.column_names:
        return {
            figure: (column(figure) / 100, column(f"weight_{figure.partition('_')[2]}"))
            for figure in GRID_FIGURES
            if figure in table.column_names
        }
    rank, last, matches = column("rank"), column("last_rank"), column("matches")
    shares = {f"rank{k}": (rank <= k).astype(float) for k in (1, 5, 10)} | {
        "map": column("average_precision") / 100,
        "minp": matches / last,
        "minp_authors": (matches + 1) / (2 * last),
    }
    return {figure: (share, np.ones(len(table))) for figure, share in shares.items()}
