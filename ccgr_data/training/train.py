"""A whole run: plan it, rehearse it, train it step by step, and score it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ccgr_data import GaitDataset
from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.ranks import current_rank
from ccgr_data._runtime.signals import StopRequest
from ccgr_data.errors import UsageError
from ccgr_data.evaluation import Report
from ccgr_data.evaluation.report.files import BEST, CHECKPOINT
from ccgr_data.evaluation.run.record import Run
from ccgr_data.loading import Batch, Sampler
from ccgr_data.roots import Root
from ccgr_data.training import validation
from ccgr_data.training.data import training_batches
from ccgr_data.training.distributed import (
    BATCH_NORMS,
    on_first_rank,
    print_on_rank0,
    share_buffers,
    working_on,
)
from ccgr_data.training.pictures import pictures_of
from ccgr_data.training.preparation import prepared_model
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.run.checkpoint import Checkpoint, rehearse_saving, save_checkpoint
from ccgr_data.training.run.code import with_fingerprint
from ccgr_data.training.run.folder import (
    kept_checkpoint,
    locked_folder,
    this_job,
    write_file,
    write_run_json,
)
from ccgr_data.training.run.log import Callback, Log, Meter
from ccgr_data.training.run.plan import Job, plan_job
from ccgr_data.training.run.results import plan_tests, rehearse_scoring, score_tests
from ccgr_data.training.run.resume import adopt_folder, validation_scores
from ccgr_data.training.settings import Settings
from ccgr_data.training.trainer import Trainer
from ccgr_data.training.weights import not_finite


def train(
    recipe: Recipe,
    out: AnyPath,
    root: Root = None,
    *,
    filters: Mapping[str, Any] | None = None,
    validate: int = 0,
    test_on: Sequence[Root] = (),
    init: AnyPath | None = None,
    sampler: Sampler | None = None,
    callbacks: Sequence[Callback] = (),
    code_changed: bool = False,
    settings: Settings | None = None,
) -> Report | None:
    """Train in the folder `out`, or resume there, then embed and score the test set.

        train(Recipe.paper(Mine), "runs/no-coats", filters={"excluding": "CL"})

    `filters` choose the training data. `validate` holds that many of its subjects out, to choose
    the best checkpoint. `init` is a checkpoint to take the first weights from. The scores on each
    store in `test_on` are saved in the run, in a folder named after its dataset. Returns the scores
    on the run's own dataset, or None if there are none; the reason is then on stderr.
    """
    if not isinstance(recipe, Recipe):
        raise UsageError(f"train takes a recipe, such as Recipe.paper(model); got {recipe!r:.80}.")
    if not (isinstance(callbacks, Sequence) and all(map(callable, callbacks))):
        raise UsageError(f"callbacks is a list of functions; got {callbacks!r:.80}.")
    folder, settings = user_path(out), settings or Settings()
    choices: dict[str, Any] = {"filters": filters or {}, "validate": validate, "init": init}
    with working_on(settings.device) as device, ExitStack() as held:
        on_first_rank(lambda: held.enter_context(locked_folder(folder)))
        job = plan_job(
            recipe, folder, root, settings, **choices, sampler=sampler, code_changed=code_changed
        )
        test_sets = plan_tests(job, root, test_on)
        if job.run.step == job.recipe.steps:
            print_on_rank0(f"{folder} has already trained for its {job.recipe.steps:,} steps.")
            adopt_folder(folder, job.run, job.recipe, job.latest)
        else:
            recompute = _rehearse(job, device, next(iter(test_sets.values()), job.validation_set))
            _fit(job, device, callbacks, recompute=recompute)
        return score_tests(job, test_sets, device)


def _fit(job: Job, device: torch.device, callbacks: Sequence[Callback], *, recompute: bool) -> None:
    """Step, log, validate and save, until the last step or a signal."""
    settings, last, is_rank0 = job.settings, job.recipe.steps, current_rank().rank == 0
    with ExitStack() as stack:
        trainer, origin = _trainer(job, device, compiled=settings.compile, recompute=recompute)
        stack.callback(trainer.close)
        _announce(job, trainer, origin)
        first = trainer.steps_done + 1

        request = stack.enter_context(StopRequest())
        run, log = adopt_folder(job.folder, _record(job, trainer), job.recipe, job.latest), None
        if is_rank0:
            log = Log(job.folder, run, first - 1, callbacks, tensorboard=settings.tensorboard)
            stack.callback(log.close)
            stack.callback(_save_pictures, job.folder, trainer.model)
        # Masks and quantization ranges may hold infinities from the start.
        never_finite = set(not_finite(trainer.model.state_dict()))
        batches, meter = _batches(job, trainer), Meter(device)
        advance = stack.enter_context(progress("Training", last - first + 1, show=is_rank0))

        for step in range(first, last + 1):
            for _ in range(job.recipe.accumulate):
                meter.add(trainer.step(meter.next(batches)))
            advance(1)

            stopping = trainer.ranks.any(request.received is not None)
            validating, copies = validation.is_due(run, step), []
            if settings.keep_every and step % settings.keep_every == 0:
                copies.append(kept_checkpoint(job.folder, step))
            saving = copies or stopping or step % settings.save_every == 0 or step == last
            if not (saving or validating or step % settings.log_every == 0):
                continue

            reading = meter.read() | {"rate": trainer.rate}
            _check_finite([] if math.isfinite(reading["loss"]) else ["The loss"])
            if saving or validating:
                state = trainer.state_dict()
                _check_finite([k for k in not_finite(state["model"]) if k not in never_finite])
            if validating:
                reading |= _validate(job, Checkpoint(run, job.recipe, state), device)
                if run.validation is None or reading["validation_map"] >= run.validation.map:
                    run = run.replace(validation=validation_scores(step, reading))
                    copies.append(job.folder / BEST)
            if saving or copies:
                _save(job, run, state | {"reading": reading}, copies, trainer.model)
            if log:
                log.write(step, reading, trainer.model)
            if stopping:
                break
        stopping = trainer.ranks.any(request.received is not None)
    if stopping:
        print_on_rank0(f"Stopped and saved after step {step:,}. Repeat the same command to resume.")
        request.stop()


def _rehearse(job: Job, device: torch.device, ds: GaitDataset | None) -> bool:
    """On a model that is then thrown away: step, save, resume, reload, embed and score.

    Returns whether activations must be recomputed for a step to fit in memory.
    """
    trainer, _ = _trainer(job, device, compiled=False, recompute=job.settings.recompute)
    with closing(trainer):
        batches = _batches(job, trainer)
        recompute = trainer.fit_memory(next(batches))
        for _ in range(job.recipe.accumulate):
            trainer.step(next(batches))
        saved = Checkpoint(_record(job, trainer), job.recipe, rehearse_saving(trainer.state_dict()))
        trainer.load_state_dict(saved.state)
    model = prepared_model(saved)
    if ds is not None:
        rehearse_scoring(model, ds, device, job.settings.precision)
    return recompute


def _trainer(job: Job, device: torch.device, **options: bool) -> tuple[Trainer, str]:
    """The trainer at the job's first step, and a sentence on where its weights come from."""
    if options["compiled"]:
        torch.compiler.reset()  # an earlier run's shapes would count against torch's limit
    precision = job.settings.precision
    trainer = Trainer(job.recipe, job.training_set, device, precision=precision, **options)
    if job.latest:
        trainer.load_state_dict(job.latest.state)
        return trainer, f"Resuming after step {trainer.steps_done:,}."
    return trainer, job.init.copy_into(trainer.model, job.run, job.recipe) if job.init else ""


def _batches(job: Job, trainer: Trainer) -> Iterator[Batch]:
    threads = job.settings.threads
    stream = training_batches(job.recipe, job.training_set, trainer.device, threads, job.sampler)
    stream.seek(trainer.steps_done * job.recipe.accumulate)
    return iter(stream)


def _record(job: Job, trainer: Trainer) -> Run:
    """The run, with this job among its jobs."""
    new = this_job(trainer.steps_done + 1, trainer.device, trainer.precision)
    return job.run.replace(jobs=(*job.run.jobs, new))


def _validate(job: Job, checkpoint: Checkpoint, device: torch.device) -> dict[str, float]:
    """On a copy, built as the scored model will be, so that training is left undisturbed."""
    model = prepared_model(checkpoint)
    share_buffers(model)
    return validation.validate(model, job.validation_set, device, job.settings)  # type: ignore[arg-type]


def _save(job: Job, run: Run, state: dict[str, Any], copies: list[Path], model: nn.Module) -> None:
    state = with_fingerprint(Checkpoint(run, job.recipe, state))

    def write() -> None:
        save_checkpoint(run, state, [*copies, job.folder / CHECKPOINT])
        write_run_json(job.folder, run.replace(step=state["step"]))
        _save_pictures(job.folder, model)

    on_first_rank(write)


def _save_pictures(folder: Path, model: nn.Module) -> None:
    for name, png in pictures_of(model).items():
        write_file(folder / name, png)


def _announce(job: Job, trainer: Trainer, origin: str) -> None:
    recipe, how = job.recipe, trainer.device.type + ", compiled" * job.settings.compile
    lines = [
        f"Training {recipe.model} for {recipe.steps:,} steps with {job.run.describe_data()}, "
        f"on {how}.",
        recipe.source,
        origin,
    ]
    if resampled := job.training_set.resampled:
        lines.append(
            f"In {resampled:,} sequences the modalities differ in length, so the longer ones "
            "are resampled to the shortest."
        )
    computed = {name.split()[0] for name in job.run.fingerprint}
    if "model" in job.run.code and (lacking := sorted({"embedding", "loss"} - computed)):
        lines.append(
            f"The model gives no {' or '.join(lacking)} for a small trial input, so a later change "
            "to that is noticed only if it is in the model's own file."
        )
    if trainer.scheduler:
        lines.append("The model's own scheduler replaces the recipe's schedule and warm-up.")
    if drifting := _frozen_norms_in_training_mode(trainer.model):
        lines.append(
            f"{len(drifting)} frozen BatchNorm layers are in training mode, so their running "
            f"statistics will move: {', '.join(drifting[:5])}{', ...' * (len(drifting) > 5)}. "
            "To hold them, override train() and call eval() on them there."
        )
    print_on_rank0("\n".join(filter(None, lines)))


def _frozen_norms_in_training_mode(model: nn.Module) -> list[str]:
    return [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, (*BATCH_NORMS, nn.SyncBatchNorm))
        and layer.training
        and layer.track_running_stats
        and layer.affine
        and not layer.weight.requires_grad
    ]


def _check_finite(faulty: Sequence[str]) -> None:
    if faulty:
        raise UsageError(
            f"{faulty[0]} is no longer finite, so training stopped and kept its last checkpoint. "
            "Resume with --precision bfloat16, or start a run with a lower --rate or --clip-norm."
        )
