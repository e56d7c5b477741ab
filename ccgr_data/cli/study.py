"""`ccgr study`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ccgr_data.cli.options import RootArgument, with_filters

if TYPE_CHECKING:
    from ccgr_data.cli.training_options import TrainingOptions


@with_filters
def command(
    study: Annotated[str, typer.Argument(help="The experiment: table4, figure9 or baselines.")],
    root: RootArgument = None,
    *,
    out: Annotated[
        Path, typer.Option(help="The folder for the runs, tables and plots.", show_default=False)
    ],
    model: Annotated[
        list[str] | None,
        typer.Option(
            help="A baseline's name, or your own model as mine.py:Mine. The baselines study takes "
            "several, and by default the paper's nine."
        ),
    ] = None,
    training: "TrainingOptions",
    filters: dict[str, Any],
) -> None:
    """Run one of the paper's experiments. The same command resumes it, also under torchrun.

    table4 trains on each of the presets A to C. figure9 trains once, and scores the probes of 1 to
    53 covariates. baselines trains each model on each of its modalities, for Tables 2 and 3.
    """
    from ccgr_data import studies
    from ccgr_data._runtime.names import choose
    from ccgr_data.errors import UsageError
    from ccgr_data.training import Recipe

    name = choose("study", study, ("table4", "figure9", "baselines"))
    models = [one.strip() for text in model or () for one in text.split(",")]
    options = {"filters": filters, **training.run}
    if name == "baselines":
        studies.baselines(
            studies.baseline_recipes(root, models, **training.recipe), out, root, **options
        )
    elif len(models) > 1:
        raise UsageError(f"{name} takes one model; got {', '.join(models)}.")
    else:
        getattr(studies, name)(Recipe.paper(*models, **training.recipe), out, root, **options)
