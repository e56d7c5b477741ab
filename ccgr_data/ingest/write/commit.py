"""Moving a store from one manifest to the next, so that a kill at any moment leaves a whole one."""

import hashlib
import zlib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from itertools import islice
from typing import TypedDict

import numpy as np

from ccgr_data.catalog.keys import Codes, parse_key
from ccgr_data.catalog.subjects import Person
from ccgr_data.errors import DataError
from ccgr_data.ingest.leftovers import packed_codes
from ccgr_data.ingest.receipts import JOURNAL, IndexedShard, read_receipts, shard_path
from ccgr_data.ingest.write.shards import Outcome
from ccgr_data.modalities import MODALITIES
from ccgr_data.store import Location, NoStoreError, Store
from ccgr_data.store.format.index import encode_index, rows_of
from ccgr_data.store.format.manifest import MANIFEST, Contents, Gap, Index, Manifest, Origin

PUBLISHED = f"{JOURNAL}/published"


class Facts(TypedDict):
    """The manifest's fields that do not follow from the shards."""

    version: int
    origin: Origin
    mini: bool | None
    people: Mapping[int, Person]
    gallery: Sequence[str]


def existing_store(location: Location) -> Store | None:
    try:
        return Store(location)
    except NoStoreError:
        return None


def commit(
    location: Location, outcomes: Sequence[Outcome], gaps: Sequence[Gap], codec: str, facts: Facts
) -> None:
    """Publish the changed shards, the facts and any new gaps."""
    store = existing_store(location)
    old = store.manifest if store else None
    modalities = dict(old.modalities) if old else {}
    old_gaps = list(old.gaps) if old else []
    for modality in MODALITIES:
        changed = [o.subject for o in outcomes if o.changed and o.modality == modality]
        if not changed:
            continue
        shards = stored_shards(store, modality) if store and modality in modalities else {}
        for receipt in read_receipts(location, modality, changed):
            if receipt is None:
                raise DataError(
                    f"A new shard is not in {location}. Do all ranks see the same folder?"
                )
            shards[receipt.shard.subject] = receipt.indexed()
        modalities[modality] = write_index(location, modality, codec, shards, facts["version"])
        codes = np.concatenate([shards[subject].rows["code"] for subject in sorted(changed)])
        old_gaps = [gap for gap in old_gaps if not _is_filled(gap, modality, codes)]
    if not modalities:
        return
    distinct = {(gap.source, gap.modality): gap for gap in (*old_gaps, *gaps)}
    new = Manifest.model_validate(
        {
            **facts,
            "modalities": {name: modalities[name] for name in MODALITIES if name in modalities},
            "gaps": sorted(distinct.values(), key=lambda gap: gap.source),
            "unknown": old.unknown if old else {},
        }
    )
    if new != old:
        location.write(MANIFEST, new.to_bytes())
        location.write(PUBLISHED, b"This root has had a manifest.\n")
        unstage(location, new)
    for modality, contents in new.modalities.items():
        for name in location.sizes(modality).keys() - {contents.index.path}:
            if name.endswith(".staged") or fnmatch(name, f"{modality}/index-*.parquet"):
                location.remove(name)


def stored_shards(store: Store, modality: str) -> dict[int, IndexedShard]:
    """A modality's index, cut up by subject."""
    rows, recorded = store.rows(modality), store.recorded_frame_shapes(modality)
    shapes = iter(recorded.to_list() if recorded else ())
    return {
        subject: IndexedShard(shard, rows_of(rows, subject), list(islice(shapes, shard.sequences)))
        for subject, shard in store.shards[modality].items()
    }


def write_index(
    location: Location, modality: str, codec: str, shards: Mapping[int, IndexedShard], version: int
) -> Contents:
    in_order = [shards[subject] for subject in sorted(shards)]
    rows = np.concatenate([indexed.rows for indexed in in_order])
    shapes = [shape for indexed in in_order for shape in indexed.frame_shapes]
    data = encode_index(rows, shapes if version > 1 and len(shapes) == len(rows) else None)
    sha256 = hashlib.sha256(data).hexdigest()
    path = f"{modality}/index-{sha256[:16]}.parquet"  # a new name, so the old manifest's stays
    location.write(path, data)
    index = Index(path=path, size=len(data), sha256=sha256, checksum=zlib.crc32(data))
    return Contents(codec=codec, index=index, shards=tuple(indexed.shard for indexed in in_order))


def unstage(location: Location, manifest: Manifest) -> None:
    """Give the manifest's staged shards their usual names back."""
    modalities = {}
    for modality, contents in manifest.modalities.items():
        shards = []
        for shard in contents.shards:
            usual = shard_path(modality, shard.subject)
            # Where the staged file has gone, `repair` sees what the usual one holds.
            if usual != shard.path and location.size(shard.path) is not None:
                location.copy(shard.path, usual)
            shards.append(shard.model_copy(update={"path": usual}))
        modalities[modality] = contents.model_copy(update={"shards": tuple(shards)})
    if modalities != manifest.modalities:
        location.write(MANIFEST, manifest.model_copy(update={"modalities": modalities}).to_bytes())


def _is_filled(gap: Gap, modality: str, codes: Codes) -> bool:
    """Whether these sorted codes hold what the gap stood for."""
    if gap.key:
        missing = range(code := parse_key(gap.key), code + 1)
    else:
        missing = packed_codes(gap.source.split("/"))
    first, stop = codes.searchsorted(np.array([missing.start, missing.stop], codes.dtype))
    return gap.modality in (None, modality) and bool(first < stop)
