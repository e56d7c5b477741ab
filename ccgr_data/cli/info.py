from pathlib import Path
from typing import Annotated, Any

import typer

from ccgr_data.cli.options import JsonOption, RootArgument, print_json, with_filters


@with_filters
def command(
    root: RootArgument = None,
    *,
    filters: dict[str, Any],
    modality: Annotated[
        list[str] | None, typer.Option(help="Count only these. Default: all in the store.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Save the coverage picture, as .png or .jpg.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Count what a store holds, in both splits unless you name one. It reads no shard."""
    from ccgr_data.catalog.selection import Selection
    from ccgr_data.modalities import modalities_named
    from ccgr_data.roots import open_store
    from ccgr_data.viewing import canvas, coverage, summary, terminal

    selection, modalities = Selection(**filters), modalities_named(modality)
    if out:
        canvas.format_of(out)
    counts = summary.summarize(open_store(root), selection, modalities)
    if out:
        canvas.save(out, [coverage.draw_coverage(counts)])
    if as_json:
        print_json(counts.model_dump())
    else:
        terminal.print_summary(counts, str(selection))
