"""Reading many byte ranges of local files, which may be in memory, on a disk or across a network.

Nothing says which in advance, so the method changes once reads prove cold or slow. Linux can say
that bytes are cold without waiting for them. Where it cannot, only the clock tells.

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

from ccgr_data._runtime.linux import read_without_waiting
from ccgr_data._runtime.processes import PerProcess
from ccgr_data._runtime.threads import read_ahead, waiting
from ccgr_data.store.format.manifest import File
from ccgr_data.store.format.packed import Packed
from ccgr_data.store.io.ranges import Span

_ReadInto = Callable[[int, memoryview, int], int]

# In seconds, what each step may take on average.
_READ_FROM_MEMORY = 80e-6
_READ_ANNOUNCED = 500e-6
_OPEN = 200e-6
_BYTE = 1e-9
# A method is given up once it is this far behind. One step adds little to that, because a single
# long pause may be a mere wait for a core or the GIL.
_MOST_BEHIND = 3.5e-3
_MOST_BEHIND_A_STEP = 1e-3
# Up to this many reads, or large ones, go ahead without waiting for another thread's to end.
_FEW = 32

_THREADS = 16
_one_reader = PerProcess(Lock)
_open_files = PerProcess(partial(Semaphore, 64))


def read_files(
    spans: Sequence[Span], numbers: Iterable[int], path_of: Callable[[File], str], members: Packed
) -> list[int]:
    """Read the numbered spans into `members`, unchecked. Returns those that were read whole."""
    found: list[int] = []
    buffer, bounds, can_tell_cold = members.buffer, members.bounds, True

    def fill(descriptor: int, number: int, read_into: _ReadInto) -> bool:
        _, offset, size, _, _ = spans[number]
        member = buffer[bounds[number] : bounds[number + 1]]
        if is_whole := read_into(descriptor, member, offset) == size:
            found.append(number)
        return is_whole

    def read(descriptor: int, number: int) -> bool:
        fill(descriptor, number, _read_into)
        return True  # if the file is too short, no other method would do better

    def read_unless_cold(descriptor: int, number: int) -> bool:
        nonlocal can_tell_cold
        if can_tell_cold:
            try:
                return fill(descriptor, number, read_without_waiting)
            except BlockingIOError:
                return False
            except OSError:
                can_tell_cold = False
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
    with (
        _one_reader.get()
        if len(rest) > _FEW and len(members.data) < 2**17 * len(members)
        else nullcontext()
    ):
        rest = visit(rest, read_unless_cold, _READ_FROM_MEMORY)
    if rest and can_tell_cold:
        # A quick disk answers at once, sooner than it would pay to give this core to another job.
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

    A step that returns False leaves its span for the next method, and counts as slow. A span whose
    step raises OSError is dropped.
    """
    descriptor: int | None = None
    left: list[int] = []
    file, behind, clock = None, 0.0, perf_counter()
    try:
        for place, number in enumerate(numbers):
            if behind > _MOST_BEHIND:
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
                behind = max(0, behind + min(late, _MOST_BEHIND_A_STEP))
        return left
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
