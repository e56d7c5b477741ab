"""`ccgr derive`."""

from typing import Annotated, Any

import typer

from ccgr_data.cli.options import RootArgument, with_filters


@with_filters
def command(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The new modality's name.")],
    root: RootArgument = None,
    *,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--from", metavar="MODALITY", help="The function's inputs, such as pose,rgb."),
    ] = None,
    function: Annotated[
        str | None,
        typer.Option(
            "--with",
            metavar="FILE.py:NAME",
            help="A function, an nn.Module, or a class whose constructor takes no arguments.",
        ),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            help="Where the inputs and an nn.Module go: cpu, cuda or cuda:N. "
            "Default: a GPU for a module if there is one, and the CPU for a function."
        ),
    ] = None,
    crop: Annotated[
        bool, typer.Option("--crop", help="Crop input silhouettes from 64 to 44 columns.")
    ] = False,
    rgb_size: Annotated[
        str | None, typer.Option(help="Height x width of input RGB frames, such as 256x128.")
    ] = None,
    rgb_fit: Annotated[
        str, typer.Option(help="How RGB frames fill --rgb-size: stretch, frame or person.")
    ] = "stretch",
    picture: Annotated[
        bool | None,
        typer.Option(
            "--picture/--no-picture",
            help="Whether the frames are images. Needed if they are uint8 and shaped like one.",
        ),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Make the selected sequences' results again.")
    ] = False,
    code_changed: Annotated[
        bool,
        typer.Option("--code-changed", help="Add results although the stored ones now differ."),
    ] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Delete the modality.")] = False,
    filters: dict[str, Any],
) -> None:
    """Run your function over a store, and add its results as a modality. Repeat it to resume."""
    from ccgr_data._runtime.progress import stderr
    from ccgr_data._runtime.ranks import current_rank
    from ccgr_data.derive import derive, remove_derived
    from ccgr_data.errors import UsageError
    from ccgr_data.modalities import modalities_named

    is_rank0 = current_rank().rank == 0
    if remove:
        if inputs or function or replace or code_changed or filters:
            raise UsageError("--remove deletes the whole modality, and takes no other option.")
        if is_rank0:
            remove_derived(root, name)
            stderr.print(f"Removed {name}.")
        return
    if not (inputs and function):
        raise UsageError("Give --from and --with, as in: --from pose --with maps.py:heat")

    import torch

    from ccgr_data._runtime.devices import compute_device
    from ccgr_data._runtime.user_imports import load

    loaded = load(function)
    if isinstance(loaded, type):
        torch.manual_seed(0)  # any random weights must be the same on every rank, and on resuming
        loaded = loaded()
    is_module = isinstance(loaded, torch.nn.Module)
    report = derive(
        root,
        name,
        loaded,
        inputs=modalities_named(inputs),
        replace=replace,
        code_changed=code_changed,
        picture=picture,
        device=compute_device(None) if is_module and device is None else device,
        crop=crop,
        rgb_size=None if rgb_size is None else _size(rgb_size),
        rgb_fit=rgb_fit,
        **filters,
    )
    if is_rank0:
        stderr.print(str(report))


def _size(text: str) -> Any:
    from ccgr_data.cli.training_options import recipe_value  # takes a second, so only if needed

    return recipe_value("rgb_size", text)
