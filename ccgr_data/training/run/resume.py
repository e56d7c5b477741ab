"""Resuming: whether a folder's run is the one that is asked for, and what it then becomes."""

from pathlib import Path
from typing import Any

from torch import nn

from ccgr_data.errors import UsageError
from ccgr_data.evaluation.report.files import BEST, CHECKPOINT, EMBEDDINGS, LOG, SCORES, read_run
from ccgr_data.evaluation.run.record import Run, ValidationScores
from ccgr_data.training.distributed import on_first_rank, print_on_rank0
from ccgr_data.training.optim import rate_factor
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.run.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from ccgr_data.training.run.code import UserCode, with_fingerprint
from ccgr_data.training.run.folder import (
    copy_sources,
    kept_checkpoint,
    set_sources_aside,
    write_file,
    write_run_json,
)

_LENGTH = {"steps", "drops"}


def latest_checkpoint(folder: Path, network: type[nn.Module]) -> Checkpoint | None:
    """None if the folder has no trained weights, so that any run may start in it."""
    names = on_first_rank(lambda: {path.name for path in folder.iterdir()})
    for name in (CHECKPOINT, BEST):  # a kill may have come between the two saves
        if name in names and (found := load_checkpoint(folder / name, network, shared=True)).step:
            return found
    taken = [name for name in (EMBEDDINGS, SCORES, "checkpoints") if name in names]
    described = on_first_rank(lambda: read_run(folder))
    if taken or (described and described.step):
        raise UsageError(
            f"{folder} holds {(taken or [LOG])[0]} but no checkpoint to resume. Choose another "
            "--out."
        )
    return None


def check_choices(folder: Path, run: Run, earlier: Run) -> None:
    """Refuse another recipe or other filters. A run may only be made longer."""
    differences = run.differences(earlier)
    is_longer = run.recipe["steps"] > earlier.recipe["steps"] and differences.keys() <= _LENGTH
    if differences and not is_longer:
        raise UsageError(
            f"{folder} holds a different run: {'; '.join(differences.values())}. "
            "Repeat its command to resume it, or choose another --out."
        )


def continued(
    folder: Path, run: Run, latest: Checkpoint, code: UserCode, *, code_changed: bool
) -> Run:
    """`run`, with the history of the run that it continues. Changed code is refused or recorded."""
    earlier, changes = latest.record, code.changes_since(latest, folder)
    kept = ("digest", "code", "samples", "fingerprint", "extensions", "code_changes", "jobs")
    run = run.replace(step=latest.step, **{name: getattr(earlier, name) for name in kept})
    is_longer = run.recipe["steps"] > earlier.recipe["steps"]

    refused = dict(changes)
    if code.settings.test_transform and not run.validation_subjects:
        refused.pop("test_transform", None)  # it has had no say in the weights
    if refused and not code_changed:
        raise UsageError(
            f"{folder} was trained with other code: {'; '.join(refused.values())}. Choose another "
            "--out to train the new code. Or, if the change leaves the run valid, add "
            "--code-changed (code_changed=True) to go on with it, and the run will record that."
        )
    if refused:
        run = run.replace(
            code_changes=(*run.code_changes, (latest.step, "; ".join(refused.values())))
        )
    if is_longer:
        run = run.replace(extensions=(*run.extensions, (latest.step, earlier.recipe["steps"])))
    if changes or is_longer or not earlier.fingerprint:
        run = code.recorded_in(run)
    return run.with_new_digest() if changes or is_longer or not run.digest else run


def adopt_folder(folder: Path, run: Run, recipe: Recipe, latest: Checkpoint | None) -> Run:
    """Put the run's record on the folder's files. Returns it with its best validation so far."""
    best = _best_of(folder, latest) if latest else None
    run = run.replace(validation=best and validation_scores(best.step, best.state["reading"]))
    outdated = {
        name: with_fingerprint(checkpoint._replace(run=run, recipe=recipe))
        for name, checkpoint in ((CHECKPOINT, latest), (BEST, best))
        if checkpoint and _identity(checkpoint.record) != _identity(run)
    }

    def write() -> None:
        if latest and latest.path and recipe.steps != latest.recipe.steps:
            write_file(kept := kept_checkpoint(folder, latest.step), latest.path.read_bytes())
            change = _new_schedule(latest.recipe, recipe, latest.step)
            print_on_rank0(f"{change} Step {latest.step:,} is kept as {kept}.")
        if latest and run.code_changes != latest.record.code_changes:
            set_sources_aside(folder, latest.step)
        for name, state in outdated.items():
            save_checkpoint(run, state, [folder / name])
        write_run_json(folder, run)
        copy_sources(folder, recipe.network())

    on_first_rank(write)
    return run


def validation_scores(step: int, reading: dict[str, Any]) -> ValidationScores:
    return ValidationScores(
        step=step, rank1=reading["validation_rank1"], map=reading["validation_map"]
    )


def _identity(run: Run) -> object:
    return run.model_dump(exclude={"step", "validation"})


def _best_of(folder: Path, latest: Checkpoint) -> Checkpoint | None:
    """Release 0.2.0 could leave the best checkpoint of an abandoned run. That one is moved away."""
    if not on_first_rank((folder / BEST).exists):
        return None
    best = load_checkpoint(folder / BEST, latest.network, shared=True)
    if latest.record.differences(best.record).keys() <= _LENGTH:
        return best
    on_first_rank(lambda: (folder / BEST).replace(folder / f"abandoned-{BEST}"))
    return None


def _new_schedule(old: Recipe, new: Recipe, step: int) -> str:
    growth = f"The run grows from {old.steps:,} to {new.steps:,} steps."
    was, now = (recipe.rate * rate_factor(recipe, step) for recipe in (old, new))
    rates = f"the next step's rate is {now:.3g}, not {was:.3g}"
    if new.schedule in ("one-cycle", "cosine"):
        return f"{growth} Its {new.schedule} schedule is stretched over them, so {rates}."
    if new.drops == old.drops:
        return f"{growth} Its schedule is unchanged, so the rate stays at {now:.3g}."
    before, after = (",".join(map(str, recipe.drops)) or "no step" for recipe in (old, new))
    return f"{growth} Its rate now drops at {after} instead of {before}, so {rates}."
