"""Bringing a manifest back in step with its files, before anything is added.

A run may have been killed between two manifests, an index may have been deleted, and a shard may
have been overwritten. A whole shard describes itself, so its part of the index can be read from it.
"""

import json
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from ccgr_data.errors import DataError
from ccgr_data.ingest.write.commit import existing_store, publish, unstage, write_index
from ccgr_data.ingest.write.receipts import IndexedShard, read_receipts, receipt_path
from ccgr_data.keys import KeySpace
from ccgr_data.modalities import Modality
from ccgr_data.sources.faults import lost
from ccgr_data.store import Location, Store
from ccgr_data.store.format.codecs import Codec
from ccgr_data.store.format.frame_shapes import frame_shape_of
from ccgr_data.store.format.index import codes_of, with_inputs
from ccgr_data.store.format.limits import check_limits
from ccgr_data.store.format.manifest import Contents, Shard, SkippedFile
from ccgr_data.store.format.shards import Encoded, write_shard

_NO_SUCH_INPUT = 2  # as a checksum, where 0 and 1 have meanings of their own


def repair(location: Location) -> list[SkippedFile]:
    """Repair the store, if there is one. Returns the sequences that its shards no longer hold."""
    if (store := existing_store(location)) is None:
        return []
    store = Store(location, manifest=unstage(location, store.manifest))
    gone: list[SkippedFile] = []
    store = _publish(store, {name: _repaired(store, name, gone) for name in store.shards})
    _publish(store, {name: _with_inputs(store, name) for name in store.shards})
    return gone


def read_shard(
    location: Location, keys: KeySpace, modality: Modality, codec: Codec, shard: Shard
) -> IndexedShard | None:
    """What the shard's file holds now. None unless it is exactly as ingest writes one."""
    if location.size(shard.path) is None:
        return None
    with location.local_copy(shard.path) as path, Path(os.devnull).open("wb") as nowhere:
        try:
            sequences = _sequences(path, keys, modality, codec)
            table, size, sha256 = write_shard(nowhere, keys, modality.name, codec, sequences)
        except (tarfile.TarError, DataError, ValueError, LookupError, TypeError):
            return None
        if not len(table) or sha256 != Location(path.parent).sha256(path.name):
            return None
    facts = {"size": size, "sha256": sha256, "sequences": len(table)}
    return IndexedShard(shard.model_copy(update=facts), table)


def without_shards(store: Store, modality: str, numbers: list[int]) -> pa.Table:
    """A modality's index, less the rows of these shards."""
    table = store.table(modality)
    return table.filter(~np.isin(store.shard_of(codes_of(table, store.keys)), numbers))


def _publish(store: Store, modalities: dict[str, Contents]) -> Store:
    if modalities == (old := store.manifest).modalities:
        return store
    new = publish(store.location, old, old.model_copy(update={"modalities": modalities}))
    return Store(store.location, manifest=new)


def _repaired(store: Store, modality: str, gone: list[SkippedFile]) -> Contents:
    location, contents = store.location, store.contents(modality)
    listed, sizes = store.shards[modality], location.sizes(modality)
    # Other bytes of the same size are damage. With another size, the file may be a whole shard.
    resized = [s for s in listed.values() if sizes.get(s.path, 0) not in (0, s.size)]
    found = {s.number: one for s in resized if (one := _read_whole(store, modality, s))}
    if contents.index.path not in sizes:
        others = [shard for number, shard in listed.items() if number not in found]
        tables = [_with_unknown_inputs(t, contents) for t in _restored(store, modality, others)]
    elif found:
        tables = [without_shards(store, modality, list(found))]
        before = store.by_shard(store.indexed_rows(modality))
        for number, (_, table) in found.items():
            codes = np.setdiff1d(before[number]["code"], codes_of(table, store.keys))
            gone += [lost(modality, store.keys.format(code)) for code in codes.tolist()]
            location.remove(receipt_path(modality, number))
    else:
        return contents
    tables += [indexed.table for indexed in found.values()]
    index = write_index(location, store.keys, modality, tables, contents.index)
    shards = tuple(found[number].shard if number in found else s for number, s in listed.items())
    return contents.model_copy(update={"index": index, "shards": shards})


def _restored(store: Store, modality: str, shards: list[Shard]) -> list[pa.Table]:
    """The shards' parts of an index that has been deleted."""
    tables = []
    receipts = read_receipts(store.location, modality, [shard.number for shard in shards])
    for shard, receipt in zip(shards, receipts, strict=True):
        found = (receipt and receipt.indexed(shard)) or _read_whole(store, modality, shard)
        if not found or found.shard != shard:
            raise DataError(
                f"{store.location}/{store.contents(modality).index.path} is missing, and cannot be "
                f"restored because {shard.path} is missing or damaged too. Ingest into a new root."
            )
        tables.append(found.table)
    return tables


def _with_unknown_inputs(table: pa.Table, contents: Contents) -> pa.Table:
    """Format 3's shards do not say what their results were made from, so those are outdated."""
    if not (contents.derived and contents.derived.inputs and table["inputs"].null_count):
        return table
    shape = len(table), len(contents.derived.inputs)
    return with_inputs(table, np.full(shape, _NO_SUCH_INPUT, np.uint32))


def _read_whole(store: Store, modality: str, shard: Shard) -> IndexedShard | None:
    kind, codec = store.modalities[modality], store.codec(modality)
    found = read_shard(store.location, store.keys, kind, codec, shard)
    is_its_own = found and (store.shard_of(codes_of(found.table, store.keys)) == shard.number).all()
    return found if is_its_own else None


def _with_inputs(store: Store, modality: str) -> Contents:
    """Record the inputs of results that have none recorded, before this run may replace them."""
    contents = store.contents(modality)
    if not contents.derived or not contents.derived.inputs:
        return contents
    recorded, now = store.inputs(modality)
    if not now[recorded == 0].any():
        return contents
    table = with_inputs(store.table(modality), np.where(recorded, recorded, now))
    index = write_index(store.location, store.keys, modality, [table], contents.index)
    return contents.model_copy(update={"index": index})


def _sequences(path: Path, keys: KeySpace, modality: Modality, codec: Codec) -> Iterator[Encoded]:
    with tarfile.open(path, "r:", encoding="utf-8") as tar:
        about = {}
        for member in tar:
            check_limits(size=member.size)
            data = file.read() if (file := tar.extractfile(member)) else b""
            key, _, field = member.name.partition(".")
            if field == "json":
                about = json.loads(data)
                continue
            shape, inputs = frame_shape_of(modality, data, codec), tuple(about.get("inputs", ()))
            yield Encoded(keys.parse(unquote(key)), about["frames"], shape, data, inputs=inputs)
