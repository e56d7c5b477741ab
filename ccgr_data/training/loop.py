"""A whole run: train, resume, embed and score. It uses the loader as your own code would."""

from collections.abc import Mapping
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any

import torch

from ccgr_data import CCGR, Frames
from ccgr_data._runtime.files import user_path
from ccgr_data._runtime.progress import progress, stderr
from ccgr_data._runtime.ranks import current_rank
from ccgr_data.errors import UsageError
from ccgr_data.evaluation import GridReport, RetrievalReport, load_embeddings
from ccgr_data.training.collective import on_first_rank
from ccgr_data.training.devices import working_on
from ccgr_data.training.embedding import HeldOut
from ccgr_data.training.log import Log, Meter
from ccgr_data.training.recipes import Recipe
from ccgr_data.training.runs import EMBEDDINGS, AnyPath, Run, claimed, save_checkpoint
from ccgr_data.training.settings import Settings
from ccgr_data.training.trainer import Trainer


def train(
    recipe: Recipe,
    out: AnyPath,
    root: AnyPath | None = None,
    *,
    filters: Mapping[str, Any] | None = None,
    settings: Settings | None = None,
) -> GridReport | RetrievalReport | None:
    """Train in the folder `out`, or resume there, then embed and score the test set.

        train(Recipe.paper("gaitbase"), "runs/no-coats", filters={"excluding": "CL"})

    `filters` are those of `CCGR`, and choose the training data. Returns the scores, or None
    if there are none; the reason is then on stderr.
    """
    folder, filters, settings = user_path(out), filters or {}, settings or Settings()
    with working_on(settings.device) as device, ExitStack() as held:
        ds = training_data(recipe, root, **filters, **settings.loader)
        run = Run.of(recipe, ds, filters)
        batches = ds.identity_batches(
            *recipe.batch, device=device, dtype=torch.float32, threads=settings.threads
        )
        trainer = Trainer(
            recipe,
            len(ds.subjects),
            device,
            precision=settings.precision,
            compiled=settings.compile,
        )
        held.callback(trainer.close)
        checkpoint = on_first_rank(lambda: held.enter_context(claimed(folder, run)))
        _say(f"Training {run.describe()}, on {device.type}.")
        held_out = _held_out(run, root, settings) if settings.score else None
        if checkpoint:
            trainer.load_state_dict(checkpoint)
            batches.load_state_dict(checkpoint["loader"])
            _say(f"Resuming after step {trainer.steps_done:,}.")

        _fit(trainer, batches, run, folder, settings)
        if held_out is None:
            return None
        held_out.embed(trainer.model, folder / EMBEDDINGS, device)
        return on_first_rank(lambda: _score(folder, device))


def training_data(recipe: Recipe, root: AnyPath | None, **arguments: Any) -> CCGR:
    """The dataset that cuts the recipe's clips. `arguments` go to `CCGR`."""
    fewest, most = recipe.frames
    count = most if fewest == most else (fewest, most)
    frames = Frames(count, ordered=recipe.ordered, slack=recipe.slack)
    return CCGR(root, modality=recipe.modality, frames=frames, seed=recipe.seed, **arguments)


def _fit(trainer: Trainer, batches: Any, run: Run, folder: Path, settings: Settings) -> None:
    writes, last = current_rank().rank == 0, run.recipe.steps

    def save() -> None:
        if writes:
            save_checkpoint(folder, run, {**trainer.state_dict(), "loader": batches.state_dict()})

    if trainer.steps_done == 0:
        save()  # marks the folder as this run's
    log = Log(folder, run, trainer.steps_done, tensorboard=settings.tensorboard) if writes else None
    meter = Meter(trainer.device, run.recipe.batch[0] * run.recipe.batch[1])
    stream = iter(batches)
    bar = progress("Training", last - trainer.steps_done, show=writes)

    with bar as advance, closing(log) if log else nullcontext():
        for step in range(trainer.steps_done + 1, last + 1):
            meter.add(trainer.step(meter.next(stream)))
            advance(1)
            saving = step % settings.save_every == 0 or step == last
            if saving or step % settings.log_every == 0:
                reading = meter.read()  # raises if the loss is not finite, so that is never saved
                if log:
                    log.write(step, reading)
            if saving:
                save()


def _held_out(run: Run, root: AnyPath | None, settings: Settings) -> HeldOut | None:
    """Chosen before training, so that a run that cannot be scored says so at once."""
    try:
        return HeldOut(run, root, {}, settings)
    except UsageError as reason:
        _say(f"This run will not be scored. {reason}")
        return None


def _score(folder: Path, device: torch.device) -> GridReport | RetrievalReport | None:
    try:
        report = load_embeddings(folder / EMBEDDINGS).evaluate(device=device, distributed=False)
    except UsageError as reason:
        _say(f"Not scored. Run `ccgr evaluate` on {folder / EMBEDDINGS}. {reason}")
        return None
    report.save(folder)
    return report


def _say(message: str) -> None:
    if current_rank().rank == 0:
        stderr.print(message)
