"""The one pipeline under every way of loading: fetch, then decode, on threads and in order."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ccgr_data._runtime.threads import read_ahead, waiting
from ccgr_data.catalog import COVARIATES, WALKS
from ccgr_data.catalog.hashing import Hashes, mix
from ccgr_data.catalog.keys import Codes, unpack
from ccgr_data.loading.decoder import Fetched
from ccgr_data.loading.order import Numbers
from ccgr_data.loading.rows import Members, Subset
from ccgr_data.store.format.packed import Packed

T = TypeVar("T")

# Jobs whose reads are under way while others decode.
_JOBS_IN_FLIGHT = 4
_BYTES_AHEAD = 2**30
_COVARIATE_OF_WALK = np.array([[c.name for c in COVARIATES].index(w.covariate) for w in WALKS])


class Read:
    """Rows that are fetched together, by the first job that needs any of them."""

    def __init__(self, subset: Subset, numbers: Numbers) -> None:
        self._subset, self._numbers = subset, numbers
        self._lock = threading.Lock()
        self._members: Members | None = None

    def members(self) -> Members:
        if not self._lock.acquire(blocking=False):
            with waiting():
                self._lock.acquire()
        try:
            if self._members is None:
                self._members = self._subset.read(self._numbers)
            return self._members
        finally:
            self._lock.release()


class Job(NamedTuple):
    """Rows to decode together, and the parts of one or two reads that hold their members."""

    numbers: Numbers
    seeds: Hashes
    parts: list[tuple[Read, slice]]

    def fetch(self) -> Fetched:
        self.parts[-1][0].members()  # its own read first: an earlier job is at work on the other
        pieces = [
            {modality: members[part] for modality, members in read.members().items()}
            for read, part in self.parts
        ]
        first, last = pieces[0], pieces[-1]
        whole = first if first is last else {m: Packed.of([*first[m], *last[m]]) for m in first}
        return Fetched(self.numbers, self.seeds, whole)


def single_job(subset: Subset, numbers: Numbers, seeds: Hashes) -> Job:
    return Job(numbers, seeds, [(Read(subset, numbers), slice(None))])


def run_starts(codes: Codes) -> NDArray[np.bool_]:
    """True where a new subject or covariate begins. A store keeps such a run in one byte range."""
    subjects, walks, _ = unpack(codes)
    return np.diff(subjects * len(COVARIATES) + _COVARIATE_OF_WALK[walks], prepend=-1) != 0


def pass_jobs(subset: Subset, numbers: Numbers, size: int, seed: Hashes) -> Iterator[Job]:
    """Jobs of `size` rows. A read goes on to the end of its run, which then takes one request."""
    ends = np.append(np.flatnonzero(run_starts(subset.codes[numbers])), len(numbers))
    read, first, last = Read(subset, numbers[:0]), 0, 0
    for start in range(0, len(numbers), size):
        stop = min(start + size, len(numbers))
        parts = [(read, slice(start - first, stop - first))] if start < last else []
        if stop > last:
            first, last = last, int(ends[ends.searchsorted(stop)])
            read = Read(subset, numbers[first:last])
            parts.append((read, slice(stop - first)))
        own = numbers[start:stop]
        yield Job(own, mix(seed, subset.codes[own]), parts)


def run(
    jobs: Iterable[Job],
    decode: Callable[[Fetched], T],
    threads: int,
    size: Callable[[T], int] = lambda _: 0,
) -> Iterator[T]:
    """Work on `threads` threads at a time; a few more may wait on a disk or the network.

    Results of a large `size` in bytes, such as whole videos, are made fewer at a time.
    """
    most = threads + _JOBS_IN_FLIGHT + 1
    results = read_ahead(
        lambda job: decode(job.fetch()), jobs, threads, _JOBS_IN_FLIGHT, _JOBS_IN_FLIGHT
    )
    for result in results:
        results.ahead = min(most, max(_JOBS_IN_FLIGHT, _BYTES_AHEAD // (size(result) or 1)))
        yield result
