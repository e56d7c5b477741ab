"""One step of training: what a plain PyTorch loop does with a batch."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from ccgr_data import GaitDataset
from ccgr_data._runtime.devices import compute_device
from ccgr_data._runtime.names import choose
from ccgr_data._runtime.ranks import ALONE, current_rank
from ccgr_data.errors import UsageError
from ccgr_data.modalities import MODALITIES
from ccgr_data.training.distributed import print_on_rank0
from ccgr_data.training.inputs import Modalities, full_precision_if
from ccgr_data.training.models.declaration import declaration_of, method_of
from ccgr_data.training.objective import Inputs, Objective
from ccgr_data.training.optim import build_optimizer, densify_gradients, rate_factor, scaled_rates
from ccgr_data.training.parallel import (
    Ranks,
    data_parallel,
    local_batch_norms,
    synchronise_batch_norms,
)
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.recompute import can_recompute, enable_recompute
from ccgr_data.training.seeding import seeded_batch
from ccgr_data.training.settings import PRECISIONS
from ccgr_data.training.weights import build_model, load_weights, saved_weights, unsaved_digests

# Beside a weight and its gradient: Adam's two moments, and DistributedDataParallel's bucket.
_COPIES_OF_A_WEIGHT = 3


class OutOfMemoryError(UsageError, torch.OutOfMemoryError):
    """A step does not fit in the GPU."""


class Trainer:
    """Trains a recipe's model, one batch at a time.

        trainer = Trainer(recipe, ds, device)
        for batch in ds.identity_batches(8, 16, device=device):
            trainer.step(batch)

    In place of the dataset, it takes the number of subjects. With several ranks, join the process
    group first. The ranks first meet in `step` or `fit_memory`, so one alone may build a trainer.
    """

    def __init__(
        self,
        recipe: Recipe,
        classes: GaitDataset | int,
        device: torch.device | str,
        *,
        precision: str | None = None,
        compiled: bool = False,
        recompute: bool = False,
    ) -> None:
        self.recipe, classes, modalities = _for_data(recipe, classes)
        on_gpu = torch.device(device).type == "cuda"
        self.device = compute_device(device) if on_gpu else torch.device(device)
        if on_gpu and current_rank().world_size > 1:
            torch.cuda.set_device(self.device)  # NCCL and the loader's "cuda" take the current one
        self.model = model = build_model(self.recipe, classes).to(self.device)
        model.train()
        self._unsaved, self._batches_done = unsaved_digests(model), 0
        self.precision = choose("precision", precision or self._usual_precision(), PRECISIONS)
        self._dtype = dtype = PRECISIONS[self.precision]
        self.recompute = recompute
        if recompute:
            enable_recompute(model)

        self._objective = Objective(
            model,
            self.recipe,
            classes,
            modalities,
            device=self.device,
            dtype=dtype,
            compiled=compiled,
        )
        self.ranks = Ranks(current_rank())
        self._parallel: DistributedDataParallel | None = None
        self._frozen: dict[str, nn.Parameter] = {}
        self.optimizer, self.scheduler = build_optimizer(model, self.recipe)
        self._scaler = torch.GradScaler(self.device.type, enabled=self.precision == "float16")
        #: The first parameter group's learning rate in the latest step.
        self.rate = 0.0

    @property
    def steps_done(self) -> int:
        return self._batches_done // self.recipe.accumulate

    def step(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """Learn from one batch. The optimizer steps after every `recipe.accumulate` calls.

        The losses stay on the device, so that the CPU can run ahead of it.
        """
        number, accumulate = self._batches_done, self.recipe.accumulate
        updating = (number + 1) % accumulate == 0
        if number % accumulate == 0:
            self.model.zero_grad()
        with self._computing(self.ranks):
            # Before the timeout, since another rank may still be loading, saving or logging.
            inputs = self._objective.inputs(batch, number, self.ranks)
            with self.ranks.timeout():
                if self.ranks.several and self._parallel is None:
                    self._distribute(inputs)
                with nullcontext() if updating else self._without_averaging():
                    losses = (self._parallel or self._objective)(inputs, self.ranks)
                    self._scaler.scale(losses["loss"] / accumulate).backward()
                if updating:
                    self._update_weights()
        self._batches_done += 1
        return {name: value.detach() for name, value in losses.items()}

    def local_losses(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """The losses of a batch on this rank alone, without learning from it."""
        alone = Ranks(ALONE)
        with self._computing(alone), local_batch_norms(self.model):
            return self._objective(self._objective.inputs(batch, self._batches_done, alone), alone)

    def fit_memory(self, batch: Mapping[str, Any]) -> bool:
        """Turn `recompute` on if any rank's GPU needs it for this batch, and return `recompute`.

        Call it before the first step, on a trainer that will be thrown away.
        """
        if self.device.type != "cuda" or not self.ranks.any(not self._fits(batch)):
            return self.recompute
        if can_recompute(type(self.model)) and not self.recompute:
            enable_recompute(self.model)
            self.recompute = True
            if not self.ranks.any(not self._fits(batch)):
                print_on_rank0(
                    "A plain step does not fit in the GPU's memory, so --recompute is on. The "
                    "results are the same, and a step takes longer."
                )
                return True
        raise self._out_of_memory()

    def _fits(self, batch: Mapping[str, Any]) -> bool:
        """Each rank tries alone, since one that failed in a step would leave the others waiting."""
        weights = [w for w in self.model.parameters() if w.requires_grad and not is_lazy(w)]
        size = _COPIES_OF_A_WEIGHT * sum(w.numel() * w.element_size() for w in weights)
        try:
            _reserved = torch.empty(size, dtype=torch.uint8, device=self.device)
            loss = self.local_losses(batch)["loss"]
            with local_batch_norms(self.model):  # recomputing runs them again
                loss.backward()
        except torch.OutOfMemoryError:
            return False
        finally:
            self.model.zero_grad()
        return True

    @contextmanager
    def _computing(self, ranks: Ranks) -> Iterator[None]:
        seeds = seeded_batch(self.recipe.seed, self._batches_done, ranks.rank.rank, self.device)
        try:
            with seeds, full_precision_if(self._dtype):
                yield
        except torch.OutOfMemoryError:
            raise self._out_of_memory() from None

    def _without_averaging(self) -> AbstractContextManager[None]:
        if self._parallel is None or self._parallel.static_graph:  # which fails under no_sync
            return nullcontext()
        return self._parallel.no_sync()

    def _out_of_memory(self) -> OutOfMemoryError:
        remedies = ["use more GPUs, which share the batch", "lower --batch or --frames"]
        if self.precision == "float32":
            remedies.insert(0, "use --precision bfloat16")
        if not can_recompute(type(self.model)):
            remedies.append("give the model a method recomputed_layers()")
        elif not self.recompute:
            remedies.insert(0, "add --recompute, which gives the same results")
        return OutOfMemoryError(
            f"A step of {self.recipe.model} does not fit in the GPU's memory"
            f"{', even with --recompute' * self.recompute}. Stop any other jobs on the GPU, or "
            f"{'; or '.join(remedies)}."
        )

    def _distribute(self, inputs: Inputs) -> None:
        """This waits for the first batch, which gives lazy layers their shapes."""
        if any(map(is_lazy, [*self.model.parameters(), *self.model.buffers()])):
            with torch.no_grad():
                self._objective(inputs, Ranks(ALONE))
        if self.device.type == "cuda" and declaration_of(self.model).sync_batchnorm:
            synchronise_batch_norms(self.model)
        self._parallel = data_parallel(self._objective, self.model)
        self._frozen = {name: w for name, w in self.model.named_parameters() if not w.requires_grad}

    def _update_weights(self) -> None:
        recipe = self.recipe
        if thawed := [name for name, weight in self._frozen.items() if weight.requires_grad]:
            raise UsageError(
                f"{thawed[0]} was frozen at the first step and now trains, but "
                "DistributedDataParallel would not average its gradient. Leave requires_grad on, "
                "and run that part under torch.no_grad() until it should learn."
            )
        if method_of(self.model, "configure_optimizer") is None:
            densify_gradients(self.model)
        if recipe.clip_norm:
            self._scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), recipe.clip_norm)
        factor = 1.0 if self.scheduler else rate_factor(recipe, self.steps_done)
        with scaled_rates(self.optimizer, factor):
            self.rate = float(self.optimizer.param_groups[0]["lr"] or 0)
            self._scaler.step(self.optimizer)
        self._scaler.update()
        if self.scheduler:
            self.scheduler.step()

    def _usual_precision(self) -> str:
        """Loss scaling, which float16 needs, works only on dense float32 weights."""
        suits_half = declaration_of(self.model).half_precision and not any(
            weight.is_sparse or (weight.requires_grad and weight.dtype != torch.float32)
            for weight in self.model.parameters()
        )
        return "float16" if self.device.type == "cuda" and suits_half else "float32"

    def state_dict(self) -> dict[str, Any]:
        if self._batches_done % self.recipe.accumulate:
            raise UsageError("Gradients are being accumulated. Save after an optimizer step.")
        for part, digest in unsaved_digests(self.model).items():
            if digest != self._unsaved[part]:
                raise UsageError(
                    f"{part} is declared unsaved, but training has changed it. Freeze its weights "
                    "with requires_grad_(False), and keep its BatchNorm layers in eval mode."
                )
        optimizer = self.optimizer.state_dict()
        return {
            "step": self.steps_done,
            "model": saved_weights(self.model),
            "unsaved": self._unsaved,
            "optimizer": optimizer.pop("state"),
            "optimizer_settings": optimizer,
            "scaler": self._scaler.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._batches_done = state["step"] * self.recipe.accumulate
        load_weights(self.model, state, "The checkpoint")
        if self.scheduler:
            self._replay_scheduler()
        rates = [group["lr"] for group in self.optimizer.param_groups]
        settings = state.get("optimizer_settings") or self.optimizer.state_dict()  # formats 1 and 2
        # A copy, or the optimizer would go on to change the caller's tensors in place.
        self.optimizer.load_state_dict(deepcopy({**settings, "state": state["optimizer"]}))
        if self.scheduler:
            for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
        if state["scaler"]:  # empty unless it was saved in float16
            self._scaler.load_state_dict(state["scaler"])

    def _replay_scheduler(self) -> None:
        """A saved scheduler would hold on to the old length of a run that has been made longer."""
        self.optimizer, self.scheduler = build_optimizer(self.model, self.recipe)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(self.steps_done):
                self.scheduler.step()  # type: ignore[union-attr]

    def close(self) -> None:
        """Let go of the process group. Call this before you leave it."""
        self._parallel = None
        self.ranks.close()


def _for_data(recipe: Recipe, data: GaitDataset | int) -> tuple[Recipe, int, Modalities]:
    """The recipe for the dataset, the number of subjects, and the recipe's modalities."""
    if isinstance(data, GaitDataset):
        recipe = recipe.for_dataset(data.dataset)
        classes, known = len(data.subjects), data.modalities
    elif recipe.depends_on_store:
        raise UsageError(
            "This recipe depends on the dataset, and a number of subjects does not name one. Call "
            "Trainer(recipe, ds, device), or give Recipe.paper dataset=NAME."
        )
    else:
        classes, known = data, MODALITIES
    if absent := [name for name in recipe.modalities if name not in known]:
        raise UsageError(f"The recipe trains on {absent[0]}. Give Trainer a dataset that loads it.")
    return recipe, classes, {name: known[name] for name in recipe.modalities}
