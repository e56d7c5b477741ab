"""Loading: select rows, order them, fetch, check, decode, pick frames, batch."""

from ccgr_data.loading import transforms
from ccgr_data.loading.ccgr import CCGR, open_dataset
from ccgr_data.loading.clips import Frames
from ccgr_data.loading.collate import Batch, Sample, collate
from ccgr_data.loading.dataset import GaitDataset
from ccgr_data.loading.delivery import scale_images
from ccgr_data.loading.indexed import Indexed
from ccgr_data.loading.streams import (
    Batches,
    EndlessBatches,
    IdentityBatches,
    SampledBatches,
    Sampler,
)

__all__ = [
    "CCGR",
    "Batch",
    "Batches",
    "EndlessBatches",
    "Frames",
    "GaitDataset",
    "IdentityBatches",
    "Indexed",
    "Sample",
    "SampledBatches",
    "Sampler",
    "collate",
    "open_dataset",
    "scale_images",
    "transforms",
]
