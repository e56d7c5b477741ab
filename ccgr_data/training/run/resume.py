"""Resuming: whether the recipe, code and data are still a run's own, and what it becomes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ccgr_data import CCGR
from ccgr_data._runtime.user_code import Code, describe
from ccgr_data.errors import UsageError
from ccgr_data.evaluation.report.files import BEST, CHECKPOINT, EMBEDDINGS, LOG, SCORES
from ccgr_data.loading import Sampler
from ccgr_data.training.distributed import on_first_rank, print_on_rank0
from ccgr_data.training.models.registry import BUILT_IN, name_of
from ccgr_data.training.optim import rate_factor
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.run.checkpoint import Checkpoint, Trained, load_checkpoint
from ccgr_data.training.run.folder import (
    SOURCE,
    kept_checkpoint,
    read_run_json,
    set_sources_aside,
    write_run_json,
)
from ccgr_data.training.run.record import CodeRecord, Run
from ccgr_data.training.settings import Settings

_LENGTH = {"steps", "drops"}
_CODE_ROLES = ("model", "transform", "sampler", "test_transform")


def latest_checkpoint(folder: Path) -> Checkpoint | None:
    """None if the folder has no trained weights, so that any run may start in it."""
    for name in (CHECKPOINT, BEST):  # a kill may have come between the two saves
        # Formats 1 and 2 were saved before the first step too.
        if (folder / name).exists() and (found := load_checkpoint(folder / name)).state["step"]:
            return found
    taken = [name for name in (EMBEDDINGS, SCORES, "checkpoints") if (folder / name).exists()]
    if taken or read_run_json(folder).get("step"):
        raise UsageError(
            f"{folder} holds {(taken or [LOG])[0]} but no checkpoint to resume. Choose another "
            "--out."
        )
    return None


def user_code(
    network: type[nn.Module], settings: Settings, sampler: Sampler | None
) -> dict[str, Code]:
    """What the user has written, by its role in a run."""
    given = {
        "model": None if name_of(network) in BUILT_IN else network,
        "transform": settings.loader.get("transform"),
        "test_transform": settings.test_transform,
        "sampler": sampler,
    }
    return {role: describe(own) for role, own in given.items() if own is not None}


def check_choices(folder: Path, run: Run, earlier: Run) -> None:
    """Refuse another recipe or other filters. A run may only be made longer."""
    differences = run.differences(earlier)
    is_longer = run.recipe.steps > earlier.recipe.steps and differences.keys() <= _LENGTH
    if differences and not is_longer:
        raise UsageError(
            f"{folder} holds a different run: {'; '.join(differences.values())}. "
            "Repeat its command to resume it, or choose another --out."
        )


def resume_run(folder: Path, run: Run, latest: Checkpoint, *, code_changed: bool) -> Run:
    """`run`, with the history of the run that it continues. Changed code is refused or recorded."""
    earlier, step = latest.run, latest.state["step"]
    changes = earlier.changed_code(run.code, _CODE_ROLES)
    history: dict[str, Any] = {
        name: getattr(earlier, name) for name in ("extensions", "code_changes", "jobs")
    }
    # Code that counts as the same keeps its digest, and so the run keeps its own.
    history["code"] = run.code | {r: own for r, own in earlier.code.items() if r not in changes}
    if "test_transform" in run.code and not run.validation:
        changes.pop("test_transform", None)  # it has had no say in the weights
    if changes and not code_changed:
        raise UsageError(
            f"{folder} was trained with other code: {'; '.join(changes.values())}. Choose another "
            "--out to train the new code. Or, if the change leaves the run valid, add "
            "--code-changed (code_changed=True) to go on with it, and the run will record that."
        )
    if changes:
        history["code_changes"] += ((step, "; ".join(changes.values())),)
    if run.recipe.steps > earlier.recipe.steps:
        history["extensions"] += ((step, earlier.recipe.steps),)
    return run.model_copy(update=history)


def check_embedding_code(trained: Trained, settings: Settings, *, code_changed: bool) -> Run | None:
    """The record that embeddings will carry. Code other than the run's is refused."""
    if (run := trained.run) is None:
        return None
    given = on_first_rank(lambda: user_code(type(trained.model), settings, None))
    now = {role: CodeRecord.of(own) for role, own in given.items()}
    changes = run.changed_code(now, ("model", "test_transform"))
    code = {role: own for role, own in run.code.items() if role not in changes}
    code |= {role: own for role, own in now.items() if role in changes}
    if "test_transform" not in run.code:
        changes.pop("test_transform", None)
    if changes and not code_changed:
        raise UsageError(
            f"The run was made with other code: {'; '.join(changes.values())}. Its own code is in "
            f"its folder, under {SOURCE}/. To embed with this code anyway, add --code-changed "
            "(code_changed=True), and the embeddings will record that."
        )
    history = run.code_changes + (((trained.step, "; ".join(changes.values())),) if changes else ())
    return run.model_copy(update={"code": code, "code_changes": history})


def check_data(folder: Path, run: Run, training_set: CCGR, latest: Checkpoint) -> None:
    """Refuse a store in which the run's own sequences are missing, or hold something else."""
    earlier = latest.run
    if earlier.predates_digests:
        is_same = training_set.lengths_digest() == earlier.fingerprint
        if is_same and not _has_same_members(training_set, latest.state["loader"]):
            raise UsageError(
                f"{folder} is from an earlier release, which knew data only by its compressed "
                f"bytes, and those differ in {run.root}. Resume on the store that it trained on, "
                "or on a copy of that made with: ccgr ingest OLD_STORE --to NEW_STORE"
            )
    else:
        is_same = run.data_digest == earlier.data_digest
    if not is_same:
        missing = earlier.sequences - run.sequences
        change = f"{missing:,} are missing" if missing > 0 else "some have changed"
        raise UsageError(
            f"{folder} holds a run on other data: of its {earlier.describe_data()}, {change} in "
            f"{run.root}. Resume on the data that it trained on, or choose another --out."
        )


def _has_same_members(ds: CCGR, loader_state: Mapping[str, Any]) -> bool:
    stream = ds.samples()
    try:
        stream.load_state_dict(stream.state_dict() | {"data": loader_state["data"]})
    except UsageError:
        return False
    return True


def adopt_folder(folder: Path, run: Run, latest: Checkpoint | None) -> dict[str, Any] | None:
    """Put the run's record on the folder's files. Returns the best validation so far, if any."""
    step, best = latest.state["step"] if latest else 0, _own_best(folder, latest)
    if latest and run.model_dump() != latest.run.model_dump():
        if run.recipe.steps != latest.run.recipe.steps:
            latest.save([kept := kept_checkpoint(folder, step)])
            change = _new_schedule(latest.run.recipe, run.recipe, step)
            print_on_rank0(f"{change} Step {step:,} is kept as {kept}.")
        if run.code_changes != latest.run.code_changes:
            set_sources_aside(folder, step)
        Checkpoint(run, latest.state).save([folder / CHECKPOINT])
    if best and run.model_dump() != best.run.model_dump():
        Checkpoint(run, best.state).save([folder / BEST])
    scores = validation_scores(best.state["step"], best.state["reading"]) if best else None
    write_run_json(folder, run, step, scores)
    return scores


def validation_scores(step: int, reading: dict[str, Any]) -> dict[str, Any]:
    return {"step": step, "rank1": reading["validation_rank1"], "map": reading["validation_map"]}


def _own_best(folder: Path, latest: Checkpoint | None) -> Checkpoint | None:
    """Release 0.2.0 could leave the best checkpoint of an abandoned run. That one is moved away."""
    if not (latest and (folder / BEST).exists()):
        return None
    best = load_checkpoint(folder / BEST)
    if latest.run.differences(best.run).keys() <= _LENGTH:
        return best
    (folder / BEST).replace(folder / f"abandoned-{BEST}")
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
