"""Taking a root for one ingest at a time."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from filelock import FileLock, Timeout

from ccgr_data._runtime.files import remove_scratch_files
from ccgr_data.errors import DataError, UsageError
from ccgr_data.ingest.lease import busy, leased
from ccgr_data.ingest.receipts import JOURNAL
from ccgr_data.ingest.write.commit import PUBLISHED, existing_store
from ccgr_data.modalities import MODALITIES
from ccgr_data.store import Location
from ccgr_data.store.format.manifest import MANIFEST
from ccgr_data.store.uploads import abort_uploads

_STILL_EMPTY = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}
_OUR_FILES = re.compile(rf"{MANIFEST}|{re.escape(JOURNAL)}/.+|({'|'.join(MODALITIES)})/[^/]+")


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
                raise busy(location) from None
            remove_scratch_files(location.folder)
        else:
            if JOURNAL not in present:  # marks the root as ours even when the lease has gone
                location.write(f"{JOURNAL}/started", b"ccgr ingest keeps its receipts here.\n")
            location = stack.enter_context(leased(location, f"{JOURNAL}/lease"))
        if location.is_s3:
            abort_uploads(location.fs, location.path(""), lambda n: bool(_OUR_FILES.fullmatch(n)))
        if present & {*MODALITIES} and not location.size(MANIFEST) and location.size(PUBLISHED):
            raise DataError(
                f"{location} has lost its {MANIFEST}, and ingest would overwrite its shards. "
                "Put the manifest back, or choose a new folder."
            )
        yield location
