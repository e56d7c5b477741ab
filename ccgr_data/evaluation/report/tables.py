"""Scores laid out as tables: a report's own, the paper's, and the published ones."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from ccgr_data._runtime.tables import Cell, Table, Total, Value
from ccgr_data.catalog import paper
from ccgr_data.datasets.published import Published
from ccgr_data.evaluation.report.scores import LABELS, Group, Measure, Score

Percents = Mapping[str, float]

#: What a table with little room shows.
MAIN_FIGURES = ("rank1_hard", "rank1_easy", "rank1", "map")
_YOURS = "this run"


class Column(NamedTuple):
    """One of the paper's tables has a column for each experiment."""

    heading: str
    seeds: Sequence[Sequence[Score]]
    source: str = ""


def mean_of(values: Sequence[float], source: str = "") -> Value | None:
    """The mean over seeds and, if there are several, their sample standard deviation."""
    deviation = stdev(values) if values[1:] else None
    return Value(fmean(values), deviation, source=source) if values else None


def headline_table(title: str, scores: Iterable[Score]) -> Table:
    rows = [(s.measure.label, Value(s.percent, None, s.interval, ".2f")) for s in scores]
    return Table(title, ["figure", "percent (95% interval)"], rows)


def paper_table(number: int, columns: Sequence[Column], retrieval: bool, comparable: bool) -> Table:
    """Table 5, 6 or 7: a row for each walk or view, and the average of each group of them."""
    layout = paper.paper_table(number, retrieval=retrieval)
    headings = [column.heading for column in columns]
    runs = [([_breakdown(seed, layout.breakdown) for seed in c.seeds], c.source) for c in columns]
    beside_paper = comparable and layout.published
    for place, model in enumerate(paper.MODELS if beside_paper else ()):
        headings.append(f"{model} (published)")
        runs.append(([{name: row[place] for name, row in layout.published.items()}], ""))

    def means(names: Sequence[str]) -> Iterator[Cell]:
        for seeds, source in runs:
            yield mean_of([fmean(seed[name] for name in names) for seed in seeds], source)

    rows: list[Sequence[Cell]] = []
    for group, members in layout.groups.items():
        names = [n for n in members if all(n in seed for seeds, _ in runs for seed in seeds)]
        rows += [(group, name, *means([name])) for name in names]
        if len(names) > 1:
            rows.append(Total([group, "average", *means(names)]))
    notes = layout.notes if beside_paper else []
    return Table(layout.title, ["group", "probe", *headings], rows, notes)


def ccgr_tables(scores: Sequence[Score], retrieval: bool, comparable: bool) -> Iterator[Table]:
    """One report's Tables 5 to 7. The views are laid out by layer and angle."""
    yours = [Column(_YOURS, [scores])]
    yield from (paper_table(number, yours, retrieval, comparable) for number in (5, 6))
    groups = [(name, Value(percent)) for name, percent in _breakdown(scores, "by_group").items()]
    yield Table("Rank-1 by the covariate's group", ["group", _YOURS], groups)
    if by_view := _breakdown(scores, "by_view"):
        title = paper.paper_table(7, retrieval=retrieval).title
        yield paper.layer_table(title, by_view, _breakdown(scores, "by_layer"))
    if comparable and not retrieval:
        yield paper_table(7, yours, retrieval, comparable)


def group_table(
    kind: str, groups: Mapping[str, Group], figures: Iterable[str] = MAIN_FIGURES
) -> Table:
    """A row for each group of probes, with those of the figures that any group has."""
    shown = [figure for figure in figures if any(figure in g.headline for g in groups.values())]

    def cells(group: Group) -> Iterator[Cell]:
        for figure in shown:
            percent = group.headline.get(figure)
            yield None if percent is None else Value(percent, None, group.intervals.get(figure))

    rows = [(name, group.subjects, *cells(group)) for name, group in groups.items()]
    headings = [kind, "subjects", *(LABELS[figure] for figure in shown)]
    return Table(f"By {kind}, with 95% intervals", headings, rows)


def probe_set_table(by_view: Mapping[str, Percents]) -> Table:
    """Cross-view rank-1, with a row for each probe view and a column for each probe set."""
    rows = [
        (view, *(Value(column[view]) if view in column else None for column in by_view.values()))
        for view in sorted(set().union(*by_view.values()))
    ]
    return Table("Rank-1 by the probe's view", ["view", *(name or "all" for name in by_view)], rows)


def published_rows(
    sources: Iterable[Published], measures: Sequence[Measure]
) -> Iterator[tuple[str, str, list[Cell]]]:
    """Each published row's source, its model, and its figures as they were printed."""
    for source, columns, rows, _ in sources:
        for names, percents in rows.items():
            values = {c: Value(p, style="") for c, p in zip(columns, percents, strict=True)}
            yield source, ", ".join(names), list(map(values.get, measures))


def published_table(sources: Sequence[Published], yours: Mapping[Measure, Score]) -> Table:
    measures = list(dict.fromkeys(Measure(*column) for one in sources for column in one.columns))
    cells = [Value(yours[m].percent, style=".2f") if m in yours else None for m in measures]
    rows: list[Sequence[Cell]] = [Total([_YOURS, "", *cells])] if yours else []
    rows += [(model, source, *row) for source, model, row in published_rows(sources, measures)]
    headings = ["model", "source", *(measure.label for measure in measures)]
    return Table("Published results", headings, rows, [one.note for one in sources if one.note])


def score_rows(scores: Iterable[Score]) -> list[Sequence[object]]:
    """scores.csv: the headline figures, and the breakdowns that one name places."""
    rows: list[Sequence[object]] = [("figure", "name", "percent", "low", "high")]
    for figure, percent, interval, probe_set, by, name, against, size in scores:
        if not (against or by == "cmc" or (by and probe_set)):
            what = f"{figure}_{by}" if size else by or figure
            rows.append((what, name or probe_set, percent, *(interval or ("", ""))))
    return rows


def _breakdown(scores: Iterable[Score], by: str) -> dict[str, float]:
    return {score.name: score.percent for score in scores if score.by == by}
