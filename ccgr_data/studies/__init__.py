"""Comparing runs, and the paper's experiments.

compare(["runs/a", "runs/b"]).show()
"""

from typing import TYPE_CHECKING

from ccgr_data._runtime.lazy import lazy_names
from ccgr_data.studies.comparison import Comparison, compare

if TYPE_CHECKING:
    from ccgr_data.studies.experiments import baseline_recipes, baselines, figure9, table4

__all__ = ["Comparison", "baseline_recipes", "baselines", "compare", "figure9", "table4"]


def __dir__() -> list[str]:
    return __all__


# Comparing runs never waits for torch.
__getattr__ = lazy_names(__name__, dict.fromkeys(__all__, ".experiments"))
