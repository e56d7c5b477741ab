"""Checkpoints in OpenGait's form. A model that OpenGait also has gives its `opengait_weights`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from ccgr_data.errors import UsageError
from ccgr_data.training.models import MODELS
from ccgr_data.training.models.declaration import method_of
from ccgr_data.training.models.registry import Model, name_of
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.weights import Weights, build_model, check_fit

_SHARED = [name for name, model in MODELS.items() if hasattr(model, "opengait_weights")]


def is_opengait(contents: object) -> bool:
    return isinstance(contents, dict) and "iteration" in contents and "model" in contents


def their_order(subjects: Sequence[int]) -> Tensor:
    """For each column of their classifier, ours. They sort subjects as text: 1, 10, 100, 2, ..."""
    return torch.tensor(sorted(range(len(subjects)), key=lambda label: str(subjects[label])))


def their_weights(model: nn.Module) -> dict[str, Tensor]:
    """Views of the model's weights, under OpenGait's names."""
    if (views := method_of(model, "opengait_weights")) is None:
        raise UsageError(
            f"OpenGait's form is known for {', '.join(_SHARED)}; got {name_of(type(model))}."
        )
    return views()


def import_model(
    weights: Weights, path: Path, given: Model | None
) -> tuple[Recipe, int, nn.Module]:
    """A recipe that builds the model, its number of classes, and the model with these weights."""
    with torch.device("meta"):
        forms = {
            model: their_weights(build_model(Recipe.paper(model), 2))
            for model in ([given] if given else _SHARED)
        }
    likeliest = max(forms, key=lambda model: len(forms[model].keys() & weights.keys()))
    # The file gives no sizes. Its first per-part matrix has the embedding's, and a second has the
    # number of classes.
    head, *classifier = (key for key in forms[likeliest] if key.endswith("fc_bin"))
    embedding, *classes = (_columns(weights, forms[likeliest], key) for key in (head, *classifier))
    recipe = Recipe.paper(likeliest, width=embedding / forms[likeliest][head].shape[-1])
    model = build_model(recipe, max(classes, default=0))
    views = their_weights(model)
    check_fit(weights, views, path, f"OpenGait's form of {recipe.model}")
    for key, view in views.items():
        view.copy_(weights[key])
    return recipe, max(classes, default=0), model


def _columns(weights: Weights, usual: Mapping[str, Tensor], key: str) -> int:
    found = weights.get(key)
    return (found if isinstance(found, Tensor) and found.ndim else usual[key]).shape[-1]
