"""A whole run: choose its data, start or resume it, train it, and score it."""

import hashlib
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from ccgr_data import CCGR
from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data.catalog.selection import Selection
from ccgr_data.errors import UsageError
from ccgr_data.evaluation import GridReport, RetrievalReport, load_embeddings, load_report
from ccgr_data.roots import Root, open_store
from ccgr_data.training import embedding
from ccgr_data.training.data import frame_shapes, training_batches, training_data
from ccgr_data.training.devices import working_on
from ccgr_data.training.distributed import on_first_rank, say
from ccgr_data.training.fitting import fit
from ccgr_data.training.held_out import held_out_data, provenance_of
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.resuming import going_on, latest_checkpoint
from ccgr_data.training.run.checkpoint import Checkpoint
from ccgr_data.training.run.folder import BEST, EMBEDDINGS, SCORES, STAMP, locked, saving
from ccgr_data.training.run.record import Run, Start
from ccgr_data.training.settings import Settings
from ccgr_data.training.trained import TorchFile
from ccgr_data.training.trainer import Trainer
from ccgr_data.training.validation import Validation, choose_subjects

AnyReport = GridReport | RetrievalReport


def train(
    recipe: Recipe,
    out: AnyPath,
    root: Root = None,
    *,
    filters: Mapping[str, Any] | None = None,
    validate: int = 0,
    init: AnyPath | None = None,
    settings: Settings | None = None,
) -> AnyReport | None:
    """Train in the folder `out`, or resume there, then embed and score the test set.

        train(Recipe.paper(Mine), "runs/no-coats", filters={"excluding": "CL"})

    `filters` are those of `CCGR`, and choose the training data. `validate` holds that many of its
    subjects out, to choose the best checkpoint. `init` is a checkpoint to take the first weights
    from. Returns the scores, or None if there are none; the reason is then on stderr.
    """
    if not isinstance(recipe, Recipe):
        raise UsageError(f"train takes a recipe, such as Recipe.paper(model); got {recipe!r:.80}.")
    folder, filters, settings = user_path(out), filters or {}, settings or Settings()
    with working_on(settings.device) as device, ExitStack() as held:
        on_first_rank(lambda: held.enter_context(locked(folder)))
        latest = on_first_rank(lambda: latest_checkpoint(folder))
        start = on_first_rank(lambda: _start(init, latest))
        run, ds = _new_run(recipe, root, filters, validate, start, settings)
        test_set = _test_set(run, root, settings) if settings.score else None
        resumed = on_first_rank(lambda: going_on(folder, run, latest))
        state = latest.state if latest and resumed else None
        run = run.model_copy(update={"extensions": resumed.extensions}) if resumed else run

        if state and state["step"] == run.recipe.steps:
            say(f"{folder} has already trained for its {run.recipe.steps:,} steps.")
        else:
            _train(run, ds, root, state, init, folder, device, settings)
        return None if test_set is None else _scores(run, test_set, folder, device, settings)


def _start(init: AnyPath | None, latest: Checkpoint | None) -> Start | None:
    """A run that resumes does not need the checkpoint that it started from."""
    if init is None:
        return None
    recorded = latest.run.start if latest and latest.state["step"] else None
    if recorded and recorded.path == str(user_path(init).resolve()):
        return recorded
    return TorchFile.at(init).as_start(init)


def _new_run(
    recipe: Recipe,
    root: Root,
    filters: Mapping[str, Any],
    validate: int,
    start: Start | None,
    settings: Settings,
) -> tuple[Run, CCGR]:
    chosen = Selection(**{"split": "train", **filters}).filters
    recipe = recipe.for_store(mini=open_store(root, **settings.access).mini)
    ds = training_data(recipe, root, **{**filters, **settings.loader})
    shapes = frame_shapes(ds, transformed="transform" in settings.loader, what="training data")
    seen = start.seen.among(synthetic=ds.synthetic) if start else ()
    if held_out := choose_subjects(ds.subjects, validate, seen):
        rest = [subject for subject in ds.subjects if subject not in held_out]
        ds = training_data(recipe, root, **{**filters, **settings.loader, "subjects": rest})
    run = Run(
        recipe=recipe,
        root=ds.root,
        filters=chosen,
        subjects=ds.subjects,
        sequences=len(ds.table),
        fingerprint=ds._subset.lengths_digest(),
        synthetic=ds.synthetic,
        frame_shapes=shapes,
        validation=held_out,
        start=start,
    )
    return run, ds


def _test_set(run: Run, root: Root, settings: Settings) -> CCGR | None:
    """Chosen before training, so that a run that cannot be scored says so at once."""
    try:
        return held_out_data(run.recipe, run, root, {}, settings)
    except UsageError as reason:
        say(f"This run will not be scored. {reason}")
        return None


def _train(
    run: Run,
    ds: CCGR,
    root: Root,
    state: Mapping[str, Any] | None,
    init: AnyPath | None,
    folder: Path,
    device: torch.device,
    settings: Settings,
) -> None:
    recipe, step, compiled = run.recipe, state["step"] if state else 0, settings.compile
    if compiled:
        torch.compiler.reset()  # an earlier run's shapes would count against torch's limit
    stream = training_batches(recipe, ds, device, settings.threads)
    trainer = Trainer(
        recipe, len(ds.subjects), device, precision=settings.precision, compiled=compiled
    )
    validation = Validation(run, root, settings, step) if run.validation else None

    how = f"on {device.type}{', compiled' if compiled else ''}"
    say(f"Training {recipe.model} for {recipe.steps:,} steps with {run.describe_data()}, {how}.")
    if state:
        trainer.load_state_dict(state)
        stream.load_state_dict(state["loader"])
        say(f"Resuming after step {step:,}.")
    elif init is not None:
        on_first_rank(lambda: TorchFile.at(init)).copy_into(trainer.model, run)
    with closing(trainer):
        fit(trainer, stream, validation, run, folder, settings)


def _scores(
    run: Run, ds: CCGR, folder: Path, device: torch.device, settings: Settings
) -> AnyReport | None:
    """Embed and score, unless the folder has that for this checkpoint and test set already."""
    file = on_first_rank(lambda: TorchFile.at(folder))
    trained = file.trained(run.recipe.network())
    if file.path.name == BEST:
        say(f"Scoring the checkpoint that validated best, of step {trained.step:,}.")
    facts = (trained.step, ds._subset.fingerprint, embedding.scoring_options(trained.model, ds))
    stamp = hashlib.sha256(repr(facts).encode()).hexdigest()
    if not on_first_rank(lambda: _keep_if_current(folder, stamp)):
        provenance = provenance_of(trained, ds)
        embedding.write(trained.model, ds, folder / EMBEDDINGS, device, settings, provenance)
    return on_first_rank(lambda: _report(folder, stamp, device))


def _keep_if_current(folder: Path, stamp: str) -> bool:
    """Whether there are results with this stamp. If not, none is left that could pass for them."""
    is_current = (folder / STAMP).exists() and (folder / STAMP).read_text() == stamp
    if is_current and any((folder / name).exists() for name in (EMBEDDINGS, SCORES)):
        return True
    for name in (STAMP, SCORES):
        (folder / name).unlink(missing_ok=True)
    return False


def _report(folder: Path, stamp: str, device: torch.device) -> AnyReport | None:
    if (folder / SCORES).exists():
        return load_report(folder)
    with saving(folder / STAMP):
        (folder / STAMP).write_text(stamp)
    try:
        report = load_embeddings(folder / EMBEDDINGS).evaluate(device=device, distributed=False)
    except UsageError as reason:
        say(f"Not scored. Run `ccgr evaluate` on {folder / EMBEDDINGS}. {reason}")
        return None
    with saving(folder / SCORES):
        report.save(folder)
    return report
