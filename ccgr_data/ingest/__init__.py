"""From the download, in any of its layouts, to a store."""

from ccgr_data.ingest.demographics import read_demographics
from ccgr_data.ingest.run import IngestReport, ingest

__all__ = ["IngestReport", "ingest", "read_demographics"]
