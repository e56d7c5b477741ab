"""`ccgr demo`."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    out: Annotated[Path, typer.Option(help="For the run and the picture.")] = Path("ccgr-demo"),
    steps: Annotated[int, typer.Option(min=1, help="Of training.")] = 300,
) -> None:
    """Ingest, verify, stream, train and score synthetic walkers. It needs no data and no GPU."""
    import time

    from ccgr_data import CCGR
    from ccgr_data.cli import show, verify
    from ccgr_data.roots import DEMO, locate
    from ccgr_data.training import Recipe, train

    def heading(text: str) -> None:
        typer.secho(f"\n{text}", bold=True)

    heading("1. Ingest synthetic walkers, laid out as the CCGR download is")
    typer.echo(f"{DEMO} is in {locate(DEMO).folder}")

    heading("2. Verify")
    verify.command(DEMO)

    heading('3. Stream CCGR("demo://", modality="parsing", covariates=["BG", "CL"])')
    ds = CCGR(DEMO, modality="parsing", covariates=["BG", "CL"], frames=30, crop=True, shuffle=True)
    start = time.perf_counter()
    shapes = [tuple(batch["parsing"].shape) for batch in ds.batches(128)]
    rate = len(ds) / (time.perf_counter() - start)
    typer.echo(f"{ds}\n{len(shapes)} batches of up to {shapes[0]}, {rate:,.0f} sequences a second")

    heading("4. Train a narrow baseline, and score it on walkers that it has not seen")
    recipe = Recipe.paper(modality="parsing", width=1 / 16, batch=(8, 4), frames=4, steps=steps)
    if report := train(recipe, out / "run", DEMO):
        typer.echo(f"{report}\nEvery table: ccgr evaluate {out / 'run' / 'embeddings.npz'}")

    heading("5. Draw one walker from all 33 cameras")
    show.command(
        root=DEMO, subjects=["1"], covariates=["BG"], out=out / "walkers.png", modality=["parsing"]
    )
