"""The one pipeline under every way of loading: fetch, then decode, on threads and in order."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ccgr_data._runtime.hashing import Hashes, mix
from ccgr_data._runtime.threads import read_ahead, waiting
from ccgr_data.loading.order import Numbers
from ccgr_data.loading.rows import Subset
from ccgr_data.store.format.packed import Packed

T = TypeVar("T")

# Jobs whose reads are under way while others decode.
_JOBS_IN_FLIGHT = 4
_BYTES_AHEAD = 2**30


class Read:
    """Rows whose members are fetched together, by the first job that needs any of them."""

    def __init__(self, subset: Subset, numbers: Numbers) -> None:
        self._subset, self._numbers = subset, numbers
        self._lock = threading.Lock()
        self._members: dict[str, Packed] = {}

    def members(self, modality: str) -> Packed:
        if modality in self._members:
            return self._members[modality]
        if not self._lock.acquire(blocking=False):
            with waiting():
                self._lock.acquire()
        try:
            if modality not in self._members:
                rows = self._subset.stored[modality][self._numbers]
                self._members[modality] = self._subset.fetchers[modality].members(rows)
            return self._members[modality]
        finally:
            self._lock.release()


class Job(NamedTuple):
    """Rows to decode together, their clips' seeds, and their parts of one or two reads."""

    numbers: Numbers
    seeds: Hashes
    parts: list[tuple[Read, slice]]

    def members(self, modality: str) -> Packed:
        """Fetch the rows' whole members."""
        # The job's own read comes first, since an earlier job is at work on the other one.
        own, *earlier = (read.members(modality)[part] for read, part in reversed(self.parts))
        return Packed.of([*earlier[0], *own]) if earlier else own


def single_job(subset: Subset, numbers: Numbers, seeds: Hashes) -> Job:
    return Job(numbers, seeds, [(Read(subset, numbers), slice(None))])


def run_starts(subset: Subset, numbers: Numbers) -> NDArray[np.bool_]:
    """True where a new subject or condition begins. A store keeps such a run in one byte range."""
    return np.diff(subset.store.keys.runs(subset.codes[numbers]), prepend=-1) != 0


def pass_jobs(subset: Subset, numbers: Numbers, size: int, seed: Hashes) -> Iterator[Job]:
    """Jobs of `size` rows. A read goes on to the end of its run, which then takes one request."""
    ends = np.append(np.flatnonzero(run_starts(subset, numbers)), len(numbers))
    read, first, last = Read(subset, numbers[:0]), 0, 0
    for start in range(0, len(numbers), size):
        stop = min(start + size, len(numbers))
        parts = [(read, slice(start - first, stop - first))] if start < last else []
        if stop > last:
            first, last = last, int(ends[ends.searchsorted(stop)])
            read = Read(subset, numbers[first:last])
            parts.append((read, slice(stop - first)))
        rows = numbers[start:stop]
        yield Job(rows, mix(seed, subset.ids[rows]), parts)


def run(
    jobs: Iterable[Job],
    decode: Callable[[Job], T],
    threads: int,
    size: Callable[[T], int] = lambda _: 0,
) -> Iterator[T]:
    """Work on `threads` threads at a time; a few more may wait on a disk or the network.

    Results of a large `size` in bytes, such as whole videos, are made fewer at a time.
    """
    most = threads + _JOBS_IN_FLIGHT + 1
    results = read_ahead(decode, jobs, threads, _JOBS_IN_FLIGHT, _JOBS_IN_FLIGHT)
    for result in results:
        results.ahead = min(most, max(_JOBS_IN_FLIGHT, _BYTES_AHEAD // (size(result) or 1)))
        yield result
