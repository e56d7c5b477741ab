"""Moving a store from one manifest to the next, so that a kill at any moment leaves a whole one."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatch
from functools import partial
from itertools import compress, islice
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from ccgr_data._runtime.files import remove_scratch_files
from ccgr_data._runtime.threads import read_ahead
from ccgr_data.catalog.keys import parse_key
from ccgr_data.errors import DataError, UsageError
from ccgr_data.ingest.builder import JOURNAL, Outcome, Receipt, read_receipt, shard_path
from ccgr_data.modalities import MODALITIES
from ccgr_data.modalities.base import Shape
from ccgr_data.store import Location, NoStoreError, Store
from ccgr_data.store.index import ROW, Rows, encode_index, rows_of
from ccgr_data.store.manifest import MANIFEST, Contents, Gap, Index, Manifest
from ccgr_data.store.reader import Reader

_PUBLISHED = f"{JOURNAL}/published"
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
    if MANIFEST not in present and present & {*MODALITIES} and location.size(_PUBLISHED):
        raise DataError(
            f"{location} has lost its {MANIFEST}, and ingest would overwrite its shards. "
            "Put the manifest back, or choose a new folder."
        )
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
            remove_scratch_files(location.folder)
        elif JOURNAL not in present:
            location.write(f"{JOURNAL}/started", b"ccgr ingest keeps its receipts here.\n")
        if store := existing_store(location):
            _settle(location, store.manifest)  # the last run may have been killed in the middle
            _restore_indexes(store)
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
            modalities[modality], rows = _merge(
                location, store, modality, changed, fields["version"]
            )
            own = {name: gap.key for name, gap in recorded.items() if gap.modality == modality}
            filled = np.isin([parse_key(key) if key else 0 for key in own.values()], rows["code"])
            for mended in compress(own, filled):
                del recorded[mended]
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
        location.write(_PUBLISHED, b"This root has had a manifest.\n")
        _settle(location, new)
    for modality, contents in new.modalities.items():
        for name in location.sizes(modality).keys() - {contents.index.path}:
            if name.endswith(".staged") or fnmatch(name, f"{modality}/index-*.parquet"):
                location.remove(name)


def _merge(
    location: Location, store: Store | None, modality: str, changed: Sequence[int], version: int
) -> tuple[Contents, Rows]:
    """Write the modality's index with the changed subjects' rows in place of the old ones."""
    shards = dict(store.shards.get(modality, {})) if store else {}
    stored = store.rows(modality) if store and shards else np.empty(0, ROW)
    rows = {subject: rows_of(stored, subject) for subject in shards}
    shapes = _stored_shapes(store, modality) if store and shards else {}
    for receipt in _receipts(location, modality, changed):
        if receipt is None:
            raise DataError(f"A new shard is not in {location}. Do all ranks see the same folder?")
        shards[receipt.shard.subject] = receipt.shard
        rows[receipt.shard.subject] = np.frombuffer(receipt.rows, ROW)
        shapes[receipt.shard.subject], codec = list(receipt.frame_shapes), receipt.codec
    merged = np.concatenate([rows[subject] for subject in sorted(shards)])
    all_shapes = [shape for subject in sorted(shapes) for shape in shapes[subject]]
    has_shapes = version > 1 and len(all_shapes) == len(merged)
    index, data = _index_file(modality, merged, all_shapes if has_shapes else None)
    location.write(index.path, data)
    in_order = tuple(shards[subject] for subject in sorted(shards))
    return Contents(codec=codec, index=index, shards=in_order), merged


def _stored_shapes(store: Store, modality: str) -> dict[int, list[Shape]]:
    """Each subject's frame shapes, where the index has them."""
    recorded = store.recorded_frame_shapes(modality)
    shapes = iter(recorded.to_list() if recorded else ())
    return {s.subject: list(islice(shapes, s.sequences)) for s in store.contents(modality).shards}


def _index_file(modality: str, rows: Rows, shapes: Sequence[Shape] | None) -> tuple[Index, bytes]:
    data = encode_index(rows, shapes)
    sha256 = hashlib.sha256(data).hexdigest()
    path = f"{modality}/index-{sha256[:16]}.parquet"  # a new name, so the old manifest's stays
    return Index(path=path, size=len(data), sha256=sha256, checksum=zlib.crc32(data)), data


def _receipts(
    location: Location, modality: str, subjects: Iterable[int]
) -> Iterator[Receipt | None]:
    return read_ahead(partial(read_receipt, Reader(location), modality), subjects, 16, 16)


def _settle(location: Location, manifest: Manifest) -> None:
    """Give the manifest's staged shards their usual names back."""
    modalities = {}
    for modality, contents in manifest.modalities.items():
        shards = []
        for shard in contents.shards:
            if (usual := shard_path(modality, shard.subject)) != shard.path:
                location.copy(shard.path, usual)
            shards.append(shard.model_copy(update={"path": usual}))
        modalities[modality] = contents.model_copy(update={"shards": tuple(shards)})
    if modalities != manifest.modalities:
        location.write(MANIFEST, manifest.model_copy(update={"modalities": modalities}).to_bytes())


def _restore_indexes(store: Store) -> None:
    """Write a deleted index again from the receipts."""
    for modality, contents in store.manifest.modalities.items():
        if store.location.size(contents.index.path) is None:
            rows = bytearray()
            shapes: list[Shape] = []
            for receipt in filter(
                None, _receipts(store.location, modality, store.shards[modality])
            ):
                rows += receipt.rows
                shapes += receipt.frame_shapes
            table = np.frombuffer(rows, ROW)
            index, data = _index_file(modality, table, None)
            if index != contents.index and len(shapes) == len(table):
                index, data = _index_file(modality, table, shapes)
            if index != contents.index:
                raise DataError(
                    f"{store.location}/{contents.index.path} is missing and cannot be restored. "
                    "Ingest into a new root."
                )
            store.location.write(index.path, data)
