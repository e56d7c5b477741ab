"""Decoding several members in one call, and picking all their clips in another.

Each call into compiled code gives up the GIL and must queue to get it back. With a few calls for
each sequence, that queue and not the cores would limit a loader's threads.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ccgr_data.errors import DataError
from ccgr_data.modalities.base import Array
from ccgr_data.store.codec import array_in
from ccgr_data.store.codecs import Codec, Member

#: Frame numbers.
Picks = NDArray[np.integer[Any]]
#: Gives a view of stored frames, such as a crop.
View = Callable[[Array], Array]

# The content of one call. It should still be in the CPU's cache when its clips are picked.
_GROUP_BYTES = 2**22


def groups(members: Sequence[Member], codec: Codec) -> Iterator[tuple[slice, list[int]]]:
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
    """Read-only arrays of like frames, which lie in one buffer and end at the bytes `ends`."""

    data: memoryview
    arrays: list[Array]
    ends: list[int]

    @classmethod
    def decode(
        cls, modality: str, members: Sequence[Member], sizes: list[int], codec: Codec
    ) -> "Joined | None":
        """None if the members are unlike or one is damaged. Decoding each alone tells which."""
        ends = list(accumulate(sizes))
        try:
            data = codec.decompress_joined(b"".join(members), ends[-1]).toreadonly()
            arrays = [
                array_in(modality, data[end - size : end])
                for end, size in zip(ends, sizes, strict=True)
            ]
        except DataError:
            return None
        alike = len({(array.shape[1:], array.dtype) for array in arrays}) == 1
        return cls(data, arrays, ends) if alike else None

    def clips(self, picks: Picks, view: View) -> Array:
        """Row i of the result has the frames `picks[i]` of array i."""
        frame = self.arrays[0][0]
        starts = [end - array.nbytes for end, array in zip(self.ends, self.arrays, strict=True)]
        # Headers lie between the arrays, so the buffer is seen as overlapping frames, one starting
        # at every `step` bytes. The real frames are among them.
        step = math.gcd(frame.nbytes, *starts)
        count = (len(self.data) - frame.nbytes) // step + 1
        frames = np.ndarray(
            (count, *frame.shape), frame.dtype, self.data, 0, (step, *frame.strides)
        )
        return take(view(frames), (np.array(starts)[:, None] + picks * frame.nbytes) // step)


def take(array: Array, picks: Picks) -> Array:
    """`array[picks]`. Seen as one item each, cropped rows are copied twice as fast."""
    return array.view(_opaque(array.shape[-1] * array.itemsize))[picks].view(array.dtype)


@cache
def _opaque(size: int) -> np.dtype[np.void]:
    return np.dtype((np.void, size))
