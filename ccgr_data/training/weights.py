"""Building a recipe's model, and putting weights into it."""

from collections.abc import Mapping
from inspect import signature

import torch
from torch import Tensor, nn

from ccgr_data.errors import UsageError
from ccgr_data.training.models.registry import Model
from ccgr_data.training.recipe import Recipe

Weights = Mapping[str, Tensor]


def build_model(recipe: Recipe, classes: int, model: Model | None = None) -> nn.Module:
    """The recipe's model, with the first weights that its seed gives on every rank."""
    network = recipe.network(model)
    accepted = signature(network)
    arguments: dict[str, object] = dict(recipe.model_args)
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
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        return network(**arguments)


def class_axes(recipe: Recipe, classes: int, model: Model | None = None) -> dict[str, int]:
    """The classifier's weights, each with its axis of classes: those that grow with `classes`."""
    some, more = (
        build_model(recipe, count, model).state_dict() for count in (classes, classes + 1)
    )
    return {
        key: axis
        for key, weight in some.items()
        for axis, size in enumerate(weight.shape)
        if size != more[key].shape[axis]
    }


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
