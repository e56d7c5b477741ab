"""Memory for batches, reused once nothing refers to it.

Touching fresh pages costs as much as scaling a batch to floats does.
"""

import weakref
from collections import defaultdict, deque

import numpy as np
from numpy.typing import NDArray

_SPARES = 4


class Recycler:
    def __init__(self) -> None:
        self._free: dict[int, deque[NDArray[np.uint8]]] = defaultdict(lambda: deque(maxlen=_SPARES))

    def take(self, size: int) -> NDArray[np.uint8]:
        """Uninitialised bytes. A tensor made from them keeps them out of reuse while it lives."""
        capacity = 1 << (size - 1).bit_length()  # pages past `size` are never touched
        free = self._free[capacity]
        try:
            block = free.pop()
        except IndexError:
            block = np.empty(capacity, np.uint8)
        lent = block[:size]
        weakref.finalize(lent, free.append, block)
        return lent
