"""Loading: select rows, order them, fetch, check, decode, pick frames, batch."""

from ccgr_data.loading import transforms
from ccgr_data.loading.clips import Frames
from ccgr_data.loading.collate import Batch, Sample, collate
from ccgr_data.loading.dataset import CCGR
from ccgr_data.loading.indexed import Indexed
from ccgr_data.loading.streams import Batches, IdentityBatches

__all__ = [
    "CCGR",
    "Batch",
    "Batches",
    "Frames",
    "IdentityBatches",
    "Indexed",
    "Sample",
    "collate",
    "transforms",
]
