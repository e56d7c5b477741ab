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


@with_filters
def command(
    run: RunArgument,
    *,
    out: Annotated[Path, typer.Option(help="The .npz file to write.", show_default=False)],
    root: Annotated[str | None, typer.Option(help="Default: the root that the run used.")] = None,
    model: OwnModelOption = None,
    modality: Annotated[str | None, typer.Option(help="Default: what it trained on.")] = None,
    device: DeviceOption = None,
    precision: PrecisionOption = None,
    threads: ThreadsOption = None,
    filters: dict[str, Any],
) -> None:
    """Embed the test set with a run or a checkpoint, for `ccgr evaluate`.

    Filters narrow the test set. Under torchrun, the ranks share the work.
    """
    from ccgr_data.training import Settings, embed
    from ccgr_data.training.distributed import say

    settings = Settings(device=device, precision=precision, threads=threads)
    count = embed(
        run, out, root, model=model, modality=modality, filters=filters, settings=settings
    )
    say(f"Wrote {count:,} embeddings to {out}. Score them with `ccgr evaluate`.")
