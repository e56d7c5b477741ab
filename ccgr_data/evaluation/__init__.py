"""Scoring embeddings by the paper's protocols.

report = evaluate(embeddings, keys, protocol="hard")
load_embeddings("runs/mine").evaluate().show()
"""

from ccgr_data.evaluation.embeddings import Embeddings, load_embeddings
from ccgr_data.evaluation.labelled import retrieval_scores
from ccgr_data.evaluation.protocols import evaluate
from ccgr_data.evaluation.provenance import Provenance
from ccgr_data.evaluation.report import GridReport, Report, RetrievalReport
from ccgr_data.evaluation.saved import load_report
from ccgr_data.evaluation.scores import Group, RetrievalScores
from ccgr_data.evaluation.writing import save_embeddings, write_embeddings

__all__ = [
    "Embeddings",
    "GridReport",
    "Group",
    "Provenance",
    "Report",
    "RetrievalReport",
    "RetrievalScores",
    "evaluate",
    "load_embeddings",
    "load_report",
    "retrieval_scores",
    "save_embeddings",
    "write_embeddings",
]
