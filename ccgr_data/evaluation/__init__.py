"""Scoring embeddings by the paper's protocols.

report = evaluate(embeddings, keys, protocol="hard")
load_embeddings("run/embeddings.npz").evaluate().show()
"""

from ccgr_data.evaluation.embeddings import Embeddings, load_embeddings
from ccgr_data.evaluation.protocols import evaluate
from ccgr_data.evaluation.provenance import Provenance
from ccgr_data.evaluation.report import GridReport, Report, RetrievalReport
from ccgr_data.evaluation.writing import save_embeddings, write_embeddings

__all__ = [
    "Embeddings",
    "GridReport",
    "Provenance",
    "Report",
    "RetrievalReport",
    "evaluate",
    "load_embeddings",
    "save_embeddings",
    "write_embeddings",
]
