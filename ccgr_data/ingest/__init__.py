"""From the download, in any of its layouts, to a store."""

from ccgr_data.ingest.report import IncompleteIngestError, IngestReport
from ccgr_data.ingest.run import ingest

__all__ = ["IncompleteIngestError", "IngestReport", "ingest"]
