"""Comparing runs, and the paper's experiments.

compare(["runs/a", "runs/b"]).show()
"""

from ccgr_data.studies.comparison import Comparison, compare

__all__ = ["Comparison", "compare"]
