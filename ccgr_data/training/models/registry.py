"""From what a user gives as `model` to its class."""

import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType

from torch import nn

from ccgr_data._runtime.files import user_path
from ccgr_data.errors import UsageError
from ccgr_data.training.models import MODELS

#: A baseline's name, a class, or where to find one: "mine.py:Mine" or "package.module:Mine".
Model = str | type[nn.Module]


def model_class(given: Model) -> type[nn.Module]:
    """Only ever call this on what the user gave, since it may run the code that it names."""
    found: object = given
    if isinstance(given, str):
        place, colon, name = given.rpartition(":")
        found = getattr(_module(place), name, None) if colon else MODELS.get(name.strip().lower())
        if found is None and colon:
            raise UsageError(f"{place} has no class {name!r}.")
        if found is None:
            raise UsageError(
                f"Unknown model {given!r}. Choose from: {', '.join(MODELS)}. For your own, give "
                "its class, or its file and class as mine.py:Mine."
            )
    if isinstance(found, nn.Module):
        raise UsageError(
            f"Give the class {type(found).__name__} and not an instance, so that the model can be "
            "built for the data's subjects. Its arguments go in model_args."
        )
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise UsageError(f"A model is a baseline's name or an nn.Module class; got {given!r}.")
    return found


def name_of(model: type[nn.Module]) -> str:
    """What a run calls the model. Only a baseline gets a baseline's name."""
    name = model.__name__
    if MODELS.get(name.lower()) is model:
        return name.lower()
    return f"{name} (own)" if name.lower() in MODELS else name


def _module(place: str) -> ModuleType:
    if not place.endswith(".py"):
        try:
            return import_module(place)
        except (ModuleNotFoundError, TypeError, ValueError) as error:
            raise UsageError(f"Cannot import {place!r}: {error}. A file ends in .py.") from None
    path = user_path(place).resolve()
    spec = spec_from_file_location(f"ccgr_model_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise UsageError(f"There is no file {path}.")
    if str(path.parent) not in sys.path:  # as `python mine.py` would, for the files beside it
        sys.path.append(str(path.parent))
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
