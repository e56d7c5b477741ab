"""Whether a folder's run is the one that is asked for, and may go on."""

from pathlib import Path

from ccgr_data.errors import UsageError
from ccgr_data.training.distributed import say
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.run.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from ccgr_data.training.run.folder import (
    BEST,
    CHECKPOINT,
    EMBEDDINGS,
    LOG,
    SUMMARY,
    kept_checkpoint,
)
from ccgr_data.training.run.record import Run


def latest_checkpoint(folder: Path) -> Checkpoint | None:
    if (folder / CHECKPOINT).exists():
        return load_checkpoint(folder / CHECKPOINT)
    if taken := [name for name in (BEST, SUMMARY, LOG, EMBEDDINGS) if (folder / name).exists()]:
        raise UsageError(
            f"{folder} holds {taken[0]} but no checkpoint to resume. Choose another --out."
        )
    return None


def going_on(folder: Path, run: Run, latest: Checkpoint | None) -> Run | None:
    """The run that goes on from `latest`, or None if `run` starts anew. Others are refused."""
    if latest is None:
        return None
    earlier, step = latest.run, latest.state["step"]
    run = run.model_copy(update={"extensions": earlier.extensions})
    if not (differences := run.differences(earlier)):
        return run
    log = folder / LOG
    if step == 0 and not (log.exists() and log.stat().st_size):
        return None  # it never got going, perhaps for lack of memory, so there is nothing to lose
    if run.recipe.steps > earlier.recipe.steps and differences.keys() <= {"steps", "drops"}:
        kept = kept_checkpoint(folder, step)
        save_checkpoint(latest, [kept])
        say(f"{_new_schedule(earlier.recipe, run.recipe, step)} Step {step:,} is kept as {kept}.")
        extensions = (*earlier.extensions, (step, earlier.recipe.steps))
        return run.model_copy(update={"extensions": extensions})
    raise UsageError(
        f"{folder} holds a different run: {'; '.join(differences.values())}. "
        "Repeat its command to resume it, or choose another --out."
    )


def _new_schedule(old: Recipe, new: Recipe, step: int) -> str:
    growth = f"The run grows from {old.steps:,} to {new.steps:,} steps."
    rates = f"the next step's rate is {new.rate_at(step):.3g}, not {old.rate_at(step):.3g}"
    if new.schedule == "one-cycle":
        return f"{growth} Its one cycle is stretched over them, so {rates}."
    before, after = (",".join(map(str, recipe.drops)) or "no step" for recipe in (old, new))
    if before == after:
        return f"{growth} Its rate still drops at {after}, and stays at {new.rate_at(step):.3g}."
    return f"{growth} Its rate now drops at {after} instead of {before}, so {rates}."
