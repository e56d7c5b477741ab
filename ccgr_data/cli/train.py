"""`ccgr train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ccgr_data.cli.options import JsonOption, RootArgument, print_json, with_filters

if TYPE_CHECKING:
    from ccgr_data.cli.training_options import TrainingOptions


@with_filters
def command(
    root: RootArgument = None,
    *,
    out: Annotated[Path, typer.Option(help="The run's folder.", show_default=False)],
    model: Annotated[
        str, typer.Option(help="A baseline's name, or your own model as mine.py:Mine.")
    ] = "gaitbase",
    as_json: JsonOption = False,
    training: "TrainingOptions",
    filters: dict[str, Any],
) -> None:
    """Train one of the paper's baselines or your own model, then score it.

    The store's dataset decides the recipe and the protocol. The same command resumes a run.
    Filters choose the training data. The score is on the whole test split, or with a preset from
    A to C, on that preset's.
    For several GPUs: torchrun --nproc-per-node gpu -m ccgr_data train
    """
    from ccgr_data._runtime.ranks import current_rank
    from ccgr_data.training import Recipe, train

    recipe = Recipe.paper(model, **training.recipe)
    report = train(recipe, out, root, filters=filters, **training.run)
    if as_json and current_rank().rank == 0:
        print_json(report and report.to_dict())
    elif report:
        report.show()
