"""From what a user gives as `model` to its class."""

from importlib import import_module

from torch import nn

from ccgr_data._runtime.user_imports import load
from ccgr_data.errors import UsageError

#: A built-in model's name, a class, or where to find one: "mine.py:Mine" or "pkg.net:Mine".
Model = str | type[nn.Module]

DEFAULT_MODEL = "gaitbase"

_BASELINES = (
    "GaitBase", "DeepGaitV2", "GaitSet", "GaitPart", "GaitGL", "GEINet", "CSTL", "GaitGraph",
    "GaitGraph2",
)  # fmt: skip
#: The paper's models.
BASELINES = tuple(name.lower() for name in _BASELINES)
#: Each class's name by that of its file in this package, which is also the name that users give.
BUILT_IN = {name.lower(): name for name in (*_BASELINES, "BiggerGait")}


def model_class(given: Model) -> type[nn.Module]:
    """This may run the code that `given` names, so never call it on text from a run's files."""
    found: object = given
    if isinstance(given, str):
        found = load(given) if ":" in given else _built_in(given)
    if isinstance(found, nn.Module):
        raise UsageError(
            f"Give the class {type(found).__name__} and not an instance, so that the model can be "
            "built for the data's subjects. Its arguments go in model_args."
        )
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise UsageError(f"A model is a baseline's name or an nn.Module class; got {given!r}.")
    return found


def name_of(model: type[nn.Module]) -> str:
    """What a run calls the model. Only a built-in model gets a built-in name."""
    name = model.__name__
    if name.lower() not in BUILT_IN:
        return name
    return name.lower() if model is _built_in(name) else f"{name} (own)"


def _built_in(given: str) -> type[nn.Module]:
    if (name := given.strip().lower()) not in BUILT_IN:
        raise UsageError(
            f"Unknown model {given!r}. Choose from: {', '.join(BUILT_IN)}. For your own, give "
            "its class, or its file and class as mine.py:Mine."
        )
    return getattr(import_module(f"{__package__}.{name}"), BUILT_IN[name])
