"""`ccgr cache`."""

from pathlib import Path
from typing import Annotated

import typer

from ccgr_data.cli.options import JsonOption, print_json


def command(
    folder: Annotated[
        Path | None,
        typer.Option(help="The cache's folder. Default: $CCGR_CACHE, then your cache folder."),
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Delete all that is cached.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show or clear the disk cache of remote stores."""
    from rich.filesize import decimal

    from ccgr_data.store import Cache

    cache = Cache(folder)
    if clear:
        cache.clear()
    files, used = len(cache.mirrors()), cache.used()
    cap = cache.cap(used)
    if as_json:
        print_json({"folder": str(cache.folder), "files": files, "used": used, "cap": cap})
    else:
        typer.echo(
            f"{cache.folder}: {decimal(used)} in {files:,} files; the cap is {decimal(cap)}."
        )
