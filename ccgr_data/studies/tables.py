"""Tables of figures for the terminal, Markdown, LaTeX and CSV. Names stay text in each."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rich.console import Console

from ccgr_data._runtime import latex
from ccgr_data._runtime.files import atomic_write
from ccgr_data.catalog.names import choose
from ccgr_data.evaluation.report.intervals import Interval
from ccgr_data.evaluation.report.tables import csv_text, new_table

ENDINGS = {"markdown": ".md", "latex": ".tex", "csv": ".csv"}
_FILE_WIDTH = 500  # in a file or a pipe, no cell is folded


class Value(NamedTuple):
    """A figure in percent, or a difference in points."""

    percent: float
    deviation: float | None = None
    interval: Interval | None = None
    style: str = ".1f"
    runs: str = ""  #: the digest and step of each run behind it, and its settings

    def __str__(self) -> str:
        text = format(self.percent, self.style)
        if self.deviation is not None:
            text += f" ± {self.deviation:{self.style}}"
        if self.interval:
            text += f" ({self.interval[0]:{self.style}} to {self.interval[1]:{self.style}})"
        return text


class Line(NamedTuple):
    labels: Sequence[str]
    values: Sequence[Value | None]


class ScoreTable(NamedTuple):
    """One table: text columns headed by `labels`, then `columns` of values."""

    title: str
    labels: Sequence[str]
    columns: Sequence[str]
    lines: Sequence[Line]
    notes: Sequence[str] = ()

    def cells(self, escape: Callable[[str], str]) -> list[list[str]]:
        """The heading and then each line, as text."""
        rows = [[*self.labels, *self.columns]]
        rows += [[*labels, *(str(v) if v else "" for v in values)] for labels, values in self.lines]
        return [[escape(cell) for cell in row] for row in rows]


def show_tables(tables: Sequence[ScoreTable]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _FILE_WIDTH
    for table in tables:
        heading, *rows = table.cells(_printable)
        count = len(table.labels)
        shown = new_table(_printable(table.title), heading[:count], heading[count:])
        for row in rows:
            shown.add_row(*row)
        console.print(shown, *map(_printable, table.notes), "", sep="\n")


def render(tables: Sequence[ScoreTable], form: str) -> str:
    """The tables as "markdown", "latex" or "csv"."""
    form = choose("format", form, ENDINGS)
    if form == "csv":
        heading = ("table", "row", "column", "percent", "deviation", "low", "high", "notes", "runs")
        return csv_text([heading, *(row for table in tables for row in _csv_rows(table))])
    lines = _markdown if form == "markdown" else _latex
    return "\n".join("\n".join(lines(table)) + "\n" for table in tables)


def save_tables(tables: Sequence[ScoreTable], stem: Path) -> list[Path]:
    """Write the tables in each format, to `stem` with that format's ending."""
    paths = {form: stem.with_suffix(ending) for form, ending in ENDINGS.items()}
    for form, path in paths.items():
        with atomic_write(path) as file:
            file.write(render(tables, form).encode())
    return list(paths.values())


def _csv_rows(table: ScoreTable) -> Iterator[Sequence[object]]:
    for labels, values in table.lines:
        for column, value in zip(table.columns, values, strict=True):
            if value:
                names = table.title, ", ".join(filter(None, labels)), column
                numbers = value.percent, value.deviation, *(value.interval or (None, None))
                yield (
                    *map(_printable, names),
                    *numbers,
                    *map(_printable, (" ".join(table.notes), value.runs)),
                )


def _markdown(table: ScoreTable) -> Iterator[str]:
    heading, *rows = table.cells(_escape_markdown)
    rule = ["---"] * len(table.labels) + ["---:"] * len(table.columns)
    yield f"### {_escape_markdown(table.title)}\n"
    yield from (f"| {' | '.join(row)} |" for row in (heading, rule, *rows))
    yield from (f"\n{_escape_markdown(note)}" for note in table.notes)


def _latex(table: ScoreTable) -> Iterator[str]:
    def escape(text: str) -> str:
        return latex.escape(_printable(text))

    heading, *rows = (" & ".join(row) + r" \\" for row in table.cells(escape))
    caption = escape(" ".join([f"{table.title}.", *table.notes]))
    # The last column of a table of text may be long, so it wraps.
    last = "r" * len(table.columns) if table.columns else r"p{0.4\linewidth}"
    columns = "l" * (len(table.labels) - (not table.columns)) + last
    yield from latex.engine_comment("".join([caption, heading, *rows]))
    yield from (r"\begin{table}", r"\centering", rf"\caption{{{caption}}}")
    yield rf"\begin{{tabular}}{{{columns}}}"
    yield from (r"\hline", heading, r"\hline", *rows, r"\hline", r"\end{tabular}", r"\end{table}")


def _printable(text: str) -> str:
    """Line breaks and control characters would end a row, or command a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", _printable(text))
