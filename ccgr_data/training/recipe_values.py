"""A recipe's values: those that a model takes on a dataset, and those that follow a change."""

from functools import reduce
from typing import Any

from torch import nn

from ccgr_data.datasets import DatasetInfo
from ccgr_data.datasets.ccgr import CCGR, CCGR_MINI
from ccgr_data.datasets.info import RecipeValues
from ccgr_data.errors import UsageError
from ccgr_data.training.models.declaration import declaration_of
from ccgr_data.training.models.registry import name_of

#: PyTorch's names for three of the fields.
ALIASES = {"lr": "rate", "weight_decay": "decay", "milestones": "drops"}

_OPTIMIZERS: dict[object, RecipeValues] = {
    "sgd": {"rate": 0.1, "decay": 5e-4},
    "adam": {"rate": 1e-4, "decay": 0.0},
    "adamw": {"rate": 1e-4, "decay": 0.01},
}


def published(
    defaults: dict[str, Any], model: type[nn.Module], dataset: DatasetInfo
) -> tuple[dict[str, Any], str]:
    """The values that the model takes on a dataset, and where they come from, in words."""
    name, declared = name_of(model), declaration_of(model)
    if dataset.name == CCGR.name or name in dataset.recipes:
        layers = (declared.recipe, dataset.schedule, dataset.recipes.get(name, {}))
        return layered(defaults, *layers), f"that of {name} on {dataset.title}"

    values = layered(defaults, CCGR_MINI.schedule, declared.recipe, declared.mini_recipe)
    source = f"that of {name} on {CCGR_MINI.title}"
    if dataset.name == CCGR_MINI.name:
        return values, source
    if not dataset.schedule:
        return values, f"{source}, since none is known for {dataset.title}"
    if "batch" in declared.recipe:  # and its steps with it, since they count its batches
        return values, f"{source}, since it declares its own batch"
    taken = ("batch", "steps", "drops") if values["schedule"] == "drops" else ("batch", "steps")
    values = layered(values, {field: dataset.schedule[field] for field in taken})
    return values, f"{source}, with the batch and the schedule of {dataset.title}"


def layered(values: dict[str, Any], *layers: RecipeValues) -> dict[str, Any]:
    return reduce(changed, layers, values)


def changed(values: dict[str, Any], given: RecipeValues) -> dict[str, Any]:
    """`values` with the changes, and with what follows from them."""
    if twice := [alias for alias, name in ALIASES.items() if alias in given and name in given]:
        raise UsageError(f"{twice[0]} is another spelling of {ALIASES[twice[0]]}. Give only one.")
    changes = {ALIASES.get(name, name): value for name, value in given.items()}
    following: dict[str, object] = {}
    if (optimizer := str(changes.get("optimizer", values["optimizer"]))) != values["optimizer"]:
        following |= _OPTIMIZERS.get(optimizer, {})
    if isinstance(steps := changes.get("steps"), int):
        drops = (drop * steps // values["steps"] for drop in values["drops"])
        following["drops"] = tuple(drop for drop in drops if drop > 0)
    if changes.get("augment") is False:
        if changes.get("augmentation", "warp") != "warp":
            raise UsageError(
                f"augment is off, so leave out augmentation={changes['augmentation']!r}."
            )
        following["augmentation"] = "warp"
    elif "augmentation" in changes:
        following["augment"] = True
    if changes.get("ordered") is False:
        following["slack"] = 0
    if (schedule := changes.get("schedule", "drops")) != "drops":
        if changes.get("drops"):
            raise UsageError(f"The {schedule} schedule has no drops; got {changes['drops']}.")
        following["drops"] = ()
    elif "drops" in changes:
        following["schedule"] = "drops"
    return {**values, **following, **changes}
