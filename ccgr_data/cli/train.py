"""ccgr train"""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from ccgr_data.cli.options import JsonOption, RootArgument, print_json, with_filters
from ccgr_data.errors import UsageError

DeviceOption = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. Default: CUDA if there is a GPU.")
]
ThreadsOption = Annotated[int | None, typer.Option(min=1, help="Decoding threads on each rank.")]


def _recipe(text: str, *names: str) -> Any:
    panel = "Recipe (the defaults are the paper's)"
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False)


@with_filters
def command(
    root: RootArgument = None,
    *,
    out: Annotated[Path, typer.Option(help="The run's folder.", show_default=False)],
    model: Annotated[
        str, typer.Option(help="gaitbase, deepgaitv2, gaitset, gaitpart, gaitgl or gaitgraph.")
    ] = "gaitbase",
    modality: Annotated[
        str | None, typer.Option(help="silhouette (the default) or parsing. gaitgraph takes pose.")
    ] = None,
    mini: Annotated[
        bool | None, _recipe("Which paper recipe. Default: as the store is.", "--mini/--full")
    ] = None,
    width: Annotated[float | None, _recipe("Scales every layer; 0.125 suits a CPU.")] = None,
    steps: Annotated[int | None, _recipe("The rate's drops move in proportion.")] = None,
    batch: Annotated[str | None, _recipe("Subjects x sequences over all ranks, as 8x16.")] = None,
    frames: Annotated[str | None, _recipe("Frames in a clip, as 30 or 20-40.")] = None,
    ordered: Annotated[
        bool | None, _recipe("Keep frames in order.", "--ordered/--unordered")
    ] = None,
    slack: Annotated[int | None, _recipe("Frames that an ordered clip may skip.")] = None,
    augment: Annotated[bool | None, _recipe("Warp, flip and rotate; for pose, add noise.")] = None,
    optimizer: Annotated[str | None, _recipe("sgd or adam.")] = None,
    rate: Annotated[float | None, _recipe("The highest learning rate.")] = None,
    decay: Annotated[float | None, _recipe("Weight decay.")] = None,
    drops: Annotated[str | None, _recipe("Steps where the rate falls tenfold, as 500,800.")] = None,
    margin: Annotated[float | None, _recipe("Of the triplet loss.")] = None,
    logit_scale: Annotated[float | None, _recipe("Of the cross-entropy loss.")] = None,
    seed: Annotated[int | None, _recipe("Decides weights, batches and augmentations.")] = None,
    device: DeviceOption = None,
    precision: Annotated[
        str | None, typer.Option(help="float16 (a GPU's default), bfloat16 or float32 (the CPU's).")
    ] = None,
    compiled: Annotated[bool, typer.Option("--compile", help="Use torch.compile.")] = False,
    threads: ThreadsOption = None,
    log_every: Annotated[int, typer.Option(help="Steps between lines of the log.")] = 100,
    save_every: Annotated[int, typer.Option(help="Steps between checkpoints.")] = 2000,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Log for it too.")] = False,
    score: Annotated[bool, typer.Option(help="End by embedding and scoring the test set.")] = True,
    as_json: JsonOption = False,
    filters: dict[str, Any],
) -> None:
    """Train one of the paper's baselines, then score it. The same command resumes a run.

    Filters choose the training data. The score is on the whole test split, or with a preset from
    A to C, on that preset's. For several GPUs: torchrun --nproc-per-node gpu -m ccgr_data train
    """
    from ccgr_data import CCGR
    from ccgr_data._runtime.ranks import current_rank
    from ccgr_data.training import Recipe, Settings, is_mini, train

    changes: dict[str, Any] = {
        "modality": modality,
        "width": width,
        "steps": steps,
        "batch": _numbers("--batch", batch, r"\d+x\d+", "8x16"),
        "frames": _numbers("--frames", frames, r"\d+(-\d+)?", "30 or 20-40"),
        "ordered": ordered,
        "slack": slack,
        "augment": augment,
        "optimizer": optimizer and optimizer.lower(),
        "rate": rate,
        "decay": decay,
        "drops": _numbers("--drops", drops, r"(\d+(,\d+)*)?", "500,800"),
        "margin": margin,
        "logit_scale": logit_scale,
        "seed": seed,
    }
    settings = Settings(
        device=device,
        precision=precision,
        compile=compiled,
        threads=threads,
        log_every=log_every,
        save_every=save_every,
        tensorboard=tensorboard,
        score=score,
    )
    if mini is None:
        mini = is_mini(CCGR(root, modality=Recipe.paper(model, **changes).modality, split="all"))
    recipe = Recipe.paper(model, mini=mini, **changes)
    report = train(recipe, out, root, filters=filters, settings=settings)
    if as_json and current_rank().rank == 0:
        print_json(report and report.to_dict())
    elif report:
        report.show()


def _numbers(option: str, text: str | None, form: str, example: str) -> list[int] | None:
    if text is None:
        return None
    if not re.fullmatch(form, text.lower().replace(" ", "")) or len(text) > 1000:
        raise UsageError(f"{option} is written like {example}; got {text!r}.")
    return [int(number) for number in re.findall(r"\d+", text)]
