"""Building a recipe's model, and moving weights into and out of it."""

from collections.abc import Iterable, Mapping
from copy import copy, deepcopy
from inspect import signature
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ccgr_data._runtime.user_code import digest_of, tensor_digest
from ccgr_data.errors import UsageError
from ccgr_data.training.models.declaration import declaration_of
from ccgr_data.training.models.registry import Model
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.seeding import seeded

Weights = Mapping[str, Any]


def build_model(recipe: Recipe, classes: int, model: Model | None = None) -> nn.Module:
    """The recipe's model, with the initial weights that its seed gives on every rank."""
    network = recipe.network(model)
    accepted = signature(network)
    arguments = deepcopy(recipe.model_args)
    if recipe.width != 1:
        arguments["width"] = recipe.width
    if "classes" in accepted.parameters:
        arguments["classes"] = classes
    try:
        accepted.bind(**arguments)
    except TypeError as error:
        raise UsageError(
            f"Cannot build {network.__name__}({', '.join(accepted.parameters)}): {error}. The "
            "number of subjects goes to an argument named `classes`, and others come from "
            "--model-arg NAME=VALUE, or model_args in Python."
        ) from None
    with seeded(recipe.seed):
        return network(**arguments)


def saved_weights(model: nn.Module) -> dict[str, Any]:
    """The model's `state_dict` without its `unsaved` parts."""
    weights = model.state_dict()
    for part in declaration_of(model).unsaved:
        for key in _keys_of(part, weights):
            del weights[key]  # in place, which keeps the layers' versions that torch attaches
    return weights


def unsaved_digests(model: nn.Module) -> dict[str, str]:
    """A digest of each `unsaved` part's values. Keys don't count, since libraries rename them."""
    weights, digests = model.state_dict(), {}
    for part in declaration_of(model).unsaved:
        if not (keys := _keys_of(part, weights)):
            raise UsageError(
                f"{type(model).__name__} declares {part!r} unsaved, but has no such weights. Give "
                'a tuple of submodules\' names, such as unsaved=("backbone",).'
            )
        tensors = (weights[key] for key in keys if isinstance(weights[key], Tensor))
        digests[part] = digest_of(sorted(map(tensor_digest, tensors)))
    return digests


def load_weights(
    model: nn.Module, state: Mapping[str, Any], source: object, keep: Iterable[str] = ()
) -> None:
    """Load a checkpoint's weights, except the keys in `keep`. Unsaved parts must match."""
    name, built, weights = type(model).__name__, model.state_dict(), copy(state["model"])
    if expected := state.get("unsaved"):
        rebuilt = unsaved_digests(model)
        if changed := [part for part in expected if rebuilt.get(part) != expected[part]]:
            raise UsageError(
                f"{source} leaves out {changed[0]}, and the {changed[0]} that {name} builds now "
                "differs from the one that it was trained with. Build it from the same weights."
            )
        weights.update({key: built[key] for part in expected for key in _keys_of(part, built)})
    weights.update({key: built[key] for key in keep})
    # Extra state is copied, so that two models never share it.
    weights.update({key: deepcopy(v) for key, v in weights.items() if not isinstance(v, Tensor)})
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        first = shorten(str(error).split("\n\t")[:2][-1], 300)
        raise UsageError(f"{source} does not fit {name}. {first}") from None


def not_finite(weights: Weights) -> list[str]:
    """The keys of the weights that hold a NaN or an infinity."""
    tensors = {key: v for key, v in weights.items() if isinstance(v, Tensor) and not is_lazy(v)}
    inexact = {key: v for key, v in tensors.items() if v.is_floating_point() or v.is_complex()}
    return [key for key, tensor in inexact.items() if not tensor.to_dense().isfinite().all()]


def class_axes(recipe: Recipe, classes: int, model: Model | None = None) -> dict[str, int]:
    """The classifier's weights, each with its axis of classes: those that grow with `classes`."""
    some, more = (_shapes(build_model(recipe, count, model)) for count in (classes, classes + 1))
    return {
        key: axis
        for key, shape in some.items()
        for axis, size in enumerate(shape)
        if size != more[key][axis]
    }


def _shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """A lazy layer knows only its number of outputs, which is its weights' first axis."""
    shapes: dict[str, tuple[int, ...]] = {}
    for key, weight in model.state_dict().items():
        if is_lazy(weight):
            layer = model.get_submodule(key.rpartition(".")[0])
            shapes[key] = (getattr(layer, "out_features", getattr(layer, "out_channels", 0)),)
        elif isinstance(weight, Tensor):
            shapes[key] = tuple(weight.shape)
    return shapes


@torch.no_grad()
def reorder_classes(model: nn.Module, axes: Mapping[str, int], order: Tensor) -> None:
    """Put the classifier's classes in another order, in place."""
    weights = model.state_dict()
    for key, axis in axes.items():
        weights[key].copy_(weights[key].index_select(axis, order))


def check_fit(found: Weights, expected: Weights, source: object, model: str) -> None:
    """Refuse weights that are not the model's, and name the first key that does not fit."""
    for key in {**found, **expected}:
        if key not in expected:
            misfit = f"it has {key}, which the model lacks"
        elif key not in found:
            misfit = f"it lacks {key}"
        elif (shape := tuple(getattr(found[key], "shape", ()))) != expected[key].shape:
            misfit = f"its {key} is {shape}, and the model's is {tuple(expected[key].shape)}"
        else:
            continue
        raise UsageError(f"{source} does not fit {model}: {misfit}.")


def _keys_of(part: str, weights: Weights) -> list[str]:
    return [key for key in weights if f"{key}.".startswith(f"{part}.")]
