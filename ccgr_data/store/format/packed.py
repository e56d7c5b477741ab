"""Members that lie end to end in one buffer, where one call can check or decode many."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, overload

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Member = bytes | memoryview


class Packed(Sequence[memoryview]):
    """Member i is `buffer[bounds[i]:bounds[i + 1]]`. A plain slice shares the buffer."""

    def __init__(self, buffer: memoryview, bounds: list[int]) -> None:
        self.buffer, self.bounds = buffer, bounds

    @classmethod
    def allocate(cls, sizes: Iterable[int], make: Callable[..., Any] = np.empty) -> "Packed":
        """Memory for members of these sizes, uninitialised by default."""
        bounds = list(accumulate(sizes, initial=0))
        return cls(make(bounds[-1], np.uint8).data, bounds)

    @classmethod
    def of(cls, members: Sequence[Member]) -> "Packed":
        """A copy of these members."""
        return cls(memoryview(b"".join(members)), list(accumulate(map(len, members), initial=0)))

    @property
    def data(self) -> memoryview:
        """All the members' bytes."""
        return self.buffer[self.bounds[0] : self.bounds[-1]]

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __iter__(self) -> Iterator[memoryview]:
        return (self.buffer[start:stop] for start, stop in pairwise(self.bounds))

    @overload
    def __getitem__(self, which: int) -> memoryview: ...
    @overload
    def __getitem__(self, which: slice) -> "Packed": ...
    def __getitem__(self, which: int | slice) -> "memoryview | Packed":
        if isinstance(which, slice):
            numbers = range(len(self))[which]
            if numbers.step != 1:
                return Packed.of([self[number] for number in numbers])
            return Packed(
                self.buffer, self.bounds[numbers.start : numbers.start + len(numbers) + 1]
            )
        number = range(len(self))[which]
        return self.buffer[self.bounds[number] : self.bounds[number + 1]]


def take_pieces(
    buffer: memoryview, bounds: NDArray[np.int64], numbers: NDArray[np.int64]
) -> tuple[memoryview, memoryview]:
    """The numbered pieces of a buffer, copied end to end without the GIL, and their new bounds.

    Piece i is `buffer[bounds[i]:bounds[i + 1]]`. The bounds must ascend, and lie in the buffer.
    """
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(buffer)]
    pieces = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)
    # pa.array would import pandas, if it is installed.
    indices = pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers)])
    _, offsets, data = pieces.take(indices).buffers()
    new_bounds = memoryview(offsets).cast("q")
    return memoryview(data).cast("B")[: new_bounds[len(numbers)]], new_bounds
