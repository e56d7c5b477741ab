"""Writing stores: from people's files, from other stores, and from a user's function."""

from typing import TYPE_CHECKING

from ccgr_data._runtime.lazy import lazy_names
from ccgr_data.ingest.api import ingest
from ccgr_data.ingest.report import DeriveReport, IncompleteIngestError, IngestReport

if TYPE_CHECKING:
    from ccgr_data.derive import derive, remove_derived

__all__ = [
    "DeriveReport",
    "IncompleteIngestError",
    "IngestReport",
    "derive",
    "ingest",
    "remove_derived",
]
# Users find all the writers here. These two need the loader, and nothing in this package uses them.
__getattr__ = lazy_names(__name__, dict.fromkeys(["derive", "remove_derived"], "..derive"))
