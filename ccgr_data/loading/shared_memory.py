"""Shared memory for the batches that a DataLoader worker sends out.

Making and freeing its pages costs several times as much as decoding a batch. So on Linux a worker
keeps its files in memory, and fills one again once no process uses the batch that was in it.

The kernel tells it when. Each batch opens its file anew and locks it, and torch passes that same
open file from process to process. The lock ends when the last of them lets go.
"""

import ctypes
import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import Lock
from typing import BinaryIO

import torch
from torch.multiprocessing import get_sharing_strategy

from ccgr_data._runtime.private import shared_storage, storage_on_file
from ccgr_data._runtime.processes import PerProcess

_MOST_FILES = 32
_MOST_BYTES = 2**29
_MAPPED_BY_A_READ = 2**16


def shared_bytes(size: int, capacity: int) -> torch.Tensor:
    """`size` uninitialised bytes, which may be those of an earlier call with this `capacity`."""
    data = torch.empty(0, dtype=torch.uint8)
    if get_sharing_strategy() == "file_descriptor":
        # Other systems cannot reuse memory this way, and a sandbox may forbid it.
        with suppress(OSError), _files.get().lend(capacity) as file:
            return _map_pages(data.set_(storage_on_file(file.fileno(), size)))
    return data.set_(shared_storage(size))


def memory_file() -> int:
    """A new file that exists only in memory. Conda's Python has no `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
    if create is None or (descriptor := int(create(b"ccgr", 1))) < 0:  # 1 is MFD_CLOEXEC
        raise OSError("memfd_create is not available")
    return descriptor


def _map_pages(data: torch.Tensor) -> torch.Tensor:
    """Read a byte here and there. A read maps the pages around it, and a write only its own."""
    data.numpy()[::_MAPPED_BY_A_READ].max()
    return data


class _Files:
    def __init__(self) -> None:
        #: Descriptors with their files' sizes, the most recently lent first.
        self._kept: list[tuple[int, int]] = []
        self._lock = Lock()

    def lend(self, capacity: int) -> BinaryIO:
        """A file that nothing else uses, newly opened and locked."""
        with self._lock:
            for place, (kept, size) in enumerate(self._kept):
                if size == capacity:
                    with suppress(BlockingIOError):
                        lent = _open_locked(kept, capacity)
                        self._kept.insert(0, self._kept.pop(place))
                        return lent
            self._kept.insert(0, (new := memory_file(), capacity))
            try:
                return _open_locked(new, capacity)
            finally:
                self._forget_oldest()

    def _forget_oldest(self) -> None:
        most = min(_MOST_FILES, os.sysconf("SC_OPEN_MAX") // 16)
        while len(self._kept) > most or sum(size for _, size in self._kept) > _MOST_BYTES:
            os.close(self._kept.pop()[0])


def _open_locked(descriptor: int, size: int) -> BinaryIO:
    """Raises BlockingIOError while the file is still open from an earlier call."""
    import fcntl

    with ExitStack() as on_failure:
        file = on_failure.enter_context(Path(f"/proc/self/fd/{descriptor}").open("r+b", 0))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        file.truncate(size)
        on_failure.pop_all()
    return file


_files = PerProcess(_Files)
