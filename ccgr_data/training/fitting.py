"""The training loop: step, log, validate and save, until the last step or a signal."""

import math
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from ccgr_data._runtime.files import atomic_write
from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.ranks import current_rank
from ccgr_data._runtime.signals import StopRequest
from ccgr_data.loading import Batches, IdentityBatches
from ccgr_data.training.data import endless
from ccgr_data.training.distributed import on_any_rank, on_first_rank, say
from ccgr_data.training.run.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from ccgr_data.training.run.folder import BEST, CHECKPOINT, SUMMARY, kept_checkpoint, saving
from ccgr_data.training.run.log import Log, Meter
from ccgr_data.training.run.record import Run
from ccgr_data.training.settings import Settings
from ccgr_data.training.trainer import Trainer
from ccgr_data.training.validation import Validation


def fit(
    trainer: Trainer,
    stream: IdentityBatches | Batches,
    validation: Validation | None,
    run: Run,
    folder: Path,
    settings: Settings,
) -> None:
    last, size = run.recipe.steps, math.prod(run.recipe.batch)
    is_first_rank, any_rank = current_rank().rank == 0, on_any_rank()
    best = on_first_rank(lambda: _best_score(folder))

    def save(paths: list[Path], reading: dict[str, float]) -> None:
        state = {**trainer.state_dict(), "loader": stream.state_dict(), "reading": reading}
        save_checkpoint(Checkpoint(run, state), paths)
        with saving(folder / SUMMARY), atomic_write(folder / SUMMARY) as file:  # for people to read
            file.write(run.model_dump_json(indent=2).encode())

    with ExitStack() as stack:
        request = stack.enter_context(StopRequest())
        if trainer.steps_done == 0:  # marks the folder as this run's
            on_first_rank(partial(save, [folder / CHECKPOINT], {}))
        log = None
        if is_first_rank:
            log = Log(folder, run, trainer.steps_done, tensorboard=settings.tensorboard)
            stack.callback(log.close)
        batches, meter = (
            stack.enter_context(closing(endless(stream, run.recipe))),
            Meter(trainer.device, size),
        )
        advance = stack.enter_context(
            progress("Training", last - trainer.steps_done, show=is_first_rank)
        )

        for step in range(trainer.steps_done + 1, last + 1):
            meter.add(trainer.step(meter.next(batches)))
            advance(1)
            stopping = any_rank(request.received is not None)
            validating = validation is not None and validation.is_due(step)
            paths = []
            if settings.keep_every and step % settings.keep_every == 0:
                paths.append(kept_checkpoint(folder, step))
            if paths or stopping or step % settings.save_every == 0 or step == last:
                paths.append(folder / CHECKPOINT)
            if not (paths or validating or step % settings.log_every == 0):
                continue

            reading = meter.read()  # raises if the loss is not finite, so that is never saved
            if validation and validating:
                reading |= validation.score(trainer)
                if reading["validation_map"] >= best:
                    best, paths = reading["validation_map"], [folder / BEST, *paths]
            if log:
                log.write(step, reading)
            if paths:
                on_first_rank(partial(save, paths, reading))
            if stopping:
                break
        stopping = any_rank(request.received is not None)  # one may have come during the last save
    if stopping:
        say(f"Stopped and saved after step {step:,}. Repeat the same command to go on from there.")
        request.stop()


def _best_score(folder: Path) -> float:
    exists = (folder / BEST).exists()
    return (
        load_checkpoint(folder / BEST).state["reading"]["validation_map"] if exists else -math.inf
    )
