"""Tables as HTML, for notebooks. All text is escaped."""

from collections.abc import Iterable, Sequence
from html import escape


def html_page(parts: Iterable[str]) -> str:
    """The classes keep MathJax from reading users' dollar signs as formulas."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def html_text(text: str, *, bold: bool = False) -> str:
    return f"<p><b>{escape(text)}</b></p>" if bold else f"<p>{escape(text)}</p>"


def html_table(
    title: str, rows: Sequence[Sequence[str]], labels: int, notes: Iterable[str] = ()
) -> str:
    """The first row is the heading. The first `labels` columns are text, and the rest figures."""

    def line(cells: Sequence[str], tag: str) -> str:
        sides = ["left"] * labels + ["right"] * (len(cells) - labels)
        parts = (
            f'<{tag} style="text-align: {side}">{escape(cell)}</{tag}>'
            for cell, side in zip(cells, sides, strict=True)
        )
        return f"<tr>{''.join(parts)}</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    table = f"<table><thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"
    return html_text(title, bold=True) + table + "".join(map(html_text, notes))
