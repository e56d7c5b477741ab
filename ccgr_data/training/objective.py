"""From a loader's batch to a model's losses."""

from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ccgr_data.errors import UsageError
from ccgr_data.training.augment import Draws, check_augmentable
from ccgr_data.training.inputs import (
    ByModality,
    Forward,
    Method,
    Modalities,
    as_argument,
    check_accepted,
    looped,
    other_tensors,
    preprocess,
)
from ccgr_data.training.losses import triplet_and_cross_entropy
from ccgr_data.training.models.declaration import Output, declaration_of, method_of
from ccgr_data.training.parallel import Ranks
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.seeding import batch_seed


class Inputs(NamedTuple):
    clips: ByModality
    lengths: ByModality
    batch: dict[str, Any]  #: the batch's other tensors


class Objective(nn.Module):
    """A model with its losses.

    DistributedDataParallel wraps this, and so sees the weights that only a loss uses.
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        classes: int,
        modalities: Modalities,
        *,
        device: torch.device,
        dtype: torch.dtype,
        compiled: bool,
    ) -> None:
        super().__init__()
        check_accepted(model, modalities)
        self.model, self._recipe, self._classes = model, recipe, classes
        self._modalities, self._device, self._dtype = modalities, device, dtype
        self._declared = declaration_of(model)
        self._forward = Forward(model, model.forward, torch.compile(model) if compiled else model)
        losses = method_of(model, "training_losses") or triplet_and_cross_entropy
        self._losses = Method(losses, "labels", "recipe", "batch")
        augment = method_of(model, "augment") if recipe.augment else None
        self._augment = Method(augment, "lengths", "draws", "labels", "batch") if augment else None
        if recipe.augment and not augment:
            check_augmentable(modalities, raw_pose=self._declared.raw_pose)

    def inputs(self, batch: Mapping[str, Any], number: int, ranks: Ranks) -> Inputs:
        """The run's numbered batch as the model gets it. This waits for the other ranks."""
        recipe, clips, lengths = self._recipe, {}, {}
        for name in self._modalities:
            if name not in batch:
                raise UsageError(f"The recipe trains on {name}, but the batch has {list(batch)}.")
            clips[name] = batch[name].to(self._device)
            # torch's default collation adds no lengths, and pads nothing.
            whole = torch.full((len(clips[name]),), clips[name].shape[1])
            lengths[name] = batch.get(f"{name}_length", whole).cpu()
        others = other_tensors(batch, self._modalities, self._device)

        count = len(others["label"])
        by_rank = ranks.gather([count, *(int(values.max()) for values in lengths.values())])
        counts, *longest = zip(*by_rank, strict=True)
        if not self._declared.handles_padding:
            for name, candidates in zip(self._modalities, longest, strict=True):
                clips[name], lengths[name] = looped(clips[name], lengths[name], max(candidates))

        seed = batch_seed(recipe.seed, number)
        draws = Draws(seed, ranks.rank, counts, recipe.frames[1], self._device)
        usual_draws = draws if recipe.augment and not self._augment else None
        clips = preprocess(
            clips, self._modalities, self._declared, usual_draws, recipe.augmentation
        )
        if not self._augment:
            return Inputs(clips, lengths, others)
        views = self._augment(
            as_argument(clips),
            lengths=as_argument(lengths),
            draws=draws,
            labels=others["label"],
            batch=others,
        )
        clips = views if len(clips) > 1 else dict.fromkeys(clips, views)
        copies = len(next(iter(clips.values()))) // count
        return Inputs(clips, *_map_tensors(lambda x: torch.cat([x] * copies), (lengths, others)))

    def forward(self, inputs: Inputs, ranks: Ranks) -> dict[str, Tensor]:
        """The named terms, and their total as "loss". Only the total has a gradient."""
        labels = inputs.batch["label"]
        output = _map_tensors(_widened, self._forward(*inputs, self._dtype, labels))
        self._check(output)
        batch = inputs.batch if "batch" in self._losses.names else {"label": labels}
        if ranks.several:
            output, batch = self._whole_batch(output, batch, ranks)
        given = self._losses(output, labels=batch["label"], recipe=self._recipe, batch=batch)
        named = given if isinstance(given, Mapping) else {"loss": given}
        terms = {str(name): _scalar(name, value, self._device) for name, value in named.items()}
        total: Any = terms["loss"] if "loss" in terms else sum(terms.values())
        if torch.is_grad_enabled() and not (isinstance(total, Tensor) and total.requires_grad):
            raise UsageError(f"The loss of {self._recipe.model} depends on no weight that trains.")
        return {name: value.detach() for name, value in terms.items()} | {"loss": total}

    def _check(self, output: Output) -> None:
        if absent := [name for name in self._declared.gathered if not hasattr(output, name)]:
            raise UsageError(
                f"{self._recipe.model} declares {absent[0]!r} gathered, but its output has no such "
                'field. Give a tuple of field names, as in gathered=("features",).'
            )
        logits = getattr(output, "logits", None)
        if logits is None or method_of(self.model, "training_losses"):
            return
        if logits.ndim < 2 or logits.shape[1] < self._classes:
            raise UsageError(
                f"Logits are (N, classes) or (N, classes, parts), and there are {self._classes} "
                f"subjects; got {tuple(logits.shape)}. The constructor gets that number as "
                "`classes`."
            )

    def _whole_batch(
        self, output: Output, batch: dict[str, Any], ranks: Ranks
    ) -> tuple[Output, dict[str, Any]]:
        """Join the gathered tensors over the ranks. Average scalars, weighted by batch size."""
        gathered = ("embeddings", "logits", *self._declared.gathered)
        fields = {name: getattr(output, name) for name in gathered if hasattr(output, name)}
        count = len(output.embeddings)
        local: list[Tensor] = []
        _map_tensors(lambda x: local.append(x if x.ndim else x.expand(count)), (fields, batch))
        whole = iter(ranks.concatenate(local))
        fields, batch = _map_tensors(
            lambda x: next(whole) if x.ndim else next(whole).float().mean(), (fields, batch)
        )
        return output._replace(**fields), batch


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
