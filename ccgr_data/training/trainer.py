"""One step of training: a model, its losses and its optimiser."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ccgr_data._runtime.ranks import current_rank
from ccgr_data.catalog.hashing import mix
from ccgr_data.catalog.names import choose
from ccgr_data.errors import UsageError
from ccgr_data.training.augment import Draws
from ccgr_data.training.compiling import Compiled
from ccgr_data.training.distributed import whole_batch
from ccgr_data.training.inputs import ByModality, as_arguments, prepared, run_model, without_padding
from ccgr_data.training.losses import triplet_and_cross_entropy
from ccgr_data.training.models import MODELS
from ccgr_data.training.models.declaration import declaration_of, method_of
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.settings import PRECISIONS
from ccgr_data.training.weights import build_model


class Trainer:
    """Trains a recipe's model, one batch at a time.

        trainer = Trainer(recipe, len(ds.subjects), device)
        for batch in ds.identity_batches(8, 16, device=device):
            trainer.step(batch)

    With several ranks, join the process group first.
    """

    def __init__(
        self,
        recipe: Recipe,
        classes: int,
        device: torch.device | str,
        *,
        precision: str | None = None,
        compiled: bool = False,
    ) -> None:
        self.recipe, self.device, self.steps_done = recipe, torch.device(device), 0
        self._rank = current_rank()
        subjects, sequences = recipe.batch
        if subjects * sequences % self._rank.world_size:
            raise UsageError(
                f"A batch of {subjects} x {sequences} does not divide evenly among "
                f"{self._rank.world_size} ranks. Change the batch or the number of processes."
            )
        self.model = build_model(recipe, classes).to(self.device)
        self._declared = declaration_of(self.model)
        on_gpu = self.device.type == "cuda"
        usual = "float16" if on_gpu and self._declared.half_precision else "float32"
        dtype = PRECISIONS[choose("precision", precision or usual, PRECISIONS)]

        if on_gpu and self._rank.world_size > 1:
            nn.SyncBatchNorm.convert_sync_batchnorm(self.model)
        self._losses: nn.Module = _Losses(self.model, recipe, classes, dtype, compiled)
        if self._rank.world_size > 1:
            unused = recipe.model not in MODELS  # only of the baselines do we know there are none
            self._losses = DistributedDataParallel(self._losses, find_unused_parameters=unused)
        self.optimizer = _optimizer(recipe, [w for w in self.model.parameters() if w.requires_grad])
        self._scaler = torch.GradScaler(self.device.type, enabled=dtype == torch.float16)

    def step(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """Learn from one batch. The losses stay on the device, so the CPU can run ahead of it."""
        seed = int(mix(self.recipe.seed, self.steps_done)[0])
        # Dropout then draws the same after a resume, and the caller's generators are left alone.
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            _seed_generators(self.device, (seed + 1 + self._rank.rank) % 2**64)
            losses = self._losses(*self._inputs(batch, seed))
            self.optimizer.zero_grad()
            self._scaler.scale(losses["loss"]).backward()
        self.optimizer.param_groups[0]["lr"] = self.recipe.rate_at(self.steps_done)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.steps_done += 1
        return {name: value.detach() for name, value in losses.items()}

    def close(self) -> None:
        """Let go of the process group. With several ranks, call this before leaving it.

        If DistributedDataParallel outlives the group, it joins gloo's threads while it holds the
        GIL, and hangs if one of them still needs that.
        """
        if isinstance(self._losses, DistributedDataParallel):
            self._losses = self._losses.module

    def _inputs(self, batch: Mapping[str, Any], seed: int) -> tuple[ByModality, ByModality, Tensor]:
        labels, augment = batch["label"].to(self.device), method_of(self.model, "augment")
        draws = Draws(seed, self._rank, len(labels), self.recipe.frames[1], self.device)
        usual_draws = draws if self.recipe.augment and not augment else None
        clips, lengths = {}, {}
        for name in self.recipe.modalities:
            if name not in batch:
                raise UsageError(f"The recipe trains on {name}, but the batch has {list(batch)}.")
            own = batch[name].to(self.device)
            # torch's default collation adds no lengths, and pads nothing.
            length = batch.get(f"{name}_length", torch.full((len(own),), own.shape[1])).cpu()
            if not self._declared.handles_padding:
                own, length = without_padding(own, length)
            clips[name], lengths[name] = prepared(name, own, self._declared, usual_draws), length
        if not (self.recipe.augment and augment):
            return clips, lengths, labels

        views = augment(as_arguments(clips), as_arguments(lengths), draws)
        clips = views if len(clips) > 1 else dict.fromkeys(clips, views)
        count = len(next(iter(clips.values()))) // len(labels)
        return (
            clips,
            {name: own.repeat(count) for name, own in lengths.items()},
            labels.repeat(count),
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.steps_done,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict()["state"],  # its settings are the recipe's
            "scaler": self._scaler.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps_done = state["step"]
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state["optimizer"]})
        if state["scaler"]:  # empty unless it was saved in float16
            self._scaler.load_state_dict(state["scaler"])


class _Losses(nn.Module):
    """From clips to losses. It is one module so that ranks also share the weights of a loss."""

    def __init__(
        self, model: nn.Module, recipe: Recipe, classes: int, dtype: torch.dtype, compiled: bool
    ) -> None:
        super().__init__()
        self.model, self._recipe, self._classes, self._dtype = model, recipe, classes, dtype
        self._forward = Compiled(model.__call__) if compiled else model.__call__

    def forward(self, clips: ByModality, lengths: ByModality, labels: Tensor) -> dict[str, Tensor]:
        with torch.autocast(labels.device.type, self._dtype, enabled=self._dtype != torch.float32):
            output = run_model(self.model, self._forward, clips, lengths)
        logits = getattr(output, "logits", None)
        if logits is not None and (logits.ndim < 2 or logits.shape[1] < self._classes):
            raise UsageError(
                f"Logits are (N, classes) or (N, classes, parts), and there are {self._classes} "
                f"subjects; got {tuple(logits.shape)}. The constructor gets it as `classes`."
            )
        parts: list[Any] = [
            part if part is None else whole_batch(_widened(part)) for part in output
        ]
        whole = type(output)(*parts)
        losses = method_of(self.model, "training_losses") or triplet_and_cross_entropy
        terms = losses(whole, whole_batch(labels), self._recipe)
        if isinstance(terms, Tensor):
            return {"loss": terms}
        return {**terms, "loss": torch.stack(list(terms.values())).sum()}


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _seed_generators(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def _optimizer(recipe: Recipe, weights: list[nn.Parameter]) -> torch.optim.Optimizer:
    if not weights:
        raise UsageError(f"{recipe.model} has no weights to train. Use embed_model to score it.")
    if recipe.optimizer != "sgd":
        adam = torch.optim.Adam if recipe.optimizer == "adam" else torch.optim.AdamW
        return adam(weights, recipe.rate, weight_decay=recipe.decay, fused=True)
    sgd = torch.optim.SGD(weights, recipe.rate, momentum=0.9, weight_decay=recipe.decay, fused=True)
    # Fused SGD leaves its momentum uninitialised if a float16 overflow skips the first step.
    for weight in weights:
        sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return sgd
