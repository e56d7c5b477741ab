"""A report's figures as terminal tables, laid out as in the paper."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean

from rich import box
from rich.table import Column, Table

from ccgr_data.catalog import COVARIATES, VIEWS
from ccgr_data.evaluation import published

Scores = Mapping[str, float]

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
_YOURS = "this run"


def one_line(headline: Scores) -> str:
    labels = GRID_FIGURES | RETRIEVAL_FIGURES
    return ", ".join(f"{labels[name]} {value:.2f}%" for name, value in headline.items())


def walk_tables(by_probe: Scores, *, beside_paper: bool) -> Iterator[Table]:
    """Tables 5 and 6: single covariates by kind, and mixed ones by their number of factors."""
    models = published.BY_PROBE_MODELS if beside_paper else ()
    for title, mixed in (("Table 5: single covariates", False), ("Table 6: mixed", True)):
        groups: dict[str, dict[str, Sequence[float]]] = {}
        for covariate in (c for c in COVARIATES if (c.group == "mixed") == mixed):
            group = f"{len(covariate.factors)} factors" if mixed else covariate.group
            for walk in (walk for walk in covariate.walks if walk in by_probe):
                figures = (by_probe[walk], *published.BY_PROBE[walk][: len(models)])
                groups.setdefault(group, {})[walk] = figures
        table = _table(f"{title}, rank-1 against NM1", ["group", "probe"], [_YOURS, *models])
        for group, rows in groups.items():
            for place, (walk, row) in enumerate(rows.items()):
                table.add_row("" if place else group, walk, *_percents(row))
            means = map(fmean, zip(*rows.values(), strict=True))
            table.add_row("", "average", *_percents(means), style="bold", end_section=True)
        if groups:
            yield table


def view_table(by_view: Scores) -> Table:
    """Table 7: a row for each angle and a column for each layer."""
    views = [view for view in VIEWS if view.name in by_view]
    layers = {view.layer: f"L{view.layer} ({view.pitch}°)" for view in views}
    score = {(view.angle, view.layer): by_view[view.name] for view in views}
    table = _table("Table 7: views, rank-1 of NM2 against NM1", ["angle"], layers.values())
    for angle in sorted({view.angle for view in views}, key=lambda a: 360 if a is None else a):
        label = "overhead" if angle is None else f"{angle:g}°"
        table.add_row(label, *_percents(score.get((angle, layer)) for layer in layers))
    means = [fmean(by_view[v.name] for v in views if v.layer == layer) for layer in layers]
    table.add_row("average", *_percents(means), style="bold")
    return table


def full_comparison(headline: Scores) -> Table:
    headers = [label.replace(" ", "\n") for label in GRID_FIGURES.values()]
    table = _table("Beside the published results", ["model"], headers)
    table.add_row(_YOURS, *_percents(map(headline.get, GRID_FIGURES)), style="bold")
    for model, figures in published.FULL.items():
        table.add_row(model, *_percents(figures))
    return table


def mini_comparison(rank1: float) -> Table:
    table = _table("Beside the published results on Mini", ["model"], ["rank-1"])
    table.add_row(_YOURS, f"{rank1:.2f}", style="bold")
    for model, figure in published.MINI.items():
        table.add_row(model, f"{figure:.2f}")
    return table


def _table(title: str, labels: Iterable[str], figures: Iterable[str]) -> Table:
    columns = [Column(name, justify="right") for name in figures]
    return Table(*labels, *columns, title=title, box=box.HORIZONTALS, min_width=len(title) + 2)


def _percents(values: Iterable[float | None]) -> list[str]:
    return ["" if value is None else f"{value:.1f}" for value in values]
