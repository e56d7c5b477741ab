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
from ccgr_data.loading import transforms
from ccgr_data.training import augment, losses
from ccgr_data.training.collective import whole_batch
from ccgr_data.training.models import MODELS, GaitModel, Output
from ccgr_data.training.recipes import Recipe

PRECISIONS = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


def build_model(recipe: Recipe, classes: int) -> GaitModel:
    """The recipe's model, with the first weights that its seed gives on every rank."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        return MODELS[recipe.model](classes, recipe.width)


def model_input(clips: Tensor, modality: str) -> Tensor:
    """A batch's float clips as the models take them: images cut, poses normalised."""
    return transforms.normalize_pose(clips) if modality == "pose" else transforms.crop(clips)


class Trainer:
    """Trains a recipe's model, one batch at a time.

        trainer = Trainer(recipe, len(ds.subjects), device)
        for batch in ds.identity_batches(8, 16, device=device, dtype=torch.float32):
            trainer.step(batch)

    Batches are uncut. With several ranks, join the process group first.
    """

    def __init__(
        self,
        recipe: Recipe,
        classes: int,
        device: torch.device,
        *,
        precision: str | None = None,
        compiled: bool = False,
    ) -> None:
        self.recipe, self.device, self.steps_done = recipe, device, 0
        self._rank = current_rank()
        subjects, sequences = recipe.batch
        if subjects * sequences % self._rank.world_size:
            raise UsageError(
                f"A batch of {subjects} x {sequences} does not divide evenly among "
                f"{self._rank.world_size} ranks. Change the batch or the number of processes."
            )
        on_gpu = device.type == "cuda"
        precision = precision or ("float16" if on_gpu else "float32")
        self._dtype = PRECISIONS[choose("precision", precision, PRECISIONS)]

        self.model = build_model(recipe, classes).to(device)
        if on_gpu and self._rank.world_size > 1:
            nn.SyncBatchNorm.convert_sync_batchnorm(self.model)
        if compiled:
            self.model.encode = torch.compile(self.model.encode)  # type: ignore[method-assign]
        self._network: nn.Module = self.model
        if self._rank.world_size > 1:
            self._network = DistributedDataParallel(self.model)
        self.optimizer = _optimizer(recipe, list(self.model.parameters()))
        self._scaler = torch.GradScaler(device.type, enabled=self._dtype == torch.float16)

    def step(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """Learn from one batch. The losses stay on the device, so the CPU can run ahead of it."""
        clips, lengths, labels = self._inputs(batch)
        with torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32):
            output = self._network(clips, lengths)
        terms = self._losses(output, labels)
        loss = torch.stack(list(terms.values())).sum()

        self.optimizer.zero_grad()
        self._scaler.scale(loss).backward()
        self.optimizer.param_groups[0]["lr"] = self.recipe.rate_at(self.steps_done)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.steps_done += 1
        return {name: value.detach() for name, value in {"loss": loss, **terms}.items()}

    def close(self) -> None:
        """Let go of the process group. With several ranks, call this before leaving it.

        If DistributedDataParallel outlives the group, it joins gloo's threads while it holds the
        GIL, and hangs if one of them still needs that.
        """
        self._network = self.model

    def _inputs(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
        modality = self.recipe.modality
        clips, lengths, labels = batch[modality], batch[f"{modality}_length"], batch["label"]
        labels = labels.to(self.device)
        if not self.recipe.augment:
            return model_input(clips, modality), lengths, labels
        seed = int(mix(self.recipe.seed, self.steps_done)[0])
        if modality != "pose":
            return augment.augment_images(clips, seed, self._rank), lengths, labels
        poses = model_input(clips, modality)
        views = augment.two_noisy_views(poses, seed, self._rank, self.recipe.frames[1])
        return views, lengths.repeat(2), labels.repeat(2)

    def _losses(self, output: Output, labels: Tensor) -> dict[str, Tensor]:
        embeddings, all_labels = whole_batch(output.embeddings.float()), whole_batch(labels)
        if self.recipe.model == "gaitgraph":
            return {"contrastive": losses.contrastive_loss(embeddings, all_labels)}
        terms = {"triplet": losses.triplet_loss(embeddings, all_labels, self.recipe.margin)}
        if output.logits is not None:
            logits, scale = output.logits.float(), self.recipe.logit_scale
            terms["cross_entropy"] = losses.cross_entropy_loss(logits, labels, scale)
        return terms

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


def _optimizer(recipe: Recipe, weights: list[nn.Parameter]) -> torch.optim.Optimizer:
    if recipe.optimizer == "adam":
        return torch.optim.Adam(weights, recipe.rate, weight_decay=recipe.decay, fused=True)
    sgd = torch.optim.SGD(weights, recipe.rate, momentum=0.9, weight_decay=recipe.decay, fused=True)
    # Fused SGD leaves its momentum uninitialised if a float16 overflow skips the first step.
    for weight in weights:
        sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return sgd
