"""Scoring embeddings by CCGR's protocols, and by those of other datasets.

report = evaluate(embeddings, keys, protocol="hard")
load_embeddings("runs/mine").evaluate().show()
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ccgr_data.datasets import PROTOCOLS, Protocol
    from ccgr_data.evaluation.embeddings_file import (
        Embeddings,
        load_embeddings,
        save_embeddings,
        score_run,
        write_embeddings,
    )
    from ccgr_data.evaluation.protocols import scoring_options
    from ccgr_data.evaluation.provenance import Provenance
    from ccgr_data.evaluation.report.report import Report
    from ccgr_data.evaluation.report.scores import Group
    from ccgr_data.evaluation.report.views import (
        DatasetReport,
        GridReport,
        RetrievalReport,
        RetrievalScores,
        load_report,
    )
    from ccgr_data.evaluation.scoring import check_scorable, evaluate, retrieval_scores
    from ccgr_data.evaluation.submission import write_submission

__all__ = [
    "PROTOCOLS",
    "DatasetReport",
    "Embeddings",
    "GridReport",
    "Group",
    "Protocol",
    "Provenance",
    "Report",
    "RetrievalReport",
    "RetrievalScores",
    "check_scorable",
    "evaluate",
    "load_embeddings",
    "load_report",
    "retrieval_scores",
    "save_embeddings",
    "score_run",
    "scoring_options",
    "write_embeddings",
    "write_submission",
]

# Modules that need no torch come first. One named `evaluate` would hide the function.
_MODULES = (
    ".protocols",
    ".provenance",
    ".report.views",
    ".scoring",
    ".embeddings_file",
    ".submission",
)


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    # Imported on first use, so that reading a saved report never waits for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (import_module(module, __name__) for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
