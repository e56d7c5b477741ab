"""Comparing runs, and the paper's experiments.

compare(["runs/a", "runs/b"]).show()
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ccgr_data.studies.comparison import Comparison, compare

if TYPE_CHECKING:
    from ccgr_data.studies.experiments import baseline_recipes, baselines, figure9, table4

__all__ = ["Comparison", "baseline_recipes", "baselines", "compare", "figure9", "table4"]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    # The experiments are imported on first use, so that comparing runs never waits for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.experiments"), name)
