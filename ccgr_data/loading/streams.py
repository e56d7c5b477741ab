"""A dataset's streams: one pass of samples or batches, and endless batches for training."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, count
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ccgr_data._runtime.devices import Device, existing_device
from ccgr_data._runtime.hashing import Hashes
from ccgr_data.errors import UsageError
from ccgr_data.loading import pipeline
from ccgr_data.loading.arguments import thread_count, whole_number
from ccgr_data.loading.collate import Batch
from ccgr_data.loading.delivery import Delivery, SentBatch
from ccgr_data.loading.order import Numbers, identity_draws, sampled_clip_seeds, share
from ccgr_data.loading.passes import EpochCounter
from ccgr_data.loading.resume import Resumable, Steps
from ccgr_data.loading.sampling import Sampling, StreamSettings, default_threads, this_worker

MAX_BATCH = 2**16
# Each loop over an endless stream through workers is an epoch. No two streams share one.
_EPOCHS_A_STREAM = 2**32
_SAMPLES_A_JOB = 32
# With more threads, the caller's own work on each sample would set the pace, except for videos.
_MOST_THREADS_FOR_SAMPLES = 4

#: A whole batch's rows, and the seeds of their clips.
Draw = tuple[Numbers, Hashes]
#: `sampler(ds, step, rng)` gives the row numbers of a whole batch.
Sampler = Callable[[Any, int, np.random.Generator], Any]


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
        delivery = Delivery(self._device, self._dtype, sampling.subset.modalities)

        def decode(job: pipeline.Job) -> SentBatch:
            return delivery.send(partial(sampling.decoder.batch, job, delivery))

        threads = self._threads or default_threads(sampling.subset)
        return map(delivery.receive, pipeline.run(jobs, decode, threads, _size))


class Samples(Resumable):
    """One pass over this rank's sequences. Made by `ds.samples`."""

    def __init__(self, sampling: Sampling, passes: EpochCounter, threads: int | None) -> None:
        super().__init__(sampling, passes)
        self._threads = thread_count(threads)

    def __len__(self) -> int:
        return self._sampling.length()

    def _settings(self) -> StreamSettings:
        return self._sampling.pass_settings("samples")

    def _steps(self, epoch: int, start: int, position: int) -> Steps:
        return sample_steps(self._sampling, self._threads, epoch, start, position)


def sample_steps(
    sampling: Sampling, threads: int | None, epoch: int, start: int, position: int
) -> Steps:
    subset, worker = sampling.subset, this_worker()
    order = sampling.order(epoch)[start:]
    places = np.arange(start, start + len(order))
    turns = places - start
    if not sampling.shuffle:  # workers take turns at whole runs, so that each run is one read
        turns = pipeline.run_starts(subset, order).cumsum() - 1
    is_own = (turns % worker.world_size == worker.rank) & (places >= position)
    if any(modality.may_be_video for modality in subset.source_modalities.values()):
        size, usual = 1, default_threads(subset)
    else:
        size, usual = _SAMPLES_A_JOB, min(default_threads(subset), _MOST_THREADS_FOR_SAMPLES)
    jobs = pipeline.pass_jobs(subset, order[is_own], size, sampling.clip_seed(epoch))
    groups = pipeline.run(jobs, sampling.decoder.samples, threads or usual)
    for place, sample in zip(places[is_own], chain.from_iterable(groups), strict=True):
        yield int(place) + 1, sampling.decoder.finish(sample)


class Batches(Resumable):
    """One pass over this rank's sequences. Made by `ds.batches`."""

    def __init__(
        self, sampling: Sampling, passes: EpochCounter, size: int, maker: BatchMaker
    ) -> None:
        super().__init__(sampling, passes)
        self._maker = maker
        self._size = whole_number("The batch size", size, 1, MAX_BATCH)

    def __len__(self) -> int:
        return -(-self._sampling.length() // self._size)

    def _settings(self) -> StreamSettings:
        return self._sampling.pass_settings(f"batches({self._size})")

    def _steps(self, epoch: int, start: int, position: int) -> Steps:
        sampling, size, worker = self._sampling, self._size, this_worker()
        order = sampling.order(epoch)
        places = np.arange(position, len(order))
        places = places[(places - start) // size % worker.world_size == worker.rank]
        jobs = pipeline.pass_jobs(sampling.subset, order[places], size, sampling.clip_seed(epoch))
        batches = self._maker.batches(sampling, jobs)
        return zip((places[::size] + size).tolist(), batches, strict=True)


class EndlessBatches(Resumable):
    """Batch n depends on n and the dataset's settings alone. Each rank takes a part of it."""

    def __init__(self, sampling: Sampling, streams: EpochCounter, maker: BatchMaker) -> None:
        super().__init__(sampling, EpochCounter(parent=streams))
        self._streams, self._maker = streams, maker
        self._passes.anchor(1, streams.begin().epoch * _EPOCHS_A_STREAM, 0)

    def seek(self, step: int) -> None:
        """Make the next loop over this stream start at batch `step`, counting from 0."""
        self._passes.resume(self._passes.upcoming().epoch, whole_number("step", step, 0))
        self._cursor = None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if not get_worker_info():  # the dataset's next stream is the one after the saved one
            self._streams.resume(state["epoch"] // _EPOCHS_A_STREAM + 1, 0)

    @abstractmethod
    def _draws(self, epoch: int, steps: Iterable[int]) -> Iterator[Draw]:
        """The whole batch of each of these steps."""

    def _steps(self, epoch: int, start: int, position: int) -> Steps:
        sampling, (worker, workers) = self._sampling, this_worker()
        first = position + (start + worker - position) % workers
        following, failure = self._passes.upcoming().number, list[Exception]()

        def jobs() -> Iterator[pipeline.Job]:
            draws, rank = self._draws(epoch, count(first, workers)), sampling.rank
            while True:
                try:
                    rows, seeds = next(draws)
                    self._check_ranks(len(rows))
                except Exception as error:
                    # Batches are drawn ahead. A sampler that fails past the last step does no harm.
                    failure.append(error)
                    return
                yield pipeline.single_job(sampling.subset, share(rows, rank), share(seeds, rank))

        def continue_from(step: int) -> None:
            if not get_worker_info():  # a second loop over the stream goes on from here
                self._passes.anchor(following, epoch, step)

        continue_from(position)
        batches = self._maker.batches(sampling, jobs())
        for done, batch in zip(count(first + 1, workers), batches, strict=False):
            continue_from(done)
            yield done, batch
        raise failure[0]

    def _check_ranks(self, size: int) -> None:
        if size < (ranks := self._sampling.rank.world_size):
            raise UsageError(f"A batch of {size} sequences cannot be shared among {ranks} ranks.")


class IdentityBatches(EndlessBatches):
    """Endless batches of P subjects x K sequences. Made by `ds.identity_batches`."""

    def __init__(
        self,
        sampling: Sampling,
        streams: EpochCounter,
        subjects: int,
        sequences: int,
        maker: BatchMaker,
    ) -> None:
        self._sampling = sampling
        self._subjects = whole_number("P", subjects, 1, MAX_BATCH)
        self._sequences = whole_number("K", sequences, 1, MAX_BATCH // self._subjects)
        if self._subjects > (present := len(sampling.subset.subjects)):
            raise UsageError(
                f"A batch needs P = {subjects} different subjects, but the selection has {present}."
            )
        self._check_ranks(self._subjects * self._sequences)
        super().__init__(sampling, streams, maker)

    def _settings(self) -> StreamSettings:
        return self._sampling.settings(f"identity_batches({self._subjects}, {self._sequences})")

    def _draws(self, epoch: int, steps: Iterable[int]) -> Iterator[Draw]:
        starts, seed = self._sampling.subset.starts, self._sampling.seed
        return identity_draws(starts, self._subjects, self._sequences, seed, epoch, steps)


class SampledBatches(EndlessBatches):
    """Endless batches of the rows that a user's sampler gives. Made by `ds.sampled_batches`."""

    def __init__(
        self,
        sampling: Sampling,
        streams: EpochCounter,
        ds: Any,
        sampler: Sampler,
        maker: BatchMaker,
    ) -> None:
        if not callable(sampler):
            raise UsageError(
                f"A sampler is a function (ds, step, rng) -> row numbers; got a "
                f"{type(sampler).__name__}. Give a torch Sampler to a DataLoader over ds.indexed()."
            )
        super().__init__(sampling, streams, maker)
        self._ds, self._sampler = ds, sampler
        self._name: str = getattr(sampler, "__name__", type(sampler).__name__)

    def _settings(self) -> StreamSettings:
        return self._sampling.settings(f"sampled_batches({self._name})")

    def _draws(self, epoch: int, steps: Iterable[int]) -> Iterator[Draw]:
        seed = self._sampling.seed
        for step in steps:
            rng = np.random.default_rng([seed, step, epoch] if epoch else [seed, step])
            rows = self._checked(self._sampler(self._ds, step, rng), step)
            yield rows, sampled_clip_seeds(seed, epoch, step, len(rows))

    def _checked(self, given: Any, step: int) -> Numbers:
        present = len(self._sampling.subset)
        try:
            # A copy, since a sampler may fill the same array again while this batch is being read.
            rows = np.array(given.numpy(force=True) if torch.is_tensor(given) else given)
        except ValueError:
            rows = np.array(given, object)
        if rows.ndim == 0:
            fault = (
                f"{given!r:.40}"
                if given is None or np.isscalar(given)
                else f"a {type(given).__name__}"
            )
        elif rows.ndim > 1:
            fault = f"an array of shape {rows.shape}; flatten it"
        elif not 1 <= len(rows) <= MAX_BATCH:
            fault = f"{len(rows):,} rows"
        elif rows.dtype == np.bool_:
            fault = "a mask; use np.flatnonzero"
        elif rows.dtype.kind not in "iu":
            fault = f"values such as {rows[:1].tolist()[0]!r:.40}"
        elif rows.min() < 0 or rows.max() >= present:
            fault = f"row {rows[(rows < 0) | (rows >= present)][0]}"
        else:
            return rows.astype(np.intp, copy=False)
        raise UsageError(
            f"A sampler returns a list or array of 1 to {MAX_BATCH:,} row numbers of ds.table, "
            f"each from 0 to {present - 1}. At step {step}, {self._name} returned {fault}."
        )
