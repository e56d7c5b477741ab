"""Range reads from an fsspec filesystem that has no coroutines."""

from contextlib import suppress
from queue import LifoQueue

from fsspec import AbstractFileSystem

#: Servers such as FTP's and SSH's allow few connections from one client.
MOST_CONNECTIONS = 8

_WRAPPING = {"fo", "fs", "target_protocol"}  # options of archives and of fsspec's own caches


class BlockingReader:
    """Few such filesystems are thread-safe, so each read has an instance of one to itself."""

    def __init__(self, fs: AbstractFileSystem) -> None:
        self._fs = fs
        #: None stands for an instance that has not been needed yet.
        self._idle: LifoQueue[AbstractFileSystem | None] = LifoQueue()
        for _ in range(MOST_CONNECTIONS - 1 if _copies_are_independent(fs) else 0):
            self._idle.put(None)
        self._idle.put(fs)

    def read(self, path: str, start: int, stop: int) -> bytes:
        while (fs := self._idle.get() or self._connect()) is None:
            pass
        try:
            # fsspec's own cat_file opens the file with 5 MB of read-ahead.
            buffered = type(fs).cat_file is AbstractFileSystem.cat_file
            return fs.cat_file(
                path, start=start, end=stop, **{"cache_type": "none"} if buffered else {}
            )
        finally:
            self._idle.put(fs)

    def _connect(self) -> AbstractFileSystem | None:
        with suppress(Exception):  # the server may allow no more, and then those that exist will do
            options = {**self._fs.storage_options, "skip_instance_cache": True}
            return type(self._fs)(*self._fs.storage_args, **options)
        return None


def _copies_are_independent(fs: AbstractFileSystem) -> bool:
    """Not if they would share another filesystem, or an object such as an open connection."""
    values = (*fs.storage_args, *fs.storage_options.values())
    plain = all(isinstance(value, str | int | float | None) for value in values)
    return plain and _WRAPPING.isdisjoint(fs.storage_options)
