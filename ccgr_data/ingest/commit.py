"""Moving a store from one manifest to the next, so that a kill at any moment leaves a whole one."""

import fnmatch
import hashlib
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from ccgr_data.catalog.keys import parse_key
from ccgr_data.catalog.modalities import MODALITIES, Modality
from ccgr_data.errors import DataError, UsageError
from ccgr_data.ingest.builder import JOURNAL, Outcome, read_receipt, shard_path
from ccgr_data.store import Location, NoStoreError, Store
from ccgr_data.store.index import ROW, Rows, encode_index, rows_of
from ccgr_data.store.manifest import MANIFEST, Contents, Gap, Index, Manifest
from ccgr_data.store.reader import Reader
from ccgr_data.threads import read_ahead

_STILL_EMPTY = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


def existing_store(location: Location) -> Store | None:
    try:
        return Store(location)
    except NoStoreError:
        return None


@contextmanager
def claimed(location: Location) -> Iterator[None]:
    """Take a root that is empty, a store or an unfinished store, and refuse any other."""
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
                raise UsageError(f"Another ingest is writing to {location}.") from None
        elif JOURNAL not in present:
            location.write(f"{JOURNAL}/started", b"ccgr ingest keeps its receipts here.\n")
        _settle(location)  # in case the last run was killed in the middle of it
        yield


def commit(
    location: Location, outcomes: Sequence[Outcome], gaps: Sequence[Gap], **fields: Any
) -> None:
    """Publish the changed shards, with new values for other `fields` of the manifest."""
    store = existing_store(location)
    old = store.manifest if store else None
    modalities = dict(old.modalities) if old else {}
    recorded = {(gap.source, gap.modality): gap for gap in (old.gaps if old else ())}
    for modality in MODALITIES:
        if changed := [o.subject for o in outcomes if o.changed and o.modality == modality]:
            modalities[modality], rows = _merge(location, store, modality, changed)
            own = {name: gap.key for name, gap in recorded.items() if gap.modality == modality}
            filled = np.isin([parse_key(key) if key else 0 for key in own.values()], rows["code"])
            for name in compress(own, filled):
                del recorded[name]
    if not modalities:
        return
    recorded |= {(gap.source, gap.modality): gap for gap in gaps}
    fields |= {
        "modalities": {name: modalities[name] for name in MODALITIES if name in modalities},
        "gaps": sorted(recorded.values(), key=lambda gap: gap.source),
    }
    new = Manifest(**(dict(old or {}) | fields))
    if new != old:
        location.write(MANIFEST, new.to_bytes())
        _settle(location)


def _merge(
    location: Location, store: Store | None, modality: Modality, changed: Sequence[int]
) -> tuple[Contents, Rows]:
    """Write the modality's index with the changed subjects' rows in place of the old ones."""
    shards = dict(store.shards.get(modality, {})) if store else {}
    stored = store.rows(modality) if store and shards else np.empty(0, ROW)
    rows = {subject: rows_of(stored, subject) for subject in shards}
    reader = Reader(location)
    for receipt in read_ahead(lambda s: read_receipt(reader, modality, s), changed, 16, 16):
        if receipt is None:
            raise DataError(f"A new shard is not in {location}. Do all ranks see the same folder?")
        shards[receipt.shard.subject] = receipt.shard
        rows[receipt.shard.subject] = np.frombuffer(receipt.rows, ROW)
    merged = np.concatenate([rows[subject] for subject in sorted(shards)])
    data = encode_index(merged)
    sha256 = hashlib.sha256(data).hexdigest()
    path = f"{modality}/index-{sha256[:16]}.parquet"  # a new name, so the old manifest's stays
    location.write(path, data)
    index = Index(path=path, size=len(data), sha256=sha256, checksum=zlib.crc32(data))
    return Contents(index=index, shards=tuple(shards[s] for s in sorted(shards))), merged


def _settle(location: Location) -> None:
    """Give staged shards their usual names back, and delete what the manifest has let go of."""
    if (store := existing_store(location)) is None:
        return
    modalities, spent = {}, []
    for modality, contents in store.manifest.modalities.items():
        shards = []
        for shard in contents.shards:
            if shard.path == shard_path(modality, shard.subject, staged=True):
                spent.append(shard.path)
                shard = shard.model_copy(update={"path": shard_path(modality, shard.subject)})
                location.copy(spent[-1], shard.path)
            shards.append(shard)
        modalities[modality] = Contents(index=contents.index, shards=tuple(shards))
        indexes = fnmatch.filter(location.sizes(modality), f"{modality}/index-*.parquet")
        spent += set(indexes) - {contents.index.path}
    if modalities != store.manifest.modalities:
        manifest = store.manifest.model_copy(update={"modalities": modalities})
        location.write(MANIFEST, manifest.to_bytes())
    for name in spent:
        location.remove(name)
