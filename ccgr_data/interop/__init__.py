"""Other tools, and other datasets' folders."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ccgr_data.interop.folder import SequenceFolder
    from ccgr_data.interop.walks import prepare_walk

__all__ = ["SequenceFolder", "prepare_walk"]

_FILES = {"SequenceFolder": "folder", "prepare_walk": "walks"}


def __getattr__(name: str) -> Any:
    # Imported on first use: these use the loader, and the loader uses this package's frameworks.py.
    if name not in _FILES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_FILES[name]}"), name)
