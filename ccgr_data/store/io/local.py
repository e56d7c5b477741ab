"""Reading many byte ranges of local files, which may be in memory, on a disk or across a network.

1. While Linux can give them from memory without waiting, they are read at once.
2. The kernel is told of all the other ranges, and fetches them side by side while they are read.
3. If those reads are still slow, as where the advice is ignored, a pool of threads reads the rest.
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
from ccgr_data.store.format.manifest import File
from ccgr_data.store.format.packed import Packed
from ccgr_data.store.io.ranges import Span

# In seconds, on average. A local disk that has been advised is far quicker, and a network slower.
_SLOW_READ = 500e-6
_THREADS = 16
_open_files = PerProcess(partial(Semaphore, 64))
# Two threads that each make many small reads from memory would only fight over the GIL.
_one_reader = PerProcess(Lock)


def read_files(
    spans: Sequence[Span], numbers: Iterable[int], path_of: Callable[[File], str], members: Packed
) -> list[int]:
    """Read the numbered spans into `members`, unchecked. Returns those that were read whole."""
    found: list[int] = []
    buffer, bounds, deadline = members.buffer, members.bounds, 0.0

    def read_from_memory(descriptor: int, number: int) -> bool:
        target = buffer[bounds[number] : bounds[number + 1]]
        try:
            if os.preadv(descriptor, [target], spans[number].offset, os.RWF_NOWAIT) < len(target):
                return False
        except OSError:  # it would wait, or the filesystem cannot tell
            return False
        found.append(number)
        return True

    def advise(descriptor: int, number: int) -> bool:
        span = spans[number]
        os.posix_fadvise(descriptor, span.offset, span.size, os.POSIX_FADV_WILLNEED)
        return True

    def read(descriptor: int, number: int) -> bool:
        target = buffer[bounds[number] : bounds[number + 1]]
        if _read_into(descriptor, target, spans[number].offset) == len(target):
            found.append(number)
        return True

    def read_unless_slow(descriptor: int, number: int) -> bool:
        nonlocal deadline
        deadline += _SLOW_READ
        return perf_counter() < deadline and read(descriptor, number)

    def read_in_pool(part: list[int]) -> None:
        with _open_files.get():
            visit(part, read)

    visit = partial(_visit, spans, path_of)
    rest = sorted(numbers, key=lambda number: spans[number].file.path)
    if hasattr(os, "RWF_NOWAIT"):  # conda's Python lacks it
        are_many_and_small = len(rest) > 32 and len(members.data) < 2**17 * len(members)
        with _one_reader.get() if are_many_and_small else nullcontext():
            rest = visit(rest, read_from_memory)
    if len(rest) > 1 and hasattr(os, "posix_fadvise"):
        visit(rest, advise)
    deadline = perf_counter() + 4 * _SLOW_READ  # one long pause may be a wait for a core
    rest = visit(rest, read_unless_slow)
    if rest:
        size = -(-len(rest) // _THREADS)
        parts = (rest[start : start + size] for start in range(0, len(rest), size))
        with waiting():
            list(read_ahead(read_in_pool, parts, _THREADS, _THREADS))
    return found


def _visit(
    spans: Sequence[Span],
    path_of: Callable[[File], str],
    numbers: list[int],
    step: Callable[[int, int], bool],
) -> list[int]:
    """Take a step on each span's open file, until a step returns False. Returns the numbers left.

    A span whose file cannot be opened or read is passed over, and the caller reports it.
    """
    file: File | None = None
    descriptor: int | None = None
    try:
        for place, number in enumerate(numbers):
            try:
                if spans[number].file is not file:
                    file, previous, descriptor = spans[number].file, descriptor, None
                    if previous is not None:
                        os.close(previous)
                    descriptor = os.open(path_of(file), os.O_RDONLY | BINARY)
                if descriptor is not None and not step(descriptor, number):
                    return numbers[place:]
            except OSError:
                pass
        return []
    finally:
        if descriptor is not None:
            os.close(descriptor)


if sys.platform == "win32":
    BINARY = os.O_BINARY

    def _read_into(descriptor: int, buffer: memoryview, offset: int) -> int:
        with open(descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer)
else:
    BINARY = 0

    def _read_into(descriptor: int, buffer: memoryview, offset: int) -> int:
        return os.preadv(descriptor, [buffer], offset)
