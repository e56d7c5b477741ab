"""Tables of figures for the terminal, Markdown, LaTeX and CSV. Names stay text in each."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rich.console import Console

from ccgr_data._runtime.files import atomic_write
from ccgr_data.catalog.names import choose
from ccgr_data.evaluation.intervals import Interval
from ccgr_data.evaluation.saving import csv_text
from ccgr_data.evaluation.tables import new_table

ENDINGS = {"markdown": ".md", "latex": ".tex", "csv": ".csv"}
_FILE_WIDTH = 500  # in a file or a pipe, no cell is folded


class Value(NamedTuple):
    """A figure in percent, or a difference in points."""

    percent: float
    deviation: float | None = None
    interval: Interval | None = None
    style: str = ".1f"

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


class Sheet(NamedTuple):
    """One table: columns of `labels`, then `columns` of values."""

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


def show_sheets(sheets: Sequence[Sheet]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _FILE_WIDTH
    for sheet in sheets:
        heading, *rows = sheet.cells(_printable)
        count = len(sheet.labels)
        table = new_table(_printable(sheet.title), heading[:count], heading[count:])
        for row in rows:
            table.add_row(*row)
        console.print(table, *map(_printable, sheet.notes), "", sep="\n")


def render(sheets: Sequence[Sheet], form: str) -> str:
    """The sheets as "markdown", "latex" or "csv"."""
    form = choose("format", form, ENDINGS)
    if form == "csv":
        heading = ("table", "row", "column", "percent", "deviation", "low", "high", "notes")
        return csv_text([heading, *(row for sheet in sheets for row in _csv_rows(sheet))])
    lines = _markdown if form == "markdown" else _latex
    return "\n".join("\n".join(lines(sheet)) + "\n" for sheet in sheets)


def save_sheets(sheets: Sequence[Sheet], stem: Path) -> list[Path]:
    """Write the sheets in each format, to `stem` with that format's ending."""
    paths = {form: stem.with_suffix(ending) for form, ending in ENDINGS.items()}
    for form, path in paths.items():
        with atomic_write(path) as file:
            file.write(render(sheets, form).encode())
    return list(paths.values())


def _csv_rows(sheet: Sheet) -> Iterator[Sequence[object]]:
    for labels, values in sheet.lines:
        for column, value in zip(sheet.columns, values, strict=True):
            if value:
                names = sheet.title, ", ".join(filter(None, labels)), column
                numbers = value.percent, value.deviation, *(value.interval or (None, None))
                yield *map(_printable, names), *numbers, _printable(" ".join(sheet.notes))


def _markdown(sheet: Sheet) -> Iterator[str]:
    heading, *rows = sheet.cells(_escape_markdown)
    rule = ["---"] * len(sheet.labels) + ["---:"] * len(sheet.columns)
    yield f"### {_escape_markdown(sheet.title)}\n"
    yield from (f"| {' | '.join(row)} |" for row in (heading, rule, *rows))
    yield from (f"\n{_escape_markdown(note)}" for note in sheet.notes)


def _latex(sheet: Sheet) -> Iterator[str]:
    heading, *rows = (" & ".join(row) + r" \\" for row in sheet.cells(_escape_latex))
    yield from (r"\begin{table}", r"\centering")
    yield rf"\caption{{{_escape_latex(' '.join([f'{sheet.title}.', *sheet.notes]))}}}"
    yield rf"\begin{{tabular}}{{{'l' * len(sheet.labels)}{'r' * len(sheet.columns)}}}"
    yield from (r"\hline", heading, r"\hline", *rows, r"\hline", r"\end{tabular}", r"\end{table}")


def _printable(text: str) -> str:
    """Line breaks and control characters would end a row, or command a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", _printable(text))


# `[` and `*` would be read as options of the `\\` that ends the row before.
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)


def _escape_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", _printable(text).translate(_LATEX))
