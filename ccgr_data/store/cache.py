"""The disk cache: a sparse mirror of each remote file, named by its SHA-256.

A hole or a torn write fails its checksum like any other bad read and is fetched again, so readers
need no locks and there is no bookkeeping to damage. A full cache admits nothing more: under
uniform sampling, evicting would only cost writes.
"""

import errno
import os
import shutil
import struct
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock

from platformdirs import user_cache_path
from pydantic import ByteSize, TypeAdapter, ValidationError

from ccgr_data._runtime.files import user_path
from ccgr_data._runtime.processes import PerProcess
from ccgr_data.errors import UsageError
from ccgr_data.store.manifest import File
from ccgr_data.store.ranges import BINARY, Range

_BLOCK = 4096
# Others write too, so a process looks again after this share of the room or this many seconds.
_SHARE = 1 / 128
_SECONDS = 2.0

# So that no thread measures the folder while another has a write pending. A fork may copy one held.
_writing = PerProcess(Lock)


def cache_home() -> Path:
    default = user_cache_path("ccgr-data", appauthor=False)
    return user_path(os.environ.get("CCGR_CACHE") or default)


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
        self._room = self._allowance = self._good_until = 0.0
        self._spender = 0

    def mirrors(self) -> list[Path]:
        return list(self.folder.glob("[0-9a-f]" * 64 + ".mirror"))

    def used(self) -> int:
        total = 0
        for mirror in self.mirrors():
            with suppress(FileNotFoundError):
                stat = mirror.stat()
                total += stat.st_size if sys.platform == "win32" else stat.st_blocks * 512
        return total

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
            if self._admit(len(body) + 2 * _BLOCK):
                with os.fdopen(self._open(self.mirror(part.file)), "r+b") as mirror:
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
                if _lock(locks, (int(part.file.sha256[:6], 16) << 36) + part.start, part.size)
            ]
        finally:
            _lock(locks, 0, 0, release=True)  # closing is not enough if a fork copied it
            os.close(locks)

    def mirror(self, file: File) -> str:
        return f"{self.folder}/{file.sha256}.mirror"

    def _open(self, path: str) -> int:
        flags = os.O_RDWR | os.O_CREAT | BINARY
        try:
            return os.open(path, flags, 0o600)
        except FileNotFoundError:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            return os.open(path, flags, 0o600)

    def _admit(self, size: int) -> bool:
        # A worker must not spend the allowance that it inherits.
        stale = self._spender != os.getpid() or time.monotonic() > self._good_until
        if stale or self._allowance < size <= self._room:
            used = self.used()
            self._room = self.cap(used) - used
            self._allowance = max(size, self._room * _SHARE)
            self._spender, self._good_until = os.getpid(), time.monotonic() + _SECONDS
        if size > self._room:
            return False
        self._allowance -= size
        self._room -= size
        return True


def _lock(descriptor: int, start: int, size: int, *, release: bool = False) -> bool:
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
