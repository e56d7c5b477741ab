"""`ccgr info`."""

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
        list[str] | None,
        typer.Option(help="Count only these modalities. Default: all in the store."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Save the coverage picture to this .png or .jpg file.")
    ] = None,
    people: Annotated[
        Path | None,
        typer.Option(help="Save a chart of subjects by age group and gender, as .png or .pdf."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Count what a store holds, in both splits unless you name one."""
    from ccgr_data._runtime.figures import figure_path, save_figure
    from ccgr_data.modalities import modalities_named
    from ccgr_data.roots import open_store
    from ccgr_data.viewing import canvas, coverage, summary, terminal
    from ccgr_data.viewing.people import draw_people

    if out:
        canvas.format_of(out)
    if people:
        figure_path(people)
    selection = (store := open_store(root)).selection(**filters)
    counts = summary.summarize(store, selection, modalities_named(modality))
    if people:
        save_figure(draw_people(counts), people)
    if out:
        canvas.save(out, [coverage.draw_coverage(counts)])
    if as_json:
        print_json(counts.model_dump())
    else:
        terminal.print_summary(counts, str(selection))
