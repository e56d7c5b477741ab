"""Comparing runs, and the paper's experiments.

compare(["runs/a", "runs/b"]).show()
"""

from ccgr_data.studies.comparison import Comparison, compare
from ccgr_data.studies.experiments import baseline_recipes, baselines, figure9, table4

__all__ = ["Comparison", "baseline_recipes", "baselines", "compare", "figure9", "table4"]
