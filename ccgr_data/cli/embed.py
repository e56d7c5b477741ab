"""`ccgr embed`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ccgr_data.cli.options import (
    DeviceOption,
    OwnModelOption,
    PrecisionOption,
    RunArgument,
    ThreadsOption,
    with_filters,
)

_PANEL = "A folder in place of a store"


@with_filters
def command(
    run: RunArgument,
    *,
    out: Annotated[Path, typer.Option(help="The .npz file to write.", show_default=False)],
    root: Annotated[
        str | None, typer.Option(help="The store to embed. Default: the one that the run used.")
    ] = None,
    model: OwnModelOption = None,
    model_arg: Annotated[
        list[str] | None,
        typer.Option(help="Replace an argument of the model's constructor, as backbone=FOLDER."),
    ] = None,
    modality: Annotated[
        str | None, typer.Option(help="The model's input. Default: what it trained on.")
    ] = None,
    code_changed: Annotated[
        bool, typer.Option("--code-changed", help="Embed although your code has changed.")
    ] = False,
    test_transform: Annotated[
        str | None, typer.Option(help="Call this on each sample, given as mine.py:function.")
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option(help="Embed a folder of SUBJECT/CONDITION/VIEW/.", rich_help_panel=_PANEL),
    ] = None,
    dataset: Annotated[
        str | None,
        typer.Option(help="The folder's dataset, such as ccpg.", rich_help_panel=_PANEL),
    ] = None,
    partition: Annotated[
        Path | None,
        typer.Option(help="A JSON file whose TEST_SET lists the subjects.", rich_help_panel=_PANEL),
    ] = None,
    files: Annotated[
        str | None,
        typer.Option(help="Which files to read, such as '*-sils.pkl'.", rich_help_panel=_PANEL),
    ] = None,
    align: Annotated[
        bool | None,
        typer.Option(help="Align the masks. Default: if they are raw.", rich_help_panel=_PANEL),
    ] = None,
    skip_bad: Annotated[
        bool,
        typer.Option("--skip-bad", help="Leave out damaged sequences.", rich_help_panel=_PANEL),
    ] = False,
    device: DeviceOption = None,
    precision: PrecisionOption = None,
    threads: ThreadsOption = None,
    filters: dict[str, Any],
) -> None:
    """Embed the test set with a run or a checkpoint, for `ccgr evaluate`.

    Filters narrow the test set. Under torchrun, the ranks share the work.
    """
    from ccgr_data._runtime.user_imports import load
    from ccgr_data.cli.training_options import model_arguments
    from ccgr_data.errors import UsageError
    from ccgr_data.interop import SequenceFolder
    from ccgr_data.training import Settings, embed
    from ccgr_data.training.distributed import print_on_rank0

    if folder and root:
        raise UsageError("Give a store as --root or a folder as --folder, and not both.")
    options: dict[str, Any] = {
        "dataset": dataset,
        "partition": partition,
        "files": files,
        "align": align,
        "skip_bad": skip_bad or None,
    }
    options = {name: value for name, value in options.items() if value is not None}
    if options and not folder:
        raise UsageError(f"--{next(iter(options)).replace('_', '-')} needs --folder.")
    count = embed(
        run,
        out,
        SequenceFolder(folder, **options) if folder else root,
        model=model,
        model_args=model_arguments(model_arg),
        modality=modality,
        filters=filters,
        code_changed=code_changed,
        settings=Settings(
            device=device,
            precision=precision,
            threads=threads,
            test_transform=load(test_transform) if test_transform else None,
        ),
    )
    print_on_rank0(f"Wrote {count:,} embeddings to {out}. Score them with `ccgr evaluate`.")
