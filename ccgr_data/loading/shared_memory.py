"""Shared memory for the batches that a DataLoader worker sends out.

Making and freeing its pages costs several times as much as decoding a batch. So on Linux a worker
keeps its files in memory, and fills one again once no process uses the batch that was in it.

The kernel keeps that count. Each batch opens its file anew and locks it, and torch passes that same
open file from process to process. The lock ends when the last of them lets go.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path
from threading import Lock

import torch
from torch.multiprocessing import get_sharing_strategy

from ccgr_data._runtime.private import shared_storage, storage_on_file
from ccgr_data._runtime.processes import PerProcess

_MOST_FILES = 32
_MOST_BYTES = 2**29
_FAULT_AROUND = 2**16  # what Linux maps when one byte is read; a write maps only its own page


def shared_bytes(size: int, capacity: int) -> torch.Tensor:
    """`size` uninitialised bytes, which may be those of an earlier call with this `capacity`."""
    if sys.platform != "linux" or get_sharing_strategy() != "file_descriptor":
        return torch.empty(0, dtype=torch.uint8).set_(shared_storage(size))
    descriptor = _files.get().lend(capacity)
    try:
        data = torch.empty(0, dtype=torch.uint8).set_(storage_on_file(descriptor, size))
    finally:
        os.close(descriptor)  # torch has its own copy
    data.numpy()[::_FAULT_AROUND].max()
    return data


class _Files:
    def __init__(self) -> None:
        #: Descriptors with their files' sizes, the most recently lent first.
        self._kept: list[tuple[int, int]] = []
        self._lock = Lock()

    def lend(self, capacity: int) -> int:
        """A new descriptor, which holds the lock on a file that nothing else uses."""
        with self._lock:
            for place, (kept, size) in enumerate(self._kept):
                if size == capacity:
                    with suppress(BlockingIOError):
                        lent = _open_locked(kept)
                        self._kept.insert(0, self._kept.pop(place))
                        return lent
            self._kept.insert(0, (new := _new_file(capacity), capacity))
            lent = _open_locked(new)
            while (
                len(self._kept) > _MOST_FILES or sum(size for _, size in self._kept) > _MOST_BYTES
            ):
                os.close(self._kept.pop()[0])
            return lent


_files = PerProcess(_Files)

if sys.platform == "linux":
    import fcntl

    def _new_file(size: int) -> int:
        descriptor = os.memfd_create("ccgr-batch")
        os.ftruncate(descriptor, size)
        return descriptor

    def _open_locked(descriptor: int) -> int:
        """Raises BlockingIOError while the file is still open from an earlier call."""
        with Path(f"/proc/self/fd/{descriptor}").open("r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return os.dup(file.fileno())
