"""Memory for batches. Touching fresh pages costs as much as scaling a batch to floats does."""

import math
import weakref
from collections import deque
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from ccgr_data.loading.shared_memory import shared_bytes

_SPARES = 8
_WATCHED = 128


class _Block(NamedTuple):
    data: NDArray[np.uint8]
    #: Dead once no tensor uses the data. It has no callback, where Python would drop a Ctrl-C.
    user: "weakref.ref[NDArray[np.uint8]]"


class Memory:
    """Gives uninitialised tensors, and reuses one's memory once nothing refers to it.

    In a DataLoader worker they are in shared memory, which spares a copy on the way out.
    """

    def __init__(self, largest_reused: float = math.inf) -> None:
        self._largest_reused = largest_reused
        self._blocks: deque[_Block] = deque(maxlen=_WATCHED)  # the newest first
        self._lock = Lock()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if not size:
            return torch.empty(shape, dtype=dtype)
        capacity = 1 << (size - 1).bit_length()  # pages past `size` are never touched
        if get_worker_info():
            return shared_bytes(size, capacity).view(dtype).view(shape)
        with self._lock:
            data = self._take(capacity)
            lent = data[:size]
            if capacity <= self._largest_reused:
                self._blocks.appendleft(_Block(data, weakref.ref(lent)))
        return torch.frombuffer(lent, dtype=dtype).view(shape)

    def _take(self, capacity: int) -> NDArray[np.uint8]:
        free = [place for place, block in enumerate(self._blocks) if block.user() is None]
        fitting = [place for place in free if len(self._blocks[place].data) == capacity][:1]
        # NumPy asks for huge pages, and torch does not.
        data = self._blocks[fitting[0]].data if fitting else np.empty(capacity, np.uint8)
        for place in sorted({*fitting, *free[_SPARES:]}, reverse=True):
            del self._blocks[place]
        return data
