"""Figures with their intervals, for all the probes or for groups of them. All are in percent."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import ConfigDict, Field

from ccgr_data._runtime.html import html_page, html_table, html_text
from ccgr_data.catalog import AGE_GROUPS, COVARIATES, VIEWS, WALKS
from ccgr_data.catalog.keys import unpack
from ccgr_data.catalog.names import Record
from ccgr_data.evaluation.report.intervals import Floats, Interval, Tally
from ccgr_data.evaluation.report.probes import codes_of

Matrix = dict[str, dict[str, float]]

#: The ranks that the cross-view protocols report.
RANKS = (1, 5)
_CMC_RANKS = 100
_GRID_LABELS = {
    "rank1_hard": "rank-1 hard",
    "rank1_easy": "rank-1 easy",
    "rank5_hard": "rank-5 hard",
    "rank5_easy": "rank-5 easy",
}
LABELS = _GRID_LABELS | {
    "rank1": "rank-1",
    "rank5": "rank-5",
    "rank10": "rank-10",
    "map": "mAP",
    "minp": "mINP",
    "minp_authors": "authors' mINP",
    "reid_rank1": "re-ID rank-1",
    "reid_map": "re-ID mAP",
    "reid_minp": "re-ID mINP",
}


def label_of(figure: str) -> str:
    """A figure's name for people: "rank-1 hard" for "rank1_hard", "rank-1 CL" for "rank1 CL"."""
    name, space, probe_set = figure.partition(" ")
    return LABELS[name] + space + probe_set


def tallies(table: pa.Table) -> dict[str, Tally]:
    """Each headline figure that these rows of `per_probe` give, with the subjects sorted."""
    subjects = pc.index_in(table["subject"], pc.unique(table["subject"]).sort()).to_numpy()
    return {
        figure: Tally.of(subjects, shares, weights)
        for figure, (shares, weights) in _shares(table).items()
        if weights.any()
    }


def _shares(table: pa.Table) -> dict[str, tuple[Floats, Floats]]:
    """For each figure, every probe's score from 0 to 1, and its weight."""
    names = table.column_names

    def column(name: str, missing: int = 0) -> Floats:
        return table[name].fill_null(missing).to_numpy().astype(float)

    shares = {
        figure: (column(figure) / 100, column("weight" + figure[len("rankN") :]))
        for figure in (*_GRID_LABELS, "rank1", "rank5")
        if figure in names
    }
    if "rank" in names:
        rank, last, matches = column("rank"), column("last_rank", missing=1), column("matches")
        retrieval = {f"rank{k}": (rank <= k).astype(float) for k in (1, 5, 10)}
        retrieval |= {"map": column("average_precision") / 100, "minp": matches / last}
        if "probe_set" not in names:
            retrieval["minp_authors"] = (matches + 1) / (2 * last)
        elif shares:
            retrieval = {f"reid_{name}": retrieval[name] for name in ("rank1", "map", "minp")}
        shares |= {name: (share, (matches > 0).astype(float)) for name, share in retrieval.items()}
    if "probe_set" not in names:
        return shares
    probe_sets = table["probe_set"].combine_chunks().dictionary_encode()
    numbers = probe_sets.indices.to_numpy()
    return {
        f"{figure} {name}".rstrip(): (share, weights * (numbers == number))
        for figure, (share, weights) in shares.items()
        for number, name in enumerate(probe_sets.dictionary.to_pylist())
    }


class Group(Record):
    """The headline figures of some of the probes, against the whole gallery."""

    subjects: int
    probes: int
    headline: dict[str, float]
    intervals: dict[str, Interval]

    @classmethod
    def of(cls, table: pa.Table) -> "Group":
        """From rows of a report's `per_probe`."""
        found = tallies(table)
        return cls(
            subjects=len(pc.unique(table["subject"])),
            probes=len(table),
            headline={name: tally.percent() for name, tally in found.items()},
            intervals={name: span for name, tally in found.items() if (span := tally.interval())},
        )


class Scores(Record):
    """What every scoring gives."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    intervals: dict[str, Interval] = Field(repr=False, description="95%, of each headline figure.")
    per_probe: pa.Table = Field(repr=False, exclude=True)

    @property
    def headline(self) -> dict[str, float]:
        """The main figures, by their names in `to_dict`."""
        return {name: value for name in LABELS if (value := getattr(self, name, None)) is not None}

    def to_dict(self) -> dict[str, Any]:
        """Everything but `per_probe`."""
        return self.model_dump(mode="json")

    def __str__(self) -> str:
        return "\n".join(
            f"{label_of(name)} {value:.2f}%{_interval_text(self.intervals.get(name))}"
            for name, value in self.headline.items()
        )

    def _repr_html_(self) -> str:
        return html_page(self._html())

    def _html(self) -> Iterator[str]:
        rows = [("figure", "percent", "95% interval")]
        for name, value in self.headline.items():
            interval = " to ".join(f"{end:.2f}" for end in self.intervals.get(name, ()))
            rows.append((label_of(name), f"{value:.2f}", interval))
        yield from map(partial(html_text, bold=True), self._notes())
        yield html_table(self._title(), rows, labels=1)

    def _title(self) -> str:
        return "Scores"

    def _notes(self) -> Iterator[str]:
        """What a reader must know about the figures."""
        yield from ()


class RetrievalScores(Scores):
    """Retrieval on any dataset."""

    rank1: float
    rank5: float
    rank10: float
    map: float
    minp: float
    minp_authors: float = Field(description="mINP by the formula behind the published figures.")
    cmc: list[float] = Field(repr=False, description="Rank-1, rank-2 and so on, up to rank 100.")
    probes: int
    gallery: int
    skipped: int = Field(description="Probes left out because the gallery lacks their subject.")

    def _title(self) -> str:
        return f"{super()._title()}: {self.probes:,} probes, {self.gallery:,} in the gallery"

    def _notes(self) -> Iterator[str]:
        if self.skipped:
            yield f"Skipped {self.skipped:,} probe(s) whose subject is not in the gallery."
        yield from super()._notes()


def headline_fields(table: pa.Table) -> dict[str, object]:
    """The fields of `Scores`, and the headline figures."""
    whole = Group.of(table)
    return {"per_probe": table, "intervals": whole.intervals, **whole.headline}


def retrieval_fields(table: pa.Table, gallery: int, skipped: int) -> dict[str, object]:
    """The fields of `RetrievalScores`."""
    ranks = np.arange(1, min(gallery, _CMC_RANKS) + 1)
    found = np.searchsorted(np.sort(table["rank"].to_numpy()), ranks, "right")
    sizes = {"probes": len(table), "gallery": gallery, "skipped": skipped}
    return headline_fields(table) | sizes | {"cmc": (100 * (found / len(table))).tolist()}


def by_person(table: pa.Table) -> dict[str, dict[str, Group]]:
    """The fields `by_age` and `by_gender`. Each is empty unless the subject table gives it."""
    groups: dict[str, dict[str, Group]] = {"by_age": {}, "by_gender": {}}
    if "age" not in table.column_names:
        return groups
    age, gender = pc.field("age"), pc.field("gender")
    tests: dict[str, Mapping[str, pc.Expression]] = {
        "age": {
            group.name: (age >= group.youngest) & (age <= group.oldest) for group in AGE_GROUPS
        },
        "gender": {name: gender == name for name in ("female", "male")},
    }
    for column, named in tests.items():
        if table[column].null_count < len(table):
            for name, test in {**named, "unknown": pc.field(column).is_null()}.items():
                if len(rows := table.filter(test)):
                    groups[f"by_{column}"][name] = Group.of(rows)
    return groups


def by_condition(table: pa.Table) -> dict[str, dict[str, float]]:
    """Retrieval's rank-1 by the probe's covariate, its group, its view and its layer."""
    _, walks, views = unpack(codes_of(table))
    hit = table["rank"].to_numpy() == 1
    group_of = {covariate.name: covariate.group for covariate in COVARIATES}
    labels: dict[str, tuple[list[str], NDArray[np.int32]]] = {
        "by_covariate": ([walk.covariate for walk in WALKS], walks),
        "by_group": ([group_of[walk.covariate] for walk in WALKS], walks),
        "by_view": ([view.name for view in VIEWS], views),
        "by_layer": ([f"L{view.layer}" for view in VIEWS], views),
    }
    return {
        field: {
            name: float(100 * own.mean())
            for name in dict.fromkeys(names)
            if len(own := hit[(np.array(names) == name)[numbers]])
        }
        for field, (names, numbers) in labels.items()
    }


def _interval_text(interval: Interval | None) -> str:
    return f" (95% interval {interval[0]:.2f} to {interval[1]:.2f})" if interval else ""
