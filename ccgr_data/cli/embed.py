"""ccgr embed"""

from pathlib import Path
from typing import Annotated, Any

import typer

from ccgr_data.cli.options import with_filters
from ccgr_data.cli.train import DeviceOption, ThreadsOption


@with_filters
def command(
    run: Annotated[Path, typer.Argument(help="The folder of `ccgr train`, or a checkpoint file.")],
    *,
    out: Annotated[Path, typer.Option(help="The .npz file to write.", show_default=False)],
    root: Annotated[str | None, typer.Option(help="Default: the root that the run used.")] = None,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
    filters: dict[str, Any],
) -> None:
    """Embed a run's test set with its latest checkpoint, for `ccgr evaluate`.

    Filters narrow the test set. Under torchrun, the ranks share the work.
    """
    from ccgr_data._runtime.progress import stderr
    from ccgr_data._runtime.ranks import current_rank
    from ccgr_data.training import Settings, embed

    count = embed(
        run, out, root, filters=filters, settings=Settings(device=device, threads=threads)
    )
    if current_rank().rank == 0:
        stderr.print(f"Wrote {count:,} embeddings to {out}. Score them with `ccgr evaluate`.")
