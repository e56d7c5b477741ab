"""Where the record of a run used to be."""

from ccgr_data.evaluation.run.record import Run

__all__ = ["Run"]
