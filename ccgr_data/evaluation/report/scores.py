"""The long table that holds a report's figures, and how they follow from each probe's result."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ccgr_data._runtime.names import Record
from ccgr_data.evaluation.report.intervals import Floats, Interval, Tally

#: Columns of `per_probe`, as NumPy or Arrow arrays. NaN becomes null.
Columns = dict[str, Any]

#: The ranks that the cross-view protocols report.
RANKS = (1, 5)
#: Each figure's name for people, in the order in which they are shown.
LABELS = {
    "rank1_hard": "rank-1 hard",
    "rank1_easy": "rank-1 easy",
    "rank5_hard": "rank-5 hard",
    "rank5_easy": "rank-5 easy",
    "rank1": "rank-1",
    "rank5": "rank-5",
    "rank10": "rank-10",
    "rank20": "rank-20",
    "map": "mAP",
    "minp": "mINP",
    "minp_authors": "authors' mINP",
    "reid_rank1": "re-ID rank-1",
    "reid_map": "re-ID mAP",
    "reid_minp": "re-ID mINP",
}
#: The figures that are a weighted mean of the column of their name, and the column of weights.
_WEIGHTS = {
    f"rank{k}{protocol}": f"weight{protocol}" for k in RANKS for protocol in ("_hard", "_easy", "")
}


class Measure(NamedTuple):
    """A figure on one probe set. A lone probe set has an empty name."""

    figure: str
    probe_set: str = ""

    def __str__(self) -> str:
        """Its name in `headline` and `intervals`, such as "rank1 CL"."""
        return f"{self.figure} {self.probe_set}".rstrip()

    @property
    def label(self) -> str:
        return f"{LABELS[self.figure]} {self.probe_set}".rstrip()


class Score(NamedTuple):
    """One row of a report. The headline figures are the rows that have no `by`."""

    figure: str
    percent: float
    interval: Interval | None = None  #: 95%, over subjects
    probe_set: str = ""
    by: str = ""  #: the breakdown, such as "by_view" or "walk_pairs"
    name: str = ""  #: the probes' view, walk or group in that breakdown
    against: str = ""  #: in a matrix, the gallery's
    size: tuple[int, int] | None = None  #: of a group of people: its subjects and its probes

    @property
    def measure(self) -> Measure:
        return Measure(self.figure, self.probe_set)


class Results(NamedTuple):
    """What a scorer gives: each probe set's columns, and the scores that those cannot give."""

    precision: str
    columns: list[Columns]
    breakdowns: list[Score]


class Group(Record):
    """The headline figures of some of the probes, against the whole gallery."""

    subjects: int
    probes: int
    headline: dict[str, float]
    intervals: dict[str, Interval]

    @classmethod
    def of(cls, table: pa.Table) -> "Group":
        """From rows of a report's `per_probe`."""
        return cls.of_scores(scores_of(table), _size(table))

    @classmethod
    def of_scores(cls, scores: Iterable[Score], size: tuple[int, int]) -> "Group":
        named = {str(score.measure): score for score in scores}
        return cls(
            subjects=size[0],
            probes=size[1],
            headline={name: score.percent for name, score in named.items()},
            intervals={name: score.interval for name, score in named.items() if score.interval},
        )


def scores_of(table: pa.Table, by: str = "", name: str = "") -> list[Score]:
    """The headline figures of these rows of `per_probe`, which may be one group of a breakdown."""
    size = _size(table) if by else None
    return [
        Score(figure, tally.percent(), tally.interval(), probe_set, by, name, size=size)
        for (figure, probe_set), tally in tallies(table).items()
    ]


def tallies(table: pa.Table) -> dict[Measure, Tally]:
    """Each headline figure that these rows of `per_probe` give, with the subjects sorted."""
    subjects = pc.index_in(table["subject"], pc.unique(table["subject"]).sort()).to_numpy()
    probe_sets: dict[str, Any] = {"": True}
    if "probe_set" in table.column_names:
        names = pc.unique(column := table["probe_set"]).to_pylist()
        probe_sets = {name: pc.equal(column, name).to_numpy() for name in names}
    return {
        Measure(figure, name): Tally.of(subjects, shares, weights * chosen)
        for figure, (shares, weights) in _shares(table).items()
        for name, chosen in probe_sets.items()
        if (weights * chosen).any()
    }


def _shares(table: pa.Table) -> dict[str, tuple[Floats, Floats]]:
    """For each figure, every probe's score from 0 to 1, and its weight."""

    def column(name: str, missing: int = 0) -> Floats:
        return table[name].fill_null(missing).to_numpy().astype(float)

    names = table.column_names
    shares = {f: (column(f) / 100, column(weight)) for f, weight in _WEIGHTS.items() if f in names}
    if "rank" not in names:
        return shares
    rank, last, matches = column("rank"), column("last_rank", missing=1), column("matches")
    retrieval = {f"rank{k}": (rank <= k).astype(float) for k in (1, 5, 10, 20)}
    retrieval |= {"map": column("average_precision") / 100, "minp": matches / last}
    if "probe_set" not in names:  # Mini's figures
        del retrieval["rank20"]
        retrieval["minp_authors"] = (matches + 1) / (2 * last)
    elif shares:
        retrieval = {f"reid_{name}": retrieval[name] for name in ("rank1", "map", "minp")}
    weights = (matches > 0).astype(float)
    return shares | {figure: (share, weights) for figure, share in retrieval.items()}


def _size(table: pa.Table) -> tuple[int, int]:
    return len(pc.unique(table["subject"])), len(table)
