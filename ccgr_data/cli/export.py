"""`ccgr export`."""

from pathlib import Path
from typing import Annotated

import typer

from ccgr_data.cli.options import OwnModelOption, RunArgument


def command(
    run: RunArgument,
    out: Annotated[Path, typer.Option(help="The .pt file to write.", show_default=False)],
    model: OwnModelOption = None,
) -> None:
    """Write a run's model as a checkpoint that OpenGait loads."""
    from ccgr_data.training import export
    from ccgr_data.training.distributed import print_on_rank0

    export(run, out, model)
    print_on_rank0(f"Wrote {out}. It has the weights and the step, and no optimizer state.")
