"""The two batch streams: one pass in order, and endless P x K identity batches."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ccgr_data._runtime.devices import Device, existing_device
from ccgr_data.errors import UsageError
from ccgr_data.loading import pipeline
from ccgr_data.loading.arguments import thread_count, whole_number
from ccgr_data.loading.collate import Batch
from ccgr_data.loading.decoder import Fetched
from ccgr_data.loading.delivery import Delivery, SentBatch
from ccgr_data.loading.order import identity_draws, share
from ccgr_data.loading.passes import Passes
from ccgr_data.loading.resume import Resumable, Steps
from ccgr_data.loading.sampling import Sampling, Settings, default_threads, this_worker

MAX_BATCH = 2**16
# Each loop over an identity stream through workers is an epoch. No two streams share one.
_EPOCHS_A_STREAM = 2**32


def _size(sent: SentBatch) -> int:
    return sum(value.nbytes for value in sent.batch.values() if isinstance(value, torch.Tensor))


class BatchMaker:
    """Turns jobs into batches of a dtype, on a device."""

    def __init__(self, device: Device, dtype: torch.dtype | None, threads: int | None) -> None:
        if dtype not in (None, torch.uint8) and not getattr(dtype, "is_floating_point", False):
            raise UsageError(f"dtype must be torch.uint8 or one of torch's floats; got {dtype!r}.")
        self._device, self._dtype = existing_device("cpu" if device is None else device), dtype
        self._threads = thread_count(threads)

    def batches(self, sampling: Sampling, jobs: Iterable[pipeline.Job]) -> Iterator[Batch]:
        delivery = Delivery(self._device, self._dtype)

        def decode(fetched: Fetched) -> SentBatch:
            return delivery.send(sampling.decoder.batch(fetched, delivery))

        threads = self._threads or default_threads(sampling.subset)
        return map(delivery.receive, pipeline.run(jobs, decode, threads, _size))


class Batches(Resumable):
    """One pass over this rank's sequences. Made by `CCGR.batches`."""

    def __init__(self, sampling: Sampling, passes: Passes, size: int, maker: BatchMaker) -> None:
        super().__init__(sampling, passes)
        self._maker = maker
        self._size = whole_number("The batch size", size, 1, MAX_BATCH)

    def __len__(self) -> int:
        return -(-self._sampling.length() // self._size)

    def _settings(self) -> Settings:
        return self._sampling.pass_settings(f"batches({self._size})")

    def _steps(self, epoch: int, start: int, position: int) -> Steps:
        sampling, size, worker = self._sampling, self._size, this_worker()
        order = sampling.order(epoch)
        places = np.arange(position, len(order))
        places = places[(places - start) // size % worker.world_size == worker.rank]
        jobs = pipeline.pass_jobs(sampling.subset, order[places], size, sampling.clip_seed(epoch))
        batches = self._maker.batches(sampling, jobs)
        return zip((places[::size] + size).tolist(), batches, strict=True)


class IdentityBatches(Resumable):
    """Endless batches of P subjects x K sequences. Made by `CCGR.identity_batches`."""

    def __init__(
        self, sampling: Sampling, streams: Passes, subjects: int, sequences: int, maker: BatchMaker
    ) -> None:
        super().__init__(sampling, Passes(parent=streams))
        self._streams, self._maker = streams, maker
        self._subjects = whole_number("P", subjects, 1, MAX_BATCH)
        self._sequences = whole_number("K", sequences, 1, MAX_BATCH // self._subjects)
        if self._subjects > (present := len(sampling.subset.subjects)):
            raise UsageError(
                f"A batch needs P = {subjects} different subjects, but the selection has {present}."
            )
        self._check_ranks()
        self._passes.anchor(1, streams.begin().epoch * _EPOCHS_A_STREAM, 0)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if not get_worker_info():  # the dataset's next stream is the one after the saved one
            self._streams.resume(state["epoch"] // _EPOCHS_A_STREAM + 1, 0)

    def _settings(self) -> Settings:
        return self._sampling.settings(f"identity_batches({self._subjects}, {self._sequences})")

    def _steps(self, epoch: int, start: int, position: int) -> Steps:
        self._check_ranks()
        worker, workers = this_worker()
        first = position + (start + worker - position) % workers
        jobs = self._jobs(epoch, count(first, workers))
        following = self._passes.upcoming().number
        batches = self._maker.batches(self._sampling, jobs)
        for done, batch in zip(count(first + 1, workers), batches, strict=False):
            if not get_worker_info():  # a second loop over the stream goes on from here
                self._passes.anchor(following, epoch, done)
            yield done, batch

    def _jobs(self, epoch: int, numbers: Iterable[int]) -> Iterator[pipeline.Job]:
        subset, seed, rank = self._sampling.subset, self._sampling.seed, self._sampling.rank
        shape = (self._subjects, self._sequences)
        for rows, seeds in identity_draws(subset.starts, *shape, seed, epoch, numbers):
            yield pipeline.single_job(subset, share(rows, rank), share(seeds, rank))

    def _check_ranks(self) -> None:
        if (size := self._subjects * self._sequences) < (ranks := self._sampling.rank.world_size):
            raise UsageError(f"A batch of {size} sequences cannot be shared among {ranks} ranks.")
