"""A study's table as a plot. Series differ in shade or line style, for printing in grey."""

from textwrap import fill
from typing import TYPE_CHECKING

from ccgr_data._runtime.figures import literal, new_figure
from ccgr_data._runtime.tables import Table, Value

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SHADES = ("0.8", "0.35", "0.58")
_LINES = ("ko-", "ks--", "k^:")
_BAR = 0.38


def bars(table: Table) -> "Figure":
    """A group of bars for each row, with intervals."""
    figure, axes = _page(table, max(6, 1.5 + 0.55 * len(table.rows)))
    columns = _columns(table)
    for (name, values), shade in zip(columns.items(), _SHADES, strict=False):
        places = []
        for row in values:
            present = [other for other in columns if row in columns[other]]
            places.append(row + _BAR * (present.index(name) - (len(present) - 1) / 2))
        heights = [value.percent for value in values.values()]
        axes.bar(places, heights, _BAR, color=shade, edgecolor="k", linewidth=0.5, label=name)
        axes.vlines(places, *_spans(values), color="k", linewidth=1)
    names = [literal(str(row[0])) for row in table.rows]
    is_long = max(map(len, names)) > 4
    axes.set_xticks(
        range(len(names)), names, rotation=40 * is_long, ha="right" if is_long else "center"
    )
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def curves(table: Table) -> "Figure":
    """A curve for each column, with its interval as a band. The rows' names are numbers."""
    figure, axes = _page(table, 6)
    for (name, values), style in zip(_columns(table).items(), _LINES, strict=False):
        places = [int(str(table.rows[row][0])) for row in values]
        axes.fill_between(places, *_spans(values), color="k", alpha=0.12, linewidth=0)
        percents = [value.percent for value in values.values()]
        axes.plot(places, percents, style, markersize=3, label=name)
    axes.locator_params("x", integer=True)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def _page(table: Table, width: float) -> tuple["Figure", "Axes"]:
    figure = new_figure(width, 4.2)
    axes = figure.subplots()
    figure.suptitle(literal(table.title))
    axes.set_title(fill(" ".join(table.notes), int(14 * width)), fontsize=8)
    axes.set(xlabel=table.headings[0], ylabel="probes matched at rank 1 (%)", ylim=(0, 102))
    axes.set_axisbelow(True)
    axes.grid(axis="y", color="0.88")
    return figure, axes


def _columns(table: Table) -> dict[str, dict[int, Value]]:
    """The figures under each heading, by the number of their row."""
    columns = zip(table.headings, zip(*table.rows, strict=True), strict=True)
    return {
        heading: values
        for heading, cells in columns
        if (values := {row: cell for row, cell in enumerate(cells) if isinstance(cell, Value)})
    }


def _spans(values: dict[int, Value]) -> tuple[list[float], list[float]]:
    spans = [value.interval or (value.percent, value.percent) for value in values.values()]
    return [low for low, _ in spans], [high for _, high in spans]
