"""Loading: select rows, order them, fetch, check, decode, pick frames, batch."""

from ccgr_data.loading import transforms
from ccgr_data.loading.batches import Batches, IdentityBatches
from ccgr_data.loading.collation import Batch, Sample, collate
from ccgr_data.loading.dataset import CCGR
from ccgr_data.loading.frames import Frames
from ccgr_data.loading.indexed import Indexed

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
