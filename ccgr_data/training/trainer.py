"""One step of training: what a plain PyTorch loop does with a batch."""

import warnings
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from ccgr_data import CCGR
from ccgr_data.catalog.names import choose
from ccgr_data.errors import UsageError
from ccgr_data.modalities import MODALITIES
from ccgr_data.training.augment import Draws, check_augmentable
from ccgr_data.training.distributed import Replicas, all_gather_with_grad, synchronise_batch_norms
from ccgr_data.training.inputs import (
    ByModality,
    Forward,
    Method,
    Modalities,
    as_argument,
    check_accepted,
    looped,
    other_tensors,
    prepared,
)
from ccgr_data.training.losses import triplet_and_cross_entropy
from ccgr_data.training.models.declaration import Output, declaration_of, method_of
from ccgr_data.training.optim import build_optimizer, densify_gradients, rate_factor, scaled_rates
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.seeding import batch_seed, seeded
from ccgr_data.training.settings import PRECISIONS
from ccgr_data.training.weights import build_model, load_weights, saved_weights, unsaved_digests


class Trainer:
    """Trains a recipe's model, one batch at a time.

        trainer = Trainer(recipe, ds, device)
        for batch in ds.identity_batches(8, 16, device=device):
            trainer.step(batch)

    In place of the dataset, it takes the number of subjects. With several ranks, join the process
    group first.
    """

    def __init__(
        self,
        recipe: Recipe,
        classes: CCGR | int,
        device: torch.device | str,
        *,
        precision: str | None = None,
        compiled: bool = False,
    ) -> None:
        self.recipe, self._classes, self._modalities = _for_data(recipe, classes)
        self.device, self._batches_done = torch.device(device), 0
        self.model = model = build_model(self.recipe, self._classes).to(self.device)
        model.train()
        check_accepted(model, self._modalities)
        self._declared, self._unsaved = declaration_of(model), unsaved_digests(model)
        self.precision = choose("precision", precision or self._usual_precision(), PRECISIONS)

        self.replicas = Replicas(model)
        if self.device.type == "cuda" and self.replicas.rank.world_size > 1:
            synchronise_batch_norms(model)
        self.optimizer, self.scheduler = build_optimizer(model, self.recipe)
        self._scaler = torch.GradScaler(self.device.type, enabled=self.precision == "float16")
        #: The first parameter group's learning rate in the latest step.
        self.rate = 0.0

        self._forward = Forward(model, model.forward, torch.compile(model) if compiled else model)
        losses = method_of(model, "training_losses") or triplet_and_cross_entropy
        self._losses = Method(losses, "labels", "recipe", "batch")
        augment = method_of(model, "augment") if self.recipe.augment else None
        self._augment = Method(augment, "lengths", "draws", "batch") if augment else None
        if self.recipe.augment and not augment:
            check_augmentable(self._modalities, raw_pose=self._declared.raw_pose)

    @property
    def steps_done(self) -> int:
        return self._batches_done // self.recipe.accumulate

    def step(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """Learn from one batch. The optimizer steps after every `recipe.accumulate` calls.

        The losses stay on the device, so that the CPU can run ahead of it.
        """
        recipe, number = self.recipe, self._batches_done
        with seeded(batch_seed(recipe.seed, number, self.replicas.rank.rank), self.device):
            if number % recipe.accumulate == 0:
                self.model.zero_grad()
            clips, lengths, others = self._inputs(batch, batch_seed(recipe.seed, number))
            output = self._forward(clips, lengths, others, PRECISIONS[self.precision])
            losses = self._compute_losses(output, clips, lengths, others)
            self._scaler.scale(losses["loss"] / recipe.accumulate).backward()
            if (number + 1) % recipe.accumulate == 0:
                self._update_weights()
        self._batches_done += 1
        return {name: value.detach() for name, value in losses.items()}

    def _inputs(
        self, batch: Mapping[str, Any], seed: int
    ) -> tuple[ByModality, ByModality, dict[str, Any]]:
        clips, lengths = {}, {}
        for name in self._modalities:
            if name not in batch:
                raise UsageError(f"The recipe trains on {name}, but the batch has {list(batch)}.")
            clips[name] = own = batch[name].to(self.device)
            # torch's default collation adds no lengths, and pads nothing.
            lengths[name] = batch.get(f"{name}_length", torch.full((len(own),), own.shape[1])).cpu()
        others = other_tensors(batch, self._modalities, self.device)

        count = len(others["label"])
        ranks = self.replicas.gather((count, {n: int(own.max()) for n, own in lengths.items()}))
        if not self._declared.handles_padding:
            for name in clips:
                longest = max(theirs[name] for _, theirs in ranks)
                clips[name], lengths[name] = looped(clips[name], lengths[name], longest)

        sizes = [size for size, _ in ranks]
        draws = Draws(seed, self.replicas.rank, sizes, self.recipe.frames[1], self.device)
        usual_draws = draws if self.recipe.augment and not self._augment else None
        clips = prepared(clips, self._modalities, self._declared, usual_draws)
        if not self._augment:
            return clips, lengths, others
        views = self._augment(
            as_argument(clips), lengths=as_argument(lengths), draws=draws, batch=others
        )
        clips = views if len(clips) > 1 else dict.fromkeys(clips, views)
        copies = len(next(iter(clips.values()))) // count
        lengths, others = _map_tensors(lambda own: torch.cat([own] * copies), (lengths, others))
        return clips, lengths, others

    def _compute_losses(
        self, output: Output, clips: ByModality, lengths: ByModality, batch: dict[str, Any]
    ) -> dict[str, Tensor]:
        """The named terms, and their total as "loss"."""
        logits = getattr(output, "logits", None)
        if self._losses_are_default and logits is not None:
            _check_logits(logits, self._classes)
        wanted = batch if self._losses.takes("batch") else {"label": batch["label"]}
        output, batch = self._whole_batch((_map_tensors(_widened, output), wanted), clips, lengths)
        given = self._losses(output, labels=batch["label"], recipe=self.recipe, batch=batch)
        named = given if isinstance(given, Mapping) else {"loss": given}
        terms = {str(name): _scalar(name, value, self.device) for name, value in named.items()}
        total: Any = terms["loss"] if "loss" in terms else sum(terms.values())
        if not (isinstance(total, Tensor) and total.requires_grad):
            raise UsageError(f"The loss of {self.recipe.model} depends on no weight that trains.")
        return terms | {"loss": total}

    @property
    def _losses_are_default(self) -> bool:
        return method_of(self.model, "training_losses") is None

    def _whole_batch(self, values: Any, clips: ByModality, lengths: ByModality) -> Any:
        """Join the ranks' tensors that have a row for each clip or frame, and average scalars.

        Any other tensor stays this rank's own, as in a plain loop.
        """
        if self.replicas.rank.world_size == 1:
            return values
        count = len(next(iter(clips.values())))
        rows = {count, *(count * own.shape[1] for own in clips.values())}
        rows |= {int(own.sum()) for own in lengths.values()}

        def shape_to_join(tensor: Tensor) -> tuple[int, ...] | None:
            if tensor.ndim == 0:  # as a row for each clip, so that each rank has its due weight
                return (count,) if tensor.is_floating_point() else None
            is_joined = len(tensor) in rows and not isinstance(tensor, nn.Parameter)
            return tuple(tensor.shape) if is_joined else None

        own: list[tuple[int, ...] | None] = []
        _map_tensors(lambda tensor: own.append(shape_to_join(tensor)), values)
        by_tensor = zip(*self.replicas.gather(own), strict=True)

        def join(tensor: Tensor) -> Tensor:
            shapes: Any = next(by_tensor)
            if None in shapes:
                return tensor
            if tensor.ndim == 0:
                return all_gather_with_grad(tensor.expand(count), shapes).mean()
            return all_gather_with_grad(tensor, shapes)

        return _map_tensors(join, values)

    def _update_weights(self) -> None:
        recipe = self.recipe
        self.replicas.average_gradients()
        self.replicas.share_buffers()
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
        """Loss scaling, which float16 needs, works only on float32 weights."""
        trained = (weight for weight in self.model.parameters() if weight.requires_grad)
        suits_half = self._declared.half_precision and all(
            w.dtype == torch.float32 for w in trained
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
        """Release any process group that the trainer made. Call this before leaving your own."""
        self.replicas.close()


def _for_data(recipe: Recipe, data: CCGR | int) -> tuple[Recipe, int, Modalities]:
    """The recipe for the data's store, the number of subjects, and the recipe's modalities."""
    if isinstance(data, CCGR):
        recipe, classes, known = (
            recipe.for_store(mini=data.mini),
            len(data.subjects),
            data.modalities,
        )
    elif recipe.depends_on_store:
        raise UsageError(
            "This recipe differs between CCGR-Mini and the full set, and a number of subjects does "
            "not say which the data is. Call Trainer(recipe, ds, device), or give Recipe.paper "
            "mini=True or mini=False."
        )
    else:
        classes, known = data, MODALITIES
    if absent := [name for name in recipe.modalities if name not in known]:
        raise UsageError(f"The recipe trains on {absent[0]}. Give Trainer a dataset that loads it.")
    return recipe, classes, {name: known[name] for name in recipe.modalities}


def _map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to each tensor in nested tuples, named tuples, lists and dicts."""
    nested = partial(_map_tensors, function)
    if isinstance(value, Mapping):
        return {key: nested(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = list(map(nested, value))
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return function(value) if isinstance(value, Tensor) else value


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _check_logits(logits: Tensor, classes: int) -> None:
    if logits.ndim < 2 or logits.shape[1] < classes:
        raise UsageError(
            f"Logits are (N, classes) or (N, classes, parts), and there are {classes} subjects; "
            f"got {tuple(logits.shape)}. The constructor gets that number as `classes`."
        )


def _scalar(name: object, value: Any, device: torch.device) -> Tensor:
    if isinstance(value, Real):
        return torch.full((), float(value), device=device)
    if not (isinstance(value, Tensor) and value.numel() == 1):
        kind = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise UsageError(
            f"training_losses returns a loss, or a dict of terms that are one number each; got "
            f"{kind} for {name!r}."
        )
    return value.reshape(())
