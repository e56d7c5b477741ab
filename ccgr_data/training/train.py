"""A whole run: plan it, rehearse it, train it step by step, and score it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ccgr_data import CCGR
from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.ranks import current_rank
from ccgr_data._runtime.signals import StopRequest
from ccgr_data.errors import UsageError
from ccgr_data.evaluation import GridReport, RetrievalReport, check_scorable, evaluate
from ccgr_data.evaluation.report.files import BEST, CHECKPOINT
from ccgr_data.loading import Batch, Sampler
from ccgr_data.roots import Root
from ccgr_data.training import validation
from ccgr_data.training.data import held_out_data, training_batches
from ccgr_data.training.distributed import BATCH_NORMS, on_first_rank, print_on_rank0, working_on
from ccgr_data.training.inference import NotFiniteError, embed_samples, embedding_precision
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.run.checkpoint import Checkpoint, CheckpointFile, rehearse_saving
from ccgr_data.training.run.folder import (
    copy_sources,
    kept_checkpoint,
    locked_folder,
    this_job,
    write_run_json,
)
from ccgr_data.training.run.log import Callback, Log, Meter
from ccgr_data.training.run.plan import Plan, plan_run
from ccgr_data.training.run.record import Run
from ccgr_data.training.run.results import score_run_folder
from ccgr_data.training.run.resume import adopt_folder, validation_scores
from ccgr_data.training.settings import Settings
from ccgr_data.training.sources import scoring_options
from ccgr_data.training.trainer import Trainer
from ccgr_data.training.weights import not_finite


def train(
    recipe: Recipe,
    out: AnyPath,
    root: Root = None,
    *,
    filters: Mapping[str, Any] | None = None,
    validate: int = 0,
    init: AnyPath | None = None,
    sampler: Sampler | None = None,
    callbacks: Sequence[Callback] = (),
    code_changed: bool = False,
    settings: Settings | None = None,
) -> GridReport | RetrievalReport | None:
    """Train in the folder `out`, or resume there, then embed and score the test set.

        train(Recipe.paper(Mine), "runs/no-coats", filters={"excluding": "CL"})

    `filters` are those of `CCGR`, and choose the training data. `validate` holds that many of its
    subjects out, to choose the best checkpoint. `init` is a checkpoint to take the first weights
    from. Returns the scores, or None if there are none; the reason is then on stderr.
    """
    if not isinstance(recipe, Recipe):
        raise UsageError(f"train takes a recipe, such as Recipe.paper(model); got {recipe!r:.80}.")
    if not (isinstance(callbacks, Sequence) and all(map(callable, callbacks))):
        raise UsageError(f"callbacks is a list of functions; got {callbacks!r:.80}.")
    folder, settings = user_path(out), settings or Settings()
    choices: dict[str, Any] = {"filters": filters or {}, "validate": validate, "init": init}
    with working_on(settings.device) as device, ExitStack() as held:
        on_first_rank(lambda: held.enter_context(locked_folder(folder)))
        plan = plan_run(
            recipe, folder, root, settings, **choices, sampler=sampler, code_changed=code_changed
        )
        test_set = _test_set(plan.run, root, settings) if settings.score else None
        training = _Training(plan, plan.run, folder, device, settings, sampler)
        if plan.latest and plan.latest.state["step"] == plan.run.recipe.steps:
            print_on_rank0(f"{folder} has already trained for its {plan.run.recipe.steps:,} steps.")
            training.take_folder()
        else:
            if init is not None and not plan.latest:
                training.initial = on_first_rank(lambda: CheckpointFile.at(init))
            training.rehearse(test_set)
            training.fit(callbacks)
        if test_set is None:
            return None
        return score_run_folder(folder, plan.run.recipe.network(), test_set, device, settings)


def _test_set(run: Run, root: Root, settings: Settings) -> CCGR | None:
    """Chosen before training, so that a run that cannot be scored says so at once."""
    try:
        ds = held_out_data(run.recipe, run, root, {}, settings)
        options = scoring_options(run.recipe.network(), ds)
        keys = ds.table["key"].to_pylist()
        check_scorable(keys, gallery=options["gallery"], one_probe=options["one_probe"])
    except UsageError as reason:
        print_on_rank0(f"This run will not be scored. {reason}")
        return None
    return ds


@dataclass
class _Training:
    plan: Plan
    run: Run
    folder: Path
    device: torch.device
    settings: Settings
    sampler: Sampler | None
    initial: CheckpointFile | None = None
    origin: str = ""  #: where the first weights came from, as a sentence

    def fit(self, callbacks: Sequence[Callback]) -> None:
        """Step, log, validate and save, until the last step or a signal."""
        settings, last, is_rank0 = self.settings, self.run.recipe.steps, current_rank().rank == 0
        with ExitStack() as stack:
            trainer = stack.enter_context(closing(self._trainer(compiled=settings.compile)))
            first = trainer.steps_done + 1
            self.run = run = self._with_job(trainer)
            self._announce(trainer)

            request = stack.enter_context(StopRequest())
            best, log = self.take_folder(), None
            if is_rank0:
                log = Log(self.folder, run, first - 1, callbacks, tensorboard=settings.tensorboard)
                stack.callback(log.close)
            # Masks and quantization ranges may hold infinities from the start.
            never_finite = set(not_finite(trainer.model.state_dict()))
            batches, meter = self._batches(trainer), Meter(self.device)
            advance = stack.enter_context(progress("Training", last - first + 1, show=is_rank0))

            for step in range(first, last + 1):
                for _ in range(run.recipe.accumulate):
                    meter.add(trainer.step(meter.next(batches)))
                advance(1)

                stopping = any(trainer.replicas.gather(request.received is not None))
                validating, paths = validation.is_due(run, step), []
                if settings.keep_every and step % settings.keep_every == 0:
                    paths.append(kept_checkpoint(self.folder, step))
                saving = paths or stopping or step % settings.save_every == 0 or step == last
                if not (saving or validating or step % settings.log_every == 0):
                    continue

                reading = meter.read() | {"rate": trainer.rate}
                _check_finite([] if math.isfinite(reading["loss"]) else ["The loss"])
                if saving or validating:
                    state = trainer.state_dict()
                    _check_finite([k for k in not_finite(state["model"]) if k not in never_finite])
                if validating:
                    reading |= self._validate(Checkpoint(run, state))
                    if best is None or reading["validation_map"] >= best["map"]:
                        best = validation_scores(step, reading)
                        paths.append(self.folder / BEST)
                if saving or paths:
                    self._save(Checkpoint(run, state | {"reading": reading}), paths, best)
                if log:
                    log.write(step, reading, trainer.model)
                if stopping:
                    break
            stopping = any(trainer.replicas.gather(request.received is not None))
        if stopping:
            print_on_rank0(
                f"Stopped and saved after step {step:,}. Repeat the same command to resume."
            )
            request.stop()

    def rehearse(self, test_set: CCGR | None) -> None:
        """On a model that is then thrown away: step, save, resume, reload, embed and score."""
        with closing(self._trainer()) as trainer:
            batches = self._batches(trainer)
            for _ in range(self.run.recipe.accumulate):
                trainer.step(next(batches))
            saved = rehearse_saving(Checkpoint(self._with_job(trainer), trainer.state_dict()))
            trainer.load_state_dict(saved.state)
        model = saved.build("The checkpoint")
        ds = self.plan.validation_set if test_set is None else test_set
        if ds is None:
            return
        by_length = ds.table.sort_by(f"{self.run.recipe.modalities[0]}_length")["key"]
        samples = [ds[by_length[row].as_py()] for row in (0, len(by_length) - 1)]
        precision = embedding_precision(model, self.device, self.settings.precision, saved.run)
        blocks = embed_samples(model, samples, ds.modalities, self.device, precision)
        try:
            rows = np.concatenate([block for _, block in blocks] * 2)
        except NotFiniteError:
            return  # after one step, BatchNorm's running statistics may still be far off
        keys = [f"{subject}/{walk}/L1-000" for walk in ("NM1", "BG") for subject in (601, 602)]
        metric = scoring_options(model, ds)["metric"]
        evaluate(rows, keys, gallery=keys[:2], metric=metric, device=self.device)

    def take_folder(self) -> dict[str, Any] | None:
        """Write the run's record and code to the folder. Returns the best validation so far."""

        def write() -> dict[str, Any] | None:
            best = adopt_folder(self.folder, self.run, self.plan.latest)
            copy_sources(self.folder, self.plan.code.values(), self._storage_options)
            return best

        return on_first_rank(write)

    @property
    def _storage_options(self) -> Mapping[str, Any]:
        return self.settings.loader.get("storage_options") or {}

    def _with_job(self, trainer: Trainer) -> Run:
        job = this_job(
            trainer.steps_done + 1, self.device, trainer.precision, self._storage_options
        )
        return self.run.model_copy(update={"jobs": (*self.run.jobs, job)})

    def _trainer(self, *, compiled: bool = False) -> Trainer:
        if compiled:
            torch.compiler.reset()  # an earlier run's shapes would count against torch's limit
        ds, precision = self.plan.training_set, self.settings.precision
        trainer = Trainer(self.run.recipe, ds, self.device, precision=precision, compiled=compiled)
        if self.plan.latest:
            trainer.load_state_dict(self.plan.latest.state)
            self.origin = f"Resuming after step {trainer.steps_done:,}."
        elif self.initial:
            self.origin = self.initial.copy_into(trainer.model, self.run)
        return trainer

    def _batches(self, trainer: Trainer) -> Iterator[Batch]:
        recipe, ds = self.run.recipe, self.plan.training_set
        stream = training_batches(recipe, ds, self.device, self.settings.threads, self.sampler)
        stream.seek(trainer.steps_done * recipe.accumulate)
        return iter(stream)

    def _validate(self, checkpoint: Checkpoint) -> dict[str, float]:
        """On a copy, built as the scored model will be, so that training is left undisturbed."""
        model, ds = checkpoint.build("The checkpoint"), self.plan.validation_set
        precision = embedding_precision(model, self.device, self.settings.precision, self.run)
        return validation.validate(model, ds, self.device, precision, self.settings.threads)  # type: ignore[arg-type]

    def _save(
        self, checkpoint: Checkpoint, others: list[Path], best: dict[str, Any] | None
    ) -> None:
        def write() -> None:
            checkpoint.save([*others, self.folder / CHECKPOINT])
            write_run_json(self.folder, self.run, checkpoint.state["step"], best)

        on_first_rank(write)

    def _announce(self, trainer: Trainer) -> None:
        run, recipe = self.run, self.run.recipe
        how = f"on {self.device.type}{', compiled' if self.settings.compile else ''}"
        lines = [
            f"Training {recipe.model} for {recipe.steps:,} steps with {run.describe_data()}, {how}."
        ]
        lines += [self.origin] if self.origin else []
        if resampled := self.plan.training_set.resampled:
            lines.append(
                f"In {resampled:,} sequences the modalities differ in length, so the longer ones "
                "are resampled to the shortest."
            )
        if trainer.scheduler:
            lines.append("The model's own scheduler replaces the recipe's schedule and warm-up.")
        if drifting := _frozen_norms_in_training_mode(trainer.model):
            lines.append(
                f"{len(drifting)} frozen BatchNorm layers are in training mode, so their running "
                f"statistics will move: {', '.join(drifting[:5])}{', ...' * (len(drifting) > 5)}. "
                "To hold them, override train() and call eval() on them there."
            )
        print_on_rank0("\n".join(lines))


def _frozen_norms_in_training_mode(model: torch.nn.Module) -> list[str]:
    return [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, (*BATCH_NORMS, torch.nn.SyncBatchNorm))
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
