"""Bringing a manifest back in step with its files, before anything is added.

A run may have been killed between two manifests, an index may have been deleted, and runs of an
earlier release may have overwritten each other's shards. A whole shard describes itself, so its
index rows can be read from it again.
"""

import json
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ccgr_data.catalog.keys import CELLS, format_key, parse_key
from ccgr_data.errors import DataError
from ccgr_data.ingest.write.commit import (
    existing_store,
    publish,
    stored_shards,
    unstage,
    write_index,
)
from ccgr_data.ingest.write.receipts import IndexedShard, read_receipts, receipt_path
from ccgr_data.modalities import Modality
from ccgr_data.sources.faults import lost
from ccgr_data.store import Location, Store
from ccgr_data.store.format.codecs import Codec
from ccgr_data.store.format.frame_shapes import frame_shape_of
from ccgr_data.store.format.limits import check_limits
from ccgr_data.store.format.manifest import Contents, Gap, Shard
from ccgr_data.store.format.shards import Encoded, write_shard


def repair(location: Location) -> list[Gap]:
    """Repair the store, if there is one. Returns the sequences that its shards no longer hold."""
    if (store := existing_store(location)) is None:
        return []
    if unstage(location, store.manifest) != store.manifest:
        store = Store(location)
    gone: list[Gap] = []
    old = store.manifest
    modalities = {modality: _repaired(store, modality, gone) for modality in store.shards}
    if modalities != old.modalities:
        publish(location, old, old.model_copy(update={"modalities": modalities}))
    return gone


def read_shard(
    location: Location, modality: Modality, codec: Codec, shard: Shard
) -> IndexedShard | None:
    """What the shard's file holds now. None unless it is exactly as ingest writes one."""
    if location.size(shard.path) is None:
        return None
    with location.local_copy(shard.path) as path, Path(os.devnull).open("wb") as nowhere:
        try:
            written = write_shard(nowhere, modality.name, codec, _sequences(path, modality, codec))
        except (tarfile.TarError, DataError, ValueError, LookupError, TypeError):
            return None
        sha256 = Location(path.parent).sha256(path.name)
    subjects = set((written.rows["code"] // CELLS).tolist())
    if sha256 != written.sha256 or subjects != {shard.subject}:
        return None
    facts = {"size": written.size, "sha256": written.sha256, "sequences": len(written.rows)}
    return IndexedShard(shard.model_copy(update=facts), written.rows, written.frame_shapes)


def _repaired(store: Store, modality: str, gone: list[Gap]) -> Contents:
    location, contents = store.location, store.contents(modality)
    listed, sizes = store.shards[modality], location.sizes(modality)
    has_index = contents.index.path in sizes
    # The shards that may be another run's, each with the hash that its receipt gives.
    suspects = {
        s: "" for s, shard in listed.items() if sizes.get(shard.path, 0) not in (0, shard.size)
    }
    shards: dict[int, IndexedShard] = {}
    # Before format 3, a late upload could overwrite a remote store's shard.
    if not has_index or (store.manifest.version < 3 and not location.folder):
        receipts = read_receipts(location, modality, listed)
        for shard, receipt in zip(listed.values(), receipts, strict=True):
            if receipt and (indexed := receipt.indexed(shard)):
                shards[shard.subject] = indexed
            elif receipt and shard.sha256 not in (receipt.shard.sha256, receipt.replaces):
                suspects[shard.subject] = receipt.shard.sha256
    if has_index and not suspects:
        return contents
    if has_index:
        shards = stored_shards(store, modality)
    for subject in sorted(suspects.keys() | (listed.keys() - shards.keys())):
        shard = listed[subject]
        found = read_shard(location, store.modalities[modality], store.codec(modality), shard)
        # Other bytes of the same size are damage, unless a receipt vouches for them.
        vouched = (shard.sha256, suspects.get(subject))
        if found and (found.shard.size != shard.size or found.shard.sha256 in vouched):
            if subject not in shards:
                shards[subject] = found
            elif found.shard != shard:
                codes = np.setdiff1d(shards[subject].rows["code"], found.rows["code"])
                gone += [lost(modality, format_key(code)) for code in codes.tolist()]
                location.remove(receipt_path(modality, subject))
                shards[subject] = found
        elif subject not in shards:
            raise DataError(
                f"{location}/{contents.index.path} is missing, and cannot be restored because "
                f"{shard.path} is missing or damaged too. Ingest into a new root."
            )
    if has_index and tuple(shards[subject].shard for subject in listed) == contents.shards:
        return contents
    index, in_order = write_index(location, modality, shards, contents.index)
    return contents.model_copy(update={"index": index, "shards": in_order})


def _sequences(path: Path, modality: Modality, codec: Codec) -> Iterator[Encoded]:
    with tarfile.open(path, "r:") as tar:
        frames = 0
        for member in tar:
            check_limits(size=member.size)
            data = file.read() if (file := tar.extractfile(member)) else b""
            key, _, field = member.name.partition(".")
            if field == "json":
                frames = json.loads(data)["frames"]
            else:
                yield Encoded(parse_key(key), frames, frame_shape_of(modality, data, codec), data)
