"""A report's figures as tables, laid out as in the paper, and as CSV."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from io import StringIO
from statistics import fmean

from rich import box
from rich.table import Column, Table

from ccgr_data._runtime.html import html_table
from ccgr_data.catalog import COVARIATES, VIEWS, WALKS
from ccgr_data.datasets.protocol import CCGR_PROTOCOLS
from ccgr_data.evaluation.report import published
from ccgr_data.evaluation.report.metrics import LABELS, Group, Matrix

Percents = Mapping[str, float]
Row = Sequence[object]

_YOURS = "this run"
_CATALOG_ORDER = [*(walk.name for walk in WALKS), *(view.name for view in VIEWS)]


def protocol_title(name: str) -> str:
    return f"{name.capitalize() if name in CCGR_PROTOCOLS else name} protocol"


def walk_groups(*, mixed: bool) -> dict[str, list[str]]:
    """The walks of Table 5 by their kind, or those of Table 6 by their number of factors."""
    groups: dict[str, list[str]] = {}
    for covariate in (c for c in COVARIATES if (c.group == "mixed") == mixed):
        name = f"{len(covariate.factors)} factors" if mixed else covariate.group
        groups.setdefault(name, []).extend(covariate.walks)
    return groups


def walk_tables(by_probe: Percents, *, beside_paper: bool) -> Iterator[Table]:
    """Tables 5 and 6."""
    models = published.MODELS if beside_paper else ()
    for title, mixed in (("Table 5: single covariates", False), ("Table 6: mixed", True)):
        table = new_table(f"{title}, rank-1 against NM1", ["group", "probe"], [_YOURS, *models])
        for group, walks in walk_groups(mixed=mixed).items():
            rows = {
                walk: (by_probe[walk], *published.BY_PROBE[walk][: len(models)])
                for walk in walks
                if walk in by_probe
            }
            for place, (walk, row) in enumerate(rows.items()):
                table.add_row("" if place else group, walk, *_percents(row))
            if rows:
                means = map(fmean, zip(*rows.values(), strict=True))
                table.add_row("", "average", *_percents(means), style="bold", end_section=True)
        if beside_paper:
            table.caption = published.MISPRINT_NOTE if mixed else published.PARSING_NOTE
        if table.row_count:
            yield table


def view_table(title: str, by_view: Percents, by_layer: Percents | None = None) -> Table:
    """A row for each angle and a column for each layer, then `by_layer` or the views' means."""
    views = [view for view in VIEWS if view.name in by_view]
    layers = {view.layer: f"L{view.layer} ({view.pitch}°)" for view in views}
    score = {(view.angle, view.layer): by_view[view.name] for view in views}
    table = new_table(title, ["angle"], layers.values())
    for angle in sorted({view.angle for view in views}, key=lambda a: 360 if a is None else a):
        label = "overhead" if angle is None else f"{angle:g}°"
        table.add_row(label, *_percents(score.get((angle, layer)) for layer in layers))
    means = [fmean(by_view[v.name] for v in views if v.layer == layer) for layer in layers]
    last = ("all", *_percents(by_layer.values())) if by_layer else ("average", *_percents(means))
    table.add_row(*last, style="bold")
    return table


def covariate_table(by_covariate: Percents, by_group: Percents) -> Table:
    table = new_table("Rank-1 by the probe's covariate", ["group", "covariate"], ["rank-1"])
    for group, whole in by_group.items():
        names = [c.name for c in COVARIATES if c.group == group and c.name in by_covariate]
        for place, name in enumerate(names):
            table.add_row("" if place else group, name, *_percents([by_covariate[name]]))
        table.add_row("", "all", *_percents([whole]), style="bold", end_section=True)
    return table


def group_tables(groupings: Mapping[str, Mapping[str, Group]]) -> Iterator[Table]:
    """The rank-1 figures, and mAP, of each group of subjects."""
    for kind, groups in groupings.items():
        shown = ("rank1_hard", "rank1_easy", "rank1", "map")
        figures = [f for f in shown if any(f in group.headline for group in groups.values())]
        headers = ["subjects", *(LABELS[figure] for figure in figures)]
        table = new_table(f"By {kind}, with 95% intervals", [kind], headers)
        for name, group in groups.items():
            table.add_row(name, str(group.subjects), *(_with_interval(group, f) for f in figures))
        if groups:
            yield table


def published_view_table(by_view: Percents) -> Table:
    table = new_table("Table 7 beside the published results", ["view"], [_YOURS, *published.MODELS])
    for view, figures in published.BY_VIEW.items():
        table.add_row(view, *_percents([by_view.get(view), *figures]))
    return table


def published_table(headline: Percents, paper: published.Results) -> Table:
    headers = [LABELS[figure].replace(" ", "\n") for figure in paper.figures]
    table = new_table("Beside the published results", ["model"], headers)
    yours = (f"{headline[figure]:.2f}" if figure in headline else "" for figure in paper.figures)
    table.add_row(_YOURS, *yours, style="bold")
    for source, rows in paper.by_source.items():
        table.add_section()
        table.add_row(f"From {source}:", style="italic")
        for names, row in rows.items():
            table.add_row(", ".join(names), *("" if value is None else str(value) for value in row))
    table.caption = " ".join(paper.notes)
    return table


def probe_set_table(by_view: Matrix) -> Table:
    """Another dataset's rank-1, with a row for each probe view and a column for each probe set."""
    table = new_table("Rank-1 by the probe's view", ["view"], [name or "all" for name in by_view])
    for view in sorted(set().union(*by_view.values())):
        table.add_row(view, *_percents(column.get(view) for column in by_view.values()))
    return table


def matrix_rows(matrix: Mapping[str, Percents]) -> list[Row]:
    """A header of galleries, then a row for each probe. None marks a pair that has no score."""
    galleries = sorted(set().union(*matrix.values()), key=_CATALOG_ORDER.index)
    rows: list[Row] = [[probe, *map(row.get, galleries)] for probe, row in matrix.items()]
    return [["probe", *galleries], *rows]


def csv_text(rows: Sequence[Row], **constant: str | None) -> str:
    """The first row is the header. Each keyword that is not empty adds a column of that value.

    Text that a spreadsheet would run as a formula gets an apostrophe before it.
    """
    added = {name: value for name, value in constant.items() if value}
    text = StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if _is_formula(cell) else cell for cell in row]
        for row in ([*rows[0], *added], *([*row, *added.values()] for row in rows[1:]))
    )
    return text.getvalue()


def _is_formula(cell: object) -> bool:
    return isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))


def new_table(title: str, labels: Iterable[str], figures: Iterable[str]) -> Table:
    """Columns of text, then columns of numbers. A narrow terminal folds cells, and cuts none."""
    columns = [Column(name, overflow="fold") for name in labels]
    columns += [Column(name, justify="right", overflow="fold") for name in figures]
    return Table(*columns, title=title, box=box.HORIZONTALS, min_width=len(title) + 2)


def as_html(table: Table) -> str:
    columns = [[str(cell) for cell in (column.header, *column.cells)] for column in table.columns]
    labels = sum(column.justify == "left" for column in table.columns)
    notes = [str(table.caption)] if table.caption else []
    return html_table(str(table.title), list(zip(*columns, strict=True)), labels, notes)


def _with_interval(group: Group, figure: str) -> str:
    [value] = _percents([group.headline.get(figure)])
    interval = " to ".join(_percents(group.intervals.get(figure, ())))
    return f"{value} ({interval})" if interval else value


def _percents(values: Iterable[float | None]) -> list[str]:
    return ["" if value is None else f"{value:.1f}" for value in values]
