"""Reading many byte ranges of local files, which may be in memory, on a disk or across a network.

Nothing says which in advance, so the reads are watched. The method changes once they prove slow:

1. From memory, one thread reads while the others decode. Two would only fight over the GIL.
2. From a disk, the kernel is told of all the ranges first, and fetches them side by side.
3. Where that does not help, many threads wait at once.
"""

import math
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
from ccgr_data.store.packed import Packed
from ccgr_data.store.ranges import Span

# In seconds, what each step may take on average.
_READ_FROM_MEMORY = 80e-6
_READ_ANNOUNCED = 500e-6
_OPEN = 200e-6
_BYTE = 1e-9
# A method is given up once it is this far behind. A step counts for `_LONGEST` at most, because one
# long pause may be a mere wait for a core or the GIL.
_PATIENCE = 3.5e-3
_LONGEST = 1e-3
# So few reads do not queue behind another thread's.
_FEW = 3

# With this flag Linux refuses to wait for a disk. Network filesystems and sandboxes do not take it.
_NO_WAIT = getattr(os, "RWF_NOWAIT", 0)

_THREADS = 16
_one_reader = PerProcess(Lock)
_open_files = PerProcess(partial(Semaphore, 64))


def read_files(
    spans: Sequence[Span], numbers: Iterable[int], path_of: Callable[[File], str], members: Packed
) -> list[int]:
    """Read the numbered spans into `members`, unchecked. Returns those that were read whole."""
    found: list[int] = []
    buffer, bounds, no_wait = members.buffer, members.bounds, _NO_WAIT

    def read(descriptor: int, number: int, flags: int = 0) -> bool:
        """False if some of the bytes would have to be waited for."""
        _, offset, size, _, _ = spans[number]
        member = buffer[bounds[number] : bounds[number + 1]]
        if is_whole := _read_into(descriptor, [member], offset, flags) == size:
            found.append(number)
        return is_whole or not flags

    def read_unless_cold(descriptor: int, number: int) -> bool:
        nonlocal no_wait
        try:
            return read(descriptor, number, no_wait)
        except BlockingIOError:
            return False
        except OSError:
            no_wait = 0
            return read(descriptor, number)

    def announce(descriptor: int, number: int) -> bool:
        if sys.platform == "linux":
            span = spans[number]
            os.posix_fadvise(descriptor, span.offset, span.size, os.POSIX_FADV_WILLNEED)
        return True

    def read_all(part: list[int]) -> None:
        with _open_files.get():
            visit(part, read, math.inf)

    visit = partial(_visit, spans, path_of)
    rest = sorted(numbers, key=lambda number: spans[number].file.path)
    with _one_reader.get() if len(rest) > _FEW else nullcontext():
        rest = visit(rest, read_unless_cold, _READ_FROM_MEMORY)
    if rest and no_wait:  # a quick disk answers at once, and then no other thread need take over
        visit(rest, announce, _READ_ANNOUNCED)
        rest = visit(rest, read_unless_cold, _READ_FROM_MEMORY)
    if rest:
        with waiting():
            visit(rest, announce, _READ_ANNOUNCED)
            if rest := visit(rest, read, _READ_ANNOUNCED):
                size = -(-len(rest) // _THREADS)
                parts = (rest[start : start + size] for start in range(0, len(rest), size))
                list(read_ahead(read_all, parts, _THREADS, _THREADS))
    return found


def _visit(
    spans: Sequence[Span],
    path_of: Callable[[File], str],
    numbers: list[int],
    step: Callable[[int, int], bool],
    quick: float,
) -> list[int]:
    """Take the step on each span's open file while that is quick. Returns the numbers left.

    A step returns False to leave its number, which counts as slow. One that fails is not left.
    """
    descriptor: int | None = None
    left: list[int] = []
    file, behind, clock = None, 0.0, perf_counter()
    try:
        for place, number in enumerate(numbers):
            if behind > _PATIENCE:
                return left + numbers[place:]
            span = spans[number]
            deadline = clock + quick + span.size * _BYTE
            try:
                if span.file is not file:
                    file, previous, descriptor = span.file, descriptor, None
                    deadline += _OPEN
                    if previous is not None:
                        os.close(previous)
                    descriptor = os.open(path_of(file), os.O_RDONLY | BINARY)
                if descriptor is not None and not step(descriptor, number):
                    left.append(number)
                    deadline = -math.inf
            except OSError:
                pass
            late = (clock := perf_counter()) - deadline
            if late > 0 or behind:
                behind = max(0, behind + min(late, _LONGEST))
        return left
    finally:
        if descriptor is not None:
            os.close(descriptor)


if sys.platform == "win32":
    BINARY = os.O_BINARY

    def _read_into(descriptor: int, buffers: list[memoryview], offset: int, flags: int) -> int:
        with open(descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffers[0])
else:
    BINARY, _read_into = 0, os.preadv
