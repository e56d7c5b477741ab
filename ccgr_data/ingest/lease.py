"""A lock on a remote root, which ends by itself if its holder is killed.

The holder rewrites a small file every few seconds. Whoever finds that file watches it: a change
shows a living holder, and a long silence a dead one. No two machines' clocks are ever compared.
"""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ccgr_data._runtime.progress import stderr
from ccgr_data.errors import DataError, UsageError
from ccgr_data.store import Location

#: Seconds between a holder's writes, and of the silence after which another may take over.
RENEWAL, EXPIRY = 2.0, 30.0

_CHANGED_MEANWHILE, _NOT_IMPLEMENTED = (404, 409, 412), 501


def busy(location: Location) -> UsageError:
    return UsageError(f"Another ingest is writing to {location}. Run this one when it has ended.")


@contextmanager
def leased(location: Location, name: str) -> Iterator[Location]:
    """Hold the lease in file `name`. Yields the root, which writes only while the lease lasts."""
    lease, finished = _Lease(location, name), threading.Event()

    def keep() -> None:
        while not finished.wait(RENEWAL):
            with suppress(DataError):  # `check` tries again before anything is written
                lease.renew()

    lease.acquire()
    keeper = threading.Thread(target=keep, name="ccgr-lease", daemon=True)
    keeper.start()
    try:
        yield location.guarded(lease.check)
    finally:
        finished.set()
        keeper.join()
        with suppress(DataError):  # it expires by itself
            lease.check()
            location.remove(name)


class _Lease:
    def __init__(self, location: Location, name: str) -> None:
        self._location, self._name = location, name
        self._holder, self._writes = secrets.token_hex(16), 0
        self._text: bytes | None = None  # what the file should hold
        self._renewed = 0.0
        self._lock = threading.Lock()

    def acquire(self) -> None:
        if (found := self._read()) is not None:
            stderr.print(f"Waiting up to {EXPIRY:.0f} s to see whether another ingest still runs.")
            deadline = time.monotonic() + EXPIRY
            while (now := self._read()) == found and time.monotonic() < deadline:
                time.sleep(RENEWAL / 4)
            if now not in (None, found):
                raise busy(self._location)
            self._text = now
        if not self._write():
            raise busy(self._location)

    def renew(self) -> None:
        with self._lock:
            if not self._write():
                self._renewed = 0.0
                raise DataError(
                    f"Another ingest took over {self._location} while this one was suspended or "
                    "out of reach. Run this one again when that has ended."
                )

    def check(self) -> None:
        """Raise if the lease may have passed to another."""
        # The wall clock, because a monotonic one stands still while a laptop sleeps.
        if not 0 <= time.time() - self._renewed < EXPIRY / 3:
            self.renew()

    def _read(self) -> bytes | None:
        with self._location.reaching(self._name) as path, suppress(FileNotFoundError):
            self._location.fs.invalidate_cache()
            return self._location.fs.cat_file(path)
        return None

    def _write(self) -> bool:
        """Write a new text, provided that the file still holds the last one."""
        started, text = time.time(), f"{self._holder} {self._writes}\n".encode()
        # The condition comes first, so that a change after the comparison makes the write fail.
        condition = self._condition()
        if self._read() == self._text:
            self._put(text, condition)
        # Reading it back also settles a write whose answer was lost.
        if self._read() != text:
            return False
        self._text, self._renewed, self._writes = text, started, self._writes + 1
        return True

    def _condition(self) -> dict[str, str]:
        """What makes S3 refuse a write if the file has changed. Others have no such thing."""
        if not self._location.is_s3:
            return {}
        with self._location.reaching(self._name) as path, suppress(FileNotFoundError):
            if self._text is not None:
                return {"IfMatch": self._location.fs.info(path, refresh=True)["ETag"]}
        return {"IfNoneMatch": "*"}

    def _put(self, text: bytes, condition: dict[str, str]) -> None:
        if not condition:
            self._location.write(self._name, text)
            return
        with self._location.reaching(self._name) as path:
            try:
                self._location.fs.pipe_file(path, text, **condition)
            except OSError as error:
                answer = getattr(error.__cause__, "response", {}).get("ResponseMetadata", {})
                if (status := answer.get("HTTPStatusCode")) == _NOT_IMPLEMENTED:
                    self._put(text, {})
                elif status not in _CHANGED_MEANWHILE:
                    raise
