"""A selection as a map-style dataset."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import Dataset

from ccgr_data.loading.collate import Sample
from ccgr_data.loading.sampling import Preparation, Sampling
from ccgr_data.modalities import Modality


class Indexed(Dataset[Sample]):
    """The whole selection on every rank, for any sampler. Made by `ds.indexed()`.

    Each access draws a new clip from torch's generator, as torch's own random transforms do. A
    DataLoader seeds that generator anew in each of its workers.
    """

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling

    @property
    def table(self) -> pa.Table:
        """A row for each position, from which a sampler can take labels or weights."""
        return self._sampling.subset.table

    @property
    def modalities(self) -> dict[str, Modality]:
        return dict(self._sampling.subset.modalities)

    @property
    def preparation(self) -> Preparation:
        return self._sampling.preparation

    def __len__(self) -> int:
        return len(self._sampling.subset)

    def __getitem__(self, which: int | str) -> Sample:
        return self.__getitems__([which])[0]

    def __getitems__(self, wanted: Sequence[int | str]) -> list[Sample]:
        """A DataLoader asks for a whole batch through this, so that its reads go together."""
        sampling = self._sampling
        numbers = np.array([sampling.subset.find(which) for which in wanted], np.intp)
        seeds = np.zeros(len(numbers), np.uint64)
        if sampling.decoder.frames:
            draws = torch.randint(2**62, (len(numbers),), device="cpu").numpy()
            # `Frames.pick` hashes these. Adding the IDs makes ranks with one torch seed differ.
            seeds = sampling.indexing_seed ^ (draws + sampling.subset.ids[numbers]).view(np.uint64)
        return sampling.decoder.load(numbers, seeds) if len(numbers) else []
