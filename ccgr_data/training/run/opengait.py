"""Checkpoints in OpenGait's form. A model that OpenGait also has defines:

opengait_prefix = "..."                    # only its checkpoints have keys that start so
def opengait_weights(self): ...            # views of its weights, under OpenGait's names
def opengait_arguments(weights): ...       # optional, static: arguments that the file implies
def used_opengait_weights(self, weights): ...  # optional: the file without its unused keys
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ccgr_data.errors import UsageError
from ccgr_data.training.models.declaration import method_of
from ccgr_data.training.models.registry import BUILT_IN, model_class, name_of
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.weights import Weights, build_model, check_fit

_SHARED = [name for name in BUILT_IN if hasattr(model_class(name), "opengait_prefix")]


def is_opengait(contents: object) -> bool:
    return isinstance(contents, dict) and "iteration" in contents and "model" in contents


def their_order(subjects: Sequence[str]) -> Tensor:
    """Our label for each column of OpenGait's classifier, which sorts folders' names as text.

    CCGR's have no leading zeros: 1, 10, 2, ...
    """
    folders = [re.sub("^ccgr:0*", "ccgr:", subject) for subject in subjects]
    return torch.tensor(sorted(range(len(folders)), key=folders.__getitem__))


def their_weights(model: nn.Module) -> dict[str, Tensor]:
    """Views of the model's weights, under OpenGait's names."""
    if (views := method_of(model, "opengait_weights")) is None:
        raise UsageError(
            f"OpenGait's form is known for {', '.join(_SHARED)}; got {name_of(type(model))}."
        )
    return views()


def import_weights(
    weights: Weights, path: Path, network: type[nn.Module] | None, model_args: Mapping[str, Any]
) -> tuple[Recipe, dict[str, Any]]:
    """A recipe that builds the model, and its number of "classes" and its weights in our form."""
    network = network or _recognise(weights, path)
    implied: Mapping[str, Any] = getattr(network, "opengait_arguments", lambda _: {})(weights)
    arguments = {**model_args, **implied}
    # The file gives no sizes. Its first per-part matrix has the embedding's, and a second has the
    # number of classes.
    usual = their_weights(build_model(Recipe.paper(network, model_args=arguments), 2))
    head, *classifier = [key for key in usual if key.endswith("fc_bin")][:2]
    width = _columns(weights, usual, head) / usual[head].shape[-1]
    classes = _columns(weights, usual, classifier[0]) if classifier else 0

    recipe = Recipe.paper(network, width=width, model_args=arguments)
    model = build_model(recipe, classes)
    views = their_weights(model)
    if select_used := method_of(model, "used_opengait_weights"):
        weights = select_used(weights)
    check_fit(weights, views, path, f"OpenGait's form of {recipe.model}")
    for key, view in views.items():
        view.copy_(weights[key])
    return recipe, {"classes": classes, "model": model.state_dict()}


def _recognise(weights: Weights, path: Path) -> type[nn.Module]:
    for network in map(model_class, _SHARED):
        if any(key.startswith(network.opengait_prefix) for key in weights):  # type: ignore[attr-defined,arg-type]
            return network
    raise UsageError(
        f"{path} is a checkpoint of OpenGait's, but of none of {', '.join(_SHARED)}. "
        f"Its first key is {next(iter(weights), None)}."
    )


def _columns(weights: Weights, usual: Mapping[str, Tensor], key: str) -> int:
    found = weights.get(key)
    return (found if isinstance(found, Tensor) and found.ndim else usual[key]).shape[-1]
