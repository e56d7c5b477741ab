"""One table, for the terminal, notebooks, Markdown, LaTeX and CSV. Names stay text in each."""

import csv
import html
import re
from collections.abc import Callable, Iterable, Sequence
from io import StringIO
from typing import NamedTuple

import rich.box
import rich.table
from rich.console import Console

from ccgr_data._runtime import latex

_FILE_WIDTH = 500  # in a file or a pipe, no cell is folded


class Value(NamedTuple):
    """A cell that holds a figure in percent, or a difference in points."""

    percent: float
    deviation: float | None = None
    interval: tuple[float, float] | None = None
    style: str = ".1f"
    source: str = ""  #: what it was computed from, for a format that has room to say

    def __str__(self) -> str:
        text = format(self.percent, self.style)
        if self.deviation is not None:
            text += f" ± {self.deviation:{self.style}}"
        if self.interval:
            text += f" ({self.interval[0]:{self.style}} to {self.interval[1]:{self.style}})"
        return text


Cell = str | int | float | Value | None


class Total(tuple[Cell, ...]):
    """A row that sums up those above it. A terminal sets it in bold, with a rule below."""


class Table(NamedTuple):
    """A column that holds any text is set to the left, and any other to the right."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()

    def sides(self) -> list[str]:
        """Each column's alignment: "left" or "right"."""
        columns = range(len(self.headings))
        has_text = (any(isinstance(row[at], str) for row in self.rows) for at in columns)
        return ["left" if is_text else "right" for is_text in has_text]

    def texts(self, escape: Callable[[str], str] = str) -> list[list[str]]:
        """The headings, and then each row."""
        return [[escape(_text(cell)) for cell in row] for row in (self.headings, *self.rows)]

    def html(self) -> str:
        sides = self.sides()
        headings, *rows = self.texts(html.escape)

        def line(cells: Sequence[str], tag: str) -> str:
            form = f'<{tag} style="text-align: {{}}">{{}}</{tag}>'
            return f"<tr>{''.join(map(form.format, sides, cells))}</tr>"

        head, body = line(headings, "th"), "".join(line(row, "td") for row in rows)
        return (
            f"<p><b>{html.escape(self.title)}</b></p>"
            f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"
        ) + "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)

    def markdown(self) -> str:
        def escape(text: str) -> str:
            return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", printable(text))

        headings, *rows = self.texts(escape)
        rule = ["---" if side == "left" else "---:" for side in self.sides()]
        table = "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *rows))
        return "\n\n".join([f"### {escape(self.title)}", table, *map(escape, self.notes)]) + "\n"

    def latex(self) -> str:
        headings, *rows = (" & ".join(row) + r" \\" for row in self.texts(latex.escape))
        caption = latex.escape(printable(" ".join([f"{self.title}.", *self.notes])))
        columns = [side[0] for side in self.sides()]
        if "r" not in columns:  # the last column of a table of text may be long, so it wraps
            columns[-1] = r"p{0.4\linewidth}"
        lines = [
            *latex.engine_comment("".join([caption, headings, *rows])),
            *(r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"),
            rf"\begin{{tabular}}{{{''.join(columns)}}}",
            *(r"\hline", headings, r"\hline", *rows, r"\hline"),
            *(r"\end{tabular}", r"\end{table}"),
        ]
        return "\n".join(lines) + "\n"

    def __rich__(self) -> rich.table.Table:
        headings, *rows = self.texts()
        title = printable(self.title)
        # A narrow terminal folds cells, and cuts none.
        table = rich.table.Table(title=title, box=rich.box.HORIZONTALS, min_width=len(title) + 2)
        for heading, side in zip(headings, self.sides(), strict=True):
            table.add_column(heading, justify=side, overflow="fold")  # type: ignore[arg-type]
        for cells, row in zip(rows, self.rows, strict=True):
            is_total = isinstance(row, Total)
            table.add_row(*cells, style="bold" if is_total else None, end_section=is_total)
        return table


def show(*parts: Table | str) -> None:
    """Print tables and text on stdout, with a blank line between them."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _FILE_WIDTH
    for number, part in enumerate(parts):
        console.line(min(number, 1))
        console.print(part, soft_wrap=isinstance(part, str))
        for note in part.notes if isinstance(part, Table) else ():
            console.print(printable(note))


def html_page(tables: Iterable[Table], warnings: Iterable[str] = ()) -> str:
    """For a notebook. The classes keep MathJax from reading users' dollar signs as formulas."""
    parts = [*(f"<p><b>{html.escape(text)}</b></p>" for text in warnings), *map(Table.html, tables)]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def csv_text(rows: Sequence[Sequence[object]], **constant: str | None) -> str:
    """The first row is the header. Each keyword that is not empty adds a column of that value.

    Text that a spreadsheet would run as a formula gets an apostrophe before it.
    """

    def safe(cell: object) -> object:
        if not isinstance(cell, str):
            return cell
        shown = printable(cell)
        return f"'{shown}" if shown.lstrip().startswith(("=", "+", "-", "@")) else shown

    added = {name: value for name, value in constant.items() if value}
    whole = [[*rows[0], *added], *([*row, *added.values()] for row in rows[1:])]
    text = StringIO()
    csv.writer(text).writerows(map(safe, row) for row in whole)
    return text.getvalue()


def printable(text: str) -> str:
    """Line breaks and control characters would end a row, or command a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def _text(cell: Cell) -> str:
    if isinstance(cell, int | float):
        return f"{cell:,}".removesuffix(".0")
    return "" if cell is None else printable(str(cell))
