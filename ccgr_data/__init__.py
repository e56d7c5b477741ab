"""The CCGR gait dataset: a typed catalog, compact shards, fast loaders and the paper's protocols.

from ccgr_data import CCGR
ds = CCGR("demo://", modality="parsing", covariates=["BG", "CL"])
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ccgr_data.errors import CCGRError, DataError, UsageError

if TYPE_CHECKING:
    from ccgr_data import catalog
    from ccgr_data.evaluation import evaluate
    from ccgr_data.loading import CCGR, Frames, GaitDataset, transforms
    from ccgr_data.loading.collate import collate

__all__ = [
    "CCGR",
    "CCGRError",
    "DataError",
    "Frames",
    "GaitDataset",
    "UsageError",
    "catalog",
    "collate",
    "evaluate",
    "transforms",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    # Imported on first use, so that commands that need no tensors never wait for torch.
    if name not in __all__:
        raise AttributeError(f"module 'ccgr_data' has no attribute {name!r}")
    if name == "catalog":
        return import_module("ccgr_data.catalog")
    package = "evaluation" if name == "evaluate" else "loading"
    return getattr(import_module(f"ccgr_data.{package}"), name)
