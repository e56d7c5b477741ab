"""A study's table as a plot. Series differ in shade or line style, for printing in grey."""

from collections.abc import Iterator
from textwrap import fill
from typing import TYPE_CHECKING

from ccgr_data._runtime.figures import literal, new_figure
from ccgr_data.studies.tables import ScoreTable, Value

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SHADES = ("0.8", "0.35", "0.58")
_LINES = ("ko-", "ks--", "k^:")
_BAR = 0.38


def bars(table: ScoreTable) -> "Figure":
    """A group of bars for each line, with intervals."""
    figure, axes = _page(table, max(6, 1.5 + 0.55 * len(table.lines)))
    for column, (name, shade) in enumerate(zip(table.columns, _SHADES, strict=False)):
        places, values = [], []
        for row, value in _series(table, column):
            present = [n for n, other in enumerate(table.lines[row].values) if other]
            places.append(row + _BAR * (present.index(column) - (len(present) - 1) / 2))
            values.append(value)
        heights = [value.percent for value in values]
        axes.bar(places, heights, _BAR, color=shade, edgecolor="k", linewidth=0.5, label=name)
        axes.vlines(places, *zip(*map(_span, values), strict=True), color="k", linewidth=1)
    names = [literal(line.labels[0]) for line in table.lines]
    is_long = max(map(len, names)) > 4
    axes.set_xticks(
        range(len(names)), names, rotation=40 * is_long, ha="right" if is_long else "center"
    )
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def curves(table: ScoreTable) -> "Figure":
    """A curve for each column, with its interval as a band. The lines' labels are numbers."""
    figure, axes = _page(table, 6)
    for column, (name, style) in enumerate(zip(table.columns, _LINES, strict=False)):
        points = {int(table.lines[row].labels[0]): value for row, value in _series(table, column)}
        lows, highs = zip(*map(_span, points.values()), strict=True)
        axes.fill_between(list(points), lows, highs, color="k", alpha=0.12, linewidth=0)
        percents = [value.percent for value in points.values()]
        axes.plot(list(points), percents, style, markersize=3, label=name)
    axes.locator_params("x", integer=True)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def _page(table: ScoreTable, width: float) -> tuple["Figure", "Axes"]:
    figure = new_figure(width, 4.2)
    axes = figure.subplots()
    figure.suptitle(literal(table.title))
    axes.set_title(fill(" ".join(table.notes), int(14 * width)), fontsize=8)
    axes.set(xlabel=table.labels[0], ylabel="probes matched at rank 1 (%)", ylim=(0, 102))
    axes.set_axisbelow(True)
    axes.grid(axis="y", color="0.88")
    return figure, axes


def _series(table: ScoreTable, column: int) -> Iterator[tuple[int, Value]]:
    return ((row, value) for row, line in enumerate(table.lines) if (value := line.values[column]))


def _span(value: Value) -> tuple[float, float]:
    return value.interval or (value.percent, value.percent)
