"""`ccgr demo`."""

import shlex
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from ccgr_data._runtime.files import user_path

# What lets the default baseline learn in seconds on a CPU.
_QUICK: dict[str, Any] = {
    "width": 1 / 16,
    "batch": (8, 4),
    "frames": 2,
    "optimizer": "adam",
    "rate": 0.01,
    "schedule": "one-cycle",
}


def command(
    out: Annotated[Path, typer.Option(help="The folder for the run and the picture.")] = Path(
        "ccgr-demo"
    ),
    steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = 600,
) -> None:
    """Ingest, verify, stream, train and score synthetic walkers. It needs no data and no GPU."""
    from ccgr_data.cli import show, verify
    from ccgr_data.roots import DEMO, locate

    out = user_path(out)
    _heading("1. Ingest synthetic walkers, laid out as the CCGR download is")
    typer.echo(f"{DEMO} is in {locate(DEMO).folder}")

    _heading("2. Verify")
    verify.command(DEMO)

    _heading('3. Stream CCGR("demo://", modality="parsing", covariates=["BG", "CL"])')
    _stream()

    _heading("4. Train a narrow baseline, and score it on synthetic walkers that it has not seen")
    _train_and_score(out, steps)

    _heading("5. Draw one synthetic walker from all 33 cameras")
    show.command(
        root=DEMO, subjects=["1"], covariates=["BG"], out=out / "walkers.png", modality=["parsing"]
    )

    _heading("Try next")
    untrained, run = (shlex.quote(str(out / name)) for name in ("untrained", "run"))
    for line, purpose in (
        (f"ccgr evaluate {run}", "accuracy by covariate and view"),
        (f"ccgr show {run} --out worst.png", "the probes that it fails on"),
        (f"ccgr compare {untrained} {run} --format latex", "a table for a paper"),
        ("ccgr ingest CCGR-MINI --partition CCGR-MINI.json", "your own download"),
    ):
        typer.echo(f"{line}  # {purpose}")


def _heading(text: str) -> None:
    typer.secho(f"\n{text}", bold=True)


def _stream() -> None:
    from ccgr_data import CCGR
    from ccgr_data.roots import DEMO

    ds = CCGR(DEMO, modality="parsing", covariates=["BG", "CL"], frames=30, crop=True, shuffle=True)
    start = time.perf_counter()
    shapes = [tuple(batch["parsing"].shape) for batch in ds.batches(128)]
    rate = len(ds) / (time.perf_counter() - start)
    typer.echo(f"{ds}\n{len(shapes)} batches of up to {shapes[0]}, {rate:,.0f} sequences a second")


def _train_and_score(out: Path, steps: int) -> None:
    from ccgr_data import CCGR
    from ccgr_data.evaluation import load_embeddings
    from ccgr_data.roots import DEMO
    from ccgr_data.training import Recipe, Trainer, embed_model, train

    recipe = Recipe.paper(modality="parsing", steps=steps, **_QUICK)
    trained = train(recipe, out / "run", DEMO)
    if trained is None:
        raise typer.Exit(1)  # `train` has said why

    # The same seed gives the weights that the run started from.
    model = Trainer(recipe, CCGR(DEMO, modality="parsing"), "cpu").model
    test_set, file = CCGR(DEMO, modality="parsing", split="test"), out / "untrained/embeddings.npz"
    embed_model(model, test_set, file, trained_on=())
    untrained = load_embeddings(file).evaluate()
    untrained.save(file.parent)

    typer.echo(f"Rank-1 among {trained.subjects} people, across all covariates and views (hard):")
    typer.echo(f"  chance     {100 / trained.subjects:5.1f}%")
    for name, report in (("untrained", untrained), ("trained", trained)):
        low, high = report.intervals["rank1_hard"]
        score = report.headline["rank1_hard"]
        typer.echo(f"  {name:10} {score:5.1f}%   (95% interval {low:.1f} to {high:.1f})")
