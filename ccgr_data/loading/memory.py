"""Memory for batches. Touching fresh pages costs as much as scaling a batch to floats does."""

import math
import weakref
from collections import defaultdict, deque

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from ccgr_data._runtime.private import shared_storage

_SPARES = 4


class Memory:
    """Gives uninitialised tensors, and reuses one's memory once nothing refers to it."""

    def __init__(self) -> None:
        self._free: dict[int, deque[NDArray[np.uint8]]] = defaultdict(lambda: deque(maxlen=_SPARES))

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if get_worker_info():  # as default_collate does, to spare a copy on the way out
            storage = shared_storage(size)
            return torch.empty(0, dtype=dtype).set_(storage).view(shape)
        capacity = 1 << (size - 1).bit_length()  # pages past `size` are never touched
        free = self._free[capacity]
        try:
            block = free.pop()
        except IndexError:
            block = np.empty(capacity, np.uint8)  # NumPy asks for huge pages, and torch does not
        lent = block[:size]
        weakref.finalize(lent, free.append, block)
        return torch.from_numpy(lent).view(dtype).view(shape)
