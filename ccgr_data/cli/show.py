from pathlib import Path
from typing import Annotated, Any

import typer

from ccgr_data.cli.options import RootArgument, with_filters


@with_filters
def command(
    root: RootArgument = None,
    *,
    filters: dict[str, Any],
    out: Annotated[Path, typer.Option(help="A .png or .jpg contact sheet, or a .gif animation.")],
    modality: Annotated[
        list[str] | None,
        typer.Option(help="Such as parsing,pose. Default: the store's first, usually silhouette."),
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=2000, help="The most sequences to draw.")] = 36,
    frames: Annotated[
        int | None,
        typer.Option(min=1, help="Of each sequence. Default: 4; 1 by layer; 50 in a GIF."),
    ] = None,
    size: Annotated[int, typer.Option(min=16, max=1024, help="A frame's side, in pixels.")] = 64,
) -> None:
    """Draw a selection, from both splits unless you name one.

    One subject's walk, such as --subjects 1 --covariates NM1, is laid out by layer and angle.
    """
    from ccgr_data._runtime.progress import stderr
    from ccgr_data.catalog.selection import Selection
    from ccgr_data.modalities import modalities_named
    from ccgr_data.roots import open_store
    from ccgr_data.viewing import canvas
    from ccgr_data.viewing.sheet import draw_sheet

    selection, modalities = Selection(**filters), modalities_named(modality)
    animated = canvas.format_of(out) == "GIF"
    store = open_store(root)
    sheet = draw_sheet(
        store, selection, modalities, animated=animated, limit=limit, frames=frames, size=size
    )
    canvas.save(out, sheet.pages)
    origin = " synthetic" if store.synthetic else ""
    stderr.print(f"Drew {len(sheet.shown):,}{origin} sequences in {out}.")
    if sheet.left_out:
        stderr.print(f"Left out {sheet.left_out:,}: narrow the selection, or raise --limit.")
