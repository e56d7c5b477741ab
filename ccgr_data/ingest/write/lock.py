"""Taking a root for one writer at a time: a file lock in a folder, and a lease elsewhere.

A lease is a small file that its holder rewrites every few seconds. Another writer watches the file:
a change shows a living holder, and a long silence a dead one. No two clocks are ever compared.

The lease only saves wasted work. The store's safety rests on `names` and `commit.publish`, which
hold even when two writers both believe that they have it.
"""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from filelock import FileLock, Timeout

from ccgr_data._runtime.files import remove_scratch_files
from ccgr_data._runtime.progress import stderr
from ccgr_data.errors import DataError, UsageError
from ccgr_data.ingest.write.commit import PUBLISHED, existing_store, taken_over
from ccgr_data.ingest.write.names import DATA_FILE, JOURNAL
from ccgr_data.store import Location
from ccgr_data.store.format.manifest import MANIFEST
from ccgr_data.store.uploads import abort_uploads

LEASE = f"{JOURNAL}/lease"
#: Seconds between a holder's writes, and seconds of silence after which another may take over.
RENEWAL, EXPIRY = 2.0, 30.0

_STILL_EMPTY = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


@contextmanager
def locked(location: Location) -> Iterator[Location]:
    """Take a root that is empty, a store or an unfinished store. Yields the root to write to."""
    if location.folder and location.folder.is_file():
        raise UsageError(f"{location} is a file. Choose a new or empty folder.")
    present = location.sizes("").keys() - _STILL_EMPTY
    if present and JOURNAL not in present and not existing_store(location):
        raise UsageError(
            f"{location} is not a store and is not empty (it has {min(present)!r}). "
            "Choose a new or empty folder."
        )
    with ExitStack() as stack:
        if location.folder:
            (location.folder / JOURNAL).mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(location.folder / JOURNAL / "lock", timeout=0))
            except Timeout:
                raise _busy(location) from None
            remove_scratch_files(location.folder)
        else:
            if JOURNAL not in present:  # marks the root as ours even when the lease has gone
                location.write(f"{JOURNAL}/started", b"ccgr ingest keeps its receipts here.\n")
            location = stack.enter_context(_leased(location))
        if location.is_s3:
            abort_uploads(location.fs, location.path(""), lambda n: bool(DATA_FILE.fullmatch(n)))
        if present - {JOURNAL} and not location.size(MANIFEST) and location.size(PUBLISHED):
            raise DataError(
                f"{location} has lost its {MANIFEST}, and ingest would overwrite its shards. "
                "Put the manifest back, or choose a new folder."
            )
        yield location


def _busy(location: Location) -> UsageError:
    return UsageError(
        f"Another ingest or derive is writing to {location}. Run this one when it has ended."
    )


@contextmanager
def _leased(location: Location) -> Iterator[Location]:
    """Hold the lease. Yields a root that refuses writes once the lease is lost."""
    lease, finished = _Lease(location), threading.Event()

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
            if lease.is_ours():
                location.remove(LEASE)


class _Lease:
    """Uses no conditional writes: S3 servers differ on whether and how they take them."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._holder, self._writes = secrets.token_hex(16).encode(), 0
        self._renewed = 0.0
        self._lock = threading.Lock()

    def acquire(self) -> None:
        if (found := self._location.read(LEASE)) is not None:
            stderr.print(f"Waiting up to {EXPIRY:.0f} s to see whether another ingest still runs.")
            deadline = time.monotonic() + EXPIRY
            while (now := self._location.read(LEASE)) == found and time.monotonic() < deadline:
                time.sleep(RENEWAL / 4)
            if now not in (None, found):
                raise _busy(self._location)
        if not self._write():
            raise _busy(self._location)

    def renew(self) -> None:
        with self._lock:
            if not (self.is_ours() and self._write()):
                self._renewed = 0.0
                raise taken_over(self._location)

    def check(self) -> None:
        """Raise if the lease has passed to another writer."""
        # The wall clock, because a monotonic one stands still while a laptop sleeps.
        if not 0 <= time.time() - self._renewed < EXPIRY / 3:
            self.renew()

    def is_ours(self) -> bool:
        return (self._location.read(LEASE) or b"").startswith(self._holder)

    def _write(self) -> bool:
        started, self._writes = time.time(), self._writes + 1
        self._location.write(LEASE, b"%s %d\n" % (self._holder, self._writes))
        if not self.is_ours():
            return False
        self._renewed = started
        return True
