"""Decoding several members in one call, and picking all their clips in another.

Each call into compiled code gives up the GIL and must queue to get it back. With a few calls for
each sequence, that queue and not the cores would limit a loader's threads.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ccgr_data.errors import DataError
from ccgr_data.modalities.base import Array, Modality, Shape
from ccgr_data.store.format.codecs import Codec
from ccgr_data.store.format.members import header_size, read_header
from ccgr_data.store.format.packed import Packed

#: Frame numbers.
Picks = NDArray[np.integer[Any]]
#: Gives a view of stored frames, such as a crop.
View = Callable[[Array], Array]

# The content of one call. It should still be in the CPU's cache when its clips are picked.
_GROUP_BYTES = 2**22


def groups(members: Packed, codec: Codec) -> Iterator[tuple[slice, list[int]]]:
    """Runs of members to decode together, with their contents' sizes.

    A member that is large, or that records no size, is alone in its run.
    """
    sizes = [codec.content_size(member) or _GROUP_BYTES for member in members]
    start = total = 0
    for stop, size in enumerate(sizes):
        if total and total + size > _GROUP_BYTES:
            yield slice(start, stop), sizes[start:stop]
            start, total = stop, 0
        total += size
    yield slice(start, len(sizes)), sizes[start:]


class Joined(NamedTuple):
    """Read-only arrays of like frames, which lie in one buffer and begin at the bytes `starts`."""

    data: memoryview
    starts: list[int]
    lengths: list[int]
    frame: Shape
    dtype: np.dtype[Any]

    @classmethod
    def decode(
        cls, modality: Modality, members: Packed, sizes: list[int], lengths: list[int], codec: Codec
    ) -> "Joined | None":
        """None if the members are unlike or one is damaged. Decoding each alone tells which."""
        *offsets, total = accumulate(sizes, initial=0)
        try:
            data = codec.decompress_joined(members.data, total).toreadonly()
            skip = header_size(data)
            forms = [read_header(modality, data[at : at + skip].tobytes()) for at in offsets]
        except DataError:
            return None
        frame, dtype = forms[0][0][1:], forms[0][1]
        expected = [
            ((n, *frame), dtype, size - skip) for n, size in zip(lengths, sizes, strict=True)
        ]
        starts = [at + skip for at in offsets]
        return cls(data, starts, lengths, frame, dtype) if forms == expected else None

    def arrays(self) -> Iterator[Array]:
        for start, length in zip(self.starts, self.lengths, strict=True):
            yield np.ndarray((length, *self.frame), self.dtype, self.data, start)

    def clips(self, picks: Picks, view: View) -> Array:
        """Row i of the result has the frames `picks[i]` of array i."""
        frame = np.ndarray(self.frame, self.dtype, self.data, self.starts[0])
        # Headers lie between the arrays, so the buffer is seen as overlapping frames, one starting
        # at every `step` bytes. The real frames are among them.
        step = math.gcd(frame.nbytes, *self.starts)
        count = (len(self.data) - frame.nbytes) // step + 1
        frames = np.ndarray((count, *self.frame), self.dtype, self.data, 0, (step, *frame.strides))
        firsts = np.array([[start // step] for start in self.starts])
        return take(view(frames), firsts + picks * (frame.nbytes // step))


def take(array: Array, picks: Picks) -> Array:
    """`array[picks]`. Seen as one item each, cropped rows are copied twice as fast."""
    return array.view(_opaque(array.shape[-1] * array.itemsize))[picks].view(array.dtype)


@cache
def _opaque(size: int) -> np.dtype[np.void]:
    return np.dtype((np.void, size))
