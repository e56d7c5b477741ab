"""Writing stores: from the download or another store, and from a user's function."""

from ccgr_data.derive.derive import derive, remove_derived
from ccgr_data.ingest.ingest import ingest
from ccgr_data.ingest.report import DeriveReport, IncompleteIngestError, IngestReport

__all__ = [
    "DeriveReport",
    "IncompleteIngestError",
    "IngestReport",
    "derive",
    "ingest",
    "remove_derived",
]
