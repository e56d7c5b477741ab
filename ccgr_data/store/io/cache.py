"""The disk cache: a sparse mirror of each remote file, named by its SHA-256.

A hole or a torn write fails its checksum like any other bad read and is fetched again, so readers
need no locks and there is no bookkeeping to damage. A mirror's time of change is its last use.

A full cache makes room from the mirrors that have been unused longest, but never from those in
use. Under uniform sampling of more than fits, evicting those would gain no hits and cost writes.
"""

import errno
import os
import shutil
import struct
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from platformdirs import user_cache_path
from pydantic import ByteSize, TypeAdapter, ValidationError

from ccgr_data._runtime.files import user_path
from ccgr_data._runtime.processes import PerProcess
from ccgr_data.errors import UsageError
from ccgr_data.store.format.manifest import File
from ccgr_data.store.io.local import BINARY
from ccgr_data.store.io.ranges import Range

_BLOCK = 4096
# Others write too, so a process looks again after this share of the room or this many seconds.
_SHARE = 1 / 128
_SECONDS = 2.0
# In seconds, how often a mirror in use is marked so, and how long another job's mark holds.
_MARK_EVERY = 60
_IDLE_AFTER = 3600

# So that no thread measures the folder while another has a write pending. A fork may copy one held.
_writing = PerProcess(Lock)


def cache_home() -> Path:
    default = user_cache_path("ccgr-data", appauthor=False)
    return user_path(os.environ.get("CCGR_CACHE") or default)


class _Mirror(NamedTuple):
    last_use: float
    size: int
    path: Path


class Cache:
    """A folder of mirrors with a cap: bytes, a size like `"50GB"`, or half of the free disk."""

    def __init__(
        self, folder: str | os.PathLike[str] | None = None, cap: int | str | None = None
    ) -> None:
        self.folder = user_path(folder or cache_home()).resolve()
        cap = os.environ.get("CCGR_CACHE_SIZE") or None if cap is None else cap
        try:
            self._cap = None if cap is None else int(TypeAdapter(ByteSize).validate_python(cap))
        except ValidationError:
            raise UsageError(f"A cache size is bytes or text like '50GB'; got {cap!r}.") from None
        #: Writes that found no room.
        self.refusals = 0
        self._room = self._evictable = self._allowance = self._good_until = 0.0
        self._spender = 0
        self._opened = time.time()
        #: When we last marked each of our mirrors as used, by its SHA-256.
        self._marked: dict[str, float] = {}

    def mirrors(self) -> list[Path]:
        return list(self.folder.glob("[0-9a-f]" * 64 + ".mirror"))

    def used(self) -> int:
        return sum(mirror.size for mirror in self._measure())

    def cap(self, used: int) -> int:
        if self._cap is not None:
            return self._cap
        existing = next(path for path in (self.folder, *self.folder.parents) if path.exists())
        return (shutil.disk_usage(existing).free + used) // 2

    def clear(self) -> None:
        for mirror in self.mirrors():
            mirror.unlink(missing_ok=True)

    def write(self, part: Range, body: bytes) -> None:
        """Keep the bytes if there is room. A full or read-only disk is not an error."""
        with _writing.get(), suppress(OSError):
            path = self.mirror(part.file)
            if self._make_room(size := len(body) + 2 * _BLOCK):
                self._allowance -= size
                self._room -= size
                with os.fdopen(self._open(path), "r+b") as mirror:
                    _allow_holes(mirror.fileno())
                    mirror.seek(part.start)
                    mirror.write(body)
                return
        self.refusals += 1

    @contextmanager
    def claim(self, ranges: Sequence[Range]) -> Iterator[Sequence[Range]]:
        """Yield the ranges that no other thread or process is fetching, and hold them meanwhile.

        This only saves transfers. Where the locks do not exist, every range is yielded.
        """
        locks = None
        if sys.platform == "linux":
            with suppress(OSError):
                locks = self._open(f"{self.folder}/claims")
        if locks is None:
            yield ranges
            return
        try:
            # Each file gets its own 64 GiB stretch of the one, empty, lock file.
            yield [
                part
                for part in ranges
                if _lock_range(locks, (int(part.file.sha256[:6], 16) << 36) + part.start, part.size)
            ]
        finally:
            _lock_range(locks, 0, 0, release=True)  # closing is not enough if a fork copied it
            os.close(locks)

    def mirror(self, file: File) -> str:
        """The path of a file's mirror, which now counts as in use."""
        path, now = f"{self.folder}/{file.sha256}.mirror", time.time()
        if now > self._marked.get(file.sha256, 0) + _MARK_EVERY:
            self._marked[file.sha256] = now
            with suppress(OSError):
                os.utime(path)
        return path

    def protect(self, files: Iterable[File]) -> None:
        """Never evict these files' mirrors, which are going to be read."""
        for file in files:
            self._marked.setdefault(file.sha256, 0)

    def has_room(self, size: int) -> bool:
        with _writing.get(), suppress(OSError):
            return self._make_room(size)
        return False

    def _open(self, path: str) -> int:
        flags = os.O_RDWR | os.O_CREAT | BINARY
        try:
            return os.open(path, flags, 0o600)
        except FileNotFoundError:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            return os.open(path, flags, 0o600)

    def _make_room(self, size: int) -> bool:
        # A worker must not spend the allowance that it inherits.
        stale = self._spender != os.getpid() or time.monotonic() > self._good_until
        if stale or self._allowance < size <= self._room + self._evictable:
            mirrors = self._measure()
            cap = self.cap(used := sum(mirror.size for mirror in mirrors))
            self._room = cap - used
            idle = sorted(filter(self._is_idle, mirrors))
            self._evictable = sum(mirror.size for mirror in idle)
            if self._room < size <= self._room + self._evictable:
                self._evict(idle, size + cap * _SHARE)
            self._allowance = max(size, self._room * _SHARE)
            self._spender, self._good_until = os.getpid(), time.monotonic() + _SECONDS
        return size <= self._room

    def _evict(self, mirrors: list[_Mirror], room: float) -> None:
        for mirror in mirrors:
            if self._room >= room:
                return
            self._evictable -= mirror.size
            with suppress(PermissionError):  # Windows keeps a file that is open
                mirror.path.unlink(missing_ok=True)
                self._room += mirror.size

    def _is_idle(self, mirror: _Mirror) -> bool:
        """Whether it is not ours, and no job that runs beside us has used it lately."""
        since = max(self._opened, time.time() - _IDLE_AFTER)
        return mirror.last_use < since and mirror.path.stem not in self._marked

    def _measure(self) -> list[_Mirror]:
        found = []
        for path in self.mirrors():
            with suppress(FileNotFoundError):
                stat = path.stat()
                found.append(_Mirror(stat.st_mtime, _size_on_disk(path, stat), path))
        return found


if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    _FSCTL_SET_SPARSE = 0x900C4

    def _allow_holes(descriptor: int) -> None:
        """Unless a file is marked, NTFS fills it with zeros up to each write."""
        handle, returned = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor)), wintypes.DWORD()
        ctypes.windll.kernel32.DeviceIoControl(
            handle, _FSCTL_SET_SPARSE, None, 0, None, 0, ctypes.byref(returned), None
        )

    def _size_on_disk(path: Path, stat: os.stat_result) -> int:
        high = wintypes.DWORD()
        low = ctypes.windll.kernel32.GetCompressedFileSizeW(str(path), ctypes.byref(high))
        return stat.st_size if low == -1 else (high.value << 32) + low % 2**32
else:

    def _allow_holes(descriptor: int) -> None:
        """Every file may have them here."""

    def _size_on_disk(path: Path, stat: os.stat_result) -> int:
        return stat.st_blocks * 512


def _lock_range(descriptor: int, start: int, size: int, *, release: bool = False) -> bool:
    """False if someone else holds the bytes. Linux's OFD locks exclude threads too."""
    if sys.platform == "linux":
        import fcntl

        kind = fcntl.F_UNLCK if release else fcntl.F_WRLCK
        try:
            fcntl.fcntl(
                descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, 0, start, size, 0)
            )
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True
