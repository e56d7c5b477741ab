"""Reading many byte ranges of local files, which may be in memory, on a disk or across a network.

Nothing says which in advance, so the reads are watched. The method changes once they prove slow:

1. From memory, one thread reads while the others decode. Two would only fight over the GIL.
2. From a disk, the kernel is told of all the ranges first, and fetches them side by side.
3. Where that does not help, many threads wait at once.
"""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from threading import Lock, Semaphore
from time import perf_counter

from ccgr_data._runtime.processes import PerProcess
from ccgr_data._runtime.threads import read_ahead, waiting
from ccgr_data.store.manifest import File
from ccgr_data.store.ranges import Span

if sys.platform == "linux":
    import resource

# In seconds, the most that each step should take.
_READ_FROM_MEMORY = 80e-6
_READ_ANNOUNCED = 500e-6
_OPEN = 200e-6
_BYTE = 1e-9
# Fewer slow steps than this, or than a quarter of all, may be mere waits for a core or the GIL.
_SLOW_STEPS = 3
_PROBES = 4 * _SLOW_STEPS

_THREADS = 16
_one_reader = PerProcess(Lock)
_open_files = PerProcess(partial(Semaphore, 64))


def read_files(
    spans: Sequence[Span], numbers: Iterable[int], path_of: Callable[[File], str]
) -> list[tuple[int, bytes]]:
    """Each numbered span's bytes, unchecked and in any order. Failures are left out."""
    found: list[tuple[int, bytes]] = []
    blocks = _blocks_read()

    def read(descriptor: int, number: int) -> None:
        found.append((number, _read_at(descriptor, spans[number].size, spans[number].offset)))

    def read_from_memory(descriptor: int, number: int) -> bool:
        """A quick SSD is within the time limit, but the kernel counts what it gives."""
        nonlocal blocks
        read(descriptor, number)
        if len(found) > _PROBES:
            return False
        before, blocks = blocks, _blocks_read()
        return blocks > before

    def announce(descriptor: int, number: int) -> None:
        if sys.platform == "linux":
            span = spans[number]
            os.posix_fadvise(descriptor, span.offset, span.size, os.POSIX_FADV_WILLNEED)

    def read_all(part: list[int]) -> None:
        with _open_files.get():
            visit(part, read, float("inf"))

    visit = partial(_visit, spans, path_of)
    rest = sorted(numbers, key=lambda number: spans[number].file.path)
    with _one_reader.get() if len(rest) > _SLOW_STEPS else nullcontext():
        rest = visit(rest, read_from_memory, _READ_FROM_MEMORY)
    if rest:
        with waiting():
            visit(rest, announce, _READ_ANNOUNCED)
            rest = visit(rest, read, _READ_ANNOUNCED)
            size = max(1, -(-len(rest) // _THREADS))
            parts = (rest[start : start + size] for start in range(0, len(rest), size))
            list(read_ahead(read_all, parts, _THREADS, _THREADS))
    return found


def _visit(
    spans: Sequence[Span],
    path_of: Callable[[File], str],
    numbers: list[int],
    step: Callable[[int, int], bool | None],
    quick: float,
) -> list[int]:
    """Take the step on each span's open file while that is quick. Returns the numbers left.

    A step may also say that it was slow, by returning True.
    """
    descriptor: int | None = None
    file, slow = None, 0
    try:
        for done, number in enumerate(numbers):
            if slow >= _SLOW_STEPS and 4 * slow >= done:
                return numbers[done:]
            span = spans[number]
            deadline = perf_counter() + quick + span.size * _BYTE
            try:
                if span.file is not file:
                    file, previous, descriptor = span.file, descriptor, None
                    deadline += _OPEN
                    if previous is not None:
                        os.close(previous)
                    descriptor = os.open(path_of(file), os.O_RDONLY | BINARY)
                was_slow = descriptor is not None and step(descriptor, number)
            except OSError:
                continue
            slow += was_slow or perf_counter() > deadline
        return []
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _blocks_read() -> int:
    """From any disk, by this thread."""
    if sys.platform == "linux":
        return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
    return 0


if sys.platform == "win32":
    BINARY = os.O_BINARY

    def _read_at(descriptor: int, size: int, offset: int) -> bytes:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, size)
else:
    BINARY, _read_at = 0, os.pread
