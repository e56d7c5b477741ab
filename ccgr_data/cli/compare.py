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
        typer.Option(
            "--format", help="Print as markdown, latex or csv. Default: for the terminal."
        ),
    ] = None,
    tables: Annotated[
        str,
        typer.Option(help="Add the paper's tables by covariate (5, 6) or view (7), such as 5,6,7."),
    ] = "",
    name: Annotated[
        list[str] | None,
        typer.Option(
            help="A row's name. Give it once for each folder. Default: the folders' names."
        ),
    ] = None,
) -> None:
    """Put runs side by side: test and validation scores, other datasets, and settings.

    Runs that differ only in seed share a row. Differences are from the first row.
    """
    from ccgr_data.studies import compare

    numbers = tables.replace(",", " ").split()
    comparison = compare(folders, names=name or None, tables=numbers)
    if form:
        typer.echo(comparison.text(form).encode(), nl=False)
    else:
        comparison.show()
