"""From the download, in any of its layouts, to a store."""

from ccgr_data.ingest.ingest import ingest
from ccgr_data.ingest.report import IncompleteIngestError, IngestReport

__all__ = ["IncompleteIngestError", "IngestReport", "ingest"]
