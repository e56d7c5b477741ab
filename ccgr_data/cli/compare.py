"""`ccgr compare`."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    folders: Annotated[
        list[Path], typer.Argument(help="Runs, or folders that `ccgr evaluate --out` wrote.")
    ],
    form: Annotated[
        str | None,
        typer.Option("--format", help="markdown, latex or csv. Default: tables for the terminal."),
    ] = None,
    tables: Annotated[str, typer.Option(help="More of the paper's tables, such as 5,6,7.")] = "",
    name: Annotated[
        list[str] | None, typer.Option(help="Once for each folder. Default: the folders' names.")
    ] = None,
) -> None:
    """Put runs side by side, with means over seeds and each one's difference from the first."""
    from ccgr_data.studies import compare

    numbers = tables.replace(",", " ").split()
    comparison = compare(folders, names=name or None, tables=numbers)
    if form:
        typer.echo(comparison.text(form).encode(), nl=False)
    else:
        comparison.show()
