"""Moving a store from one manifest to the next, so that a kill at any moment leaves a whole one."""

import hashlib
import secrets
import zlib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from ccgr_data._runtime.threads import read_ahead
from ccgr_data.errors import DataError
from ccgr_data.ingest.write import names
from ccgr_data.keys import KeySpace
from ccgr_data.store import Location, NoStoreError, Store
from ccgr_data.store.format.index import codes_of, encode_index
from ccgr_data.store.format.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    Index,
    Manifest,
    Shard,
    parse_manifest,
)

PUBLISHED = f"{names.JOURNAL}/published"
_DRAFT = f"{names.JOURNAL}/manifest-"


def existing_store(location: Location) -> Store | None:
    try:
        return Store(location)
    except NoStoreError:
        return None


def current_manifest(location: Location) -> Manifest | None:
    data = location.read(MANIFEST)
    return None if data is None else parse_manifest(data, f"{location}/{MANIFEST}")


def taken_over(location: Location) -> DataError:
    return DataError(
        f"Another ingest or derive took over {location} while this one was running. "
        "The store is whole. Run this one again when that has ended."
    )


def publish(location: Location, old: Manifest | None, new: Manifest) -> Manifest:
    """Replace the manifest with `new` in today's format, provided that it is still `old`.

    This is a compare-and-swap that needs no conditional write. Each writer leaves a draft, deletes
    all other drafts, compares, and then has the server move its draft into place. If two writers
    overlap, one deletes the other's draft, so that writer's move fails however late it arrives.
    """
    new = new.model_copy(update={"version": FORMAT_VERSION})
    draft = f"{_DRAFT}{secrets.token_hex(8)}.json"
    location.write(draft, new.to_bytes())
    remove_all(location, (n for n in location.sizes(names.JOURNAL) if _is_rival(n, draft)))
    if current_manifest(location) != old:
        location.remove(draft)
        raise taken_over(location)
    try:
        location.move(draft, MANIFEST)
    except DataError:
        if location.size(draft) is not None:
            raise
    if current_manifest(location) != new:
        raise taken_over(location)
    location.write(PUBLISHED, b"This root has had a manifest.\n")
    return new


def commit(location: Location, old: Manifest | None, new: Manifest) -> None:
    """Publish `new` if it differs from `old`, and delete the files that can no longer be named."""
    if old is None or new.model_copy(update={"version": old.version}) != old:
        if location.folder:
            new = _rename_first_shards(location, old, new)
        published = publish(location, old, new)
        final = unstage(location, published)
        remove_all(location, (_paths(old) | _paths(published)) - _paths(final))
    # Listed before the manifest is read, so that no listed file is for a later manifest.
    listed = {modality: location.sizes(modality) for modality in new.modalities}
    current = current_manifest(location)
    for modality, contents in current.modalities.items() if current else ():
        slots = names.slots(contents)
        remove_all(location, (n for n in listed.get(modality, ()) if names.is_obsolete(n, slots)))


def unstage(location: Location, manifest: Manifest) -> Manifest:
    """Give the manifest's staged shards their plain names, now that those are free."""
    plain = {}
    for modality, shard in _staged(manifest):
        path = names.plain_shard_path(modality, shard.number)
        # If the staged file has gone, `repair` sees what the plain one holds.
        if location.size(shard.path) is not None:
            if not location.folder:
                continue
            location.copy(shard.path, path)
        plain[shard.path] = path
    return publish(location, manifest, _with_paths(manifest, plain)) if plain else manifest


def write_index(
    location: Location, keys: KeySpace, modality: str, tables: Sequence[pa.Table], old: Index | None
) -> Index:
    """Join parts of an index, and write it."""
    table = pa.concat_tables(tables).unify_dictionaries().combine_chunks()
    data = encode_index(table.take(np.argsort(codes_of(table, keys), kind="stable")))
    sha256 = hashlib.sha256(data).hexdigest()
    path = names.new_index_path(location, modality, sha256, old)
    location.write(path, data)
    return Index(path=path, size=len(data), sha256=sha256, checksum=zlib.crc32(data))


def remove_all(location: Location, paths: Iterable[str]) -> None:
    for _ in read_ahead(location.remove, sorted(paths), 1 if location.folder else 8, 8):
        pass


def _is_rival(name: str, draft: str) -> bool:
    return name.startswith(_DRAFT) and name != draft


def _rename_first_shards(location: Location, old: Manifest | None, new: Manifest) -> Manifest:
    """A shard that replaces none can take its plain name at once, which saves copying it."""
    taken, plain = _paths(old), {}
    for modality, shard in _staged(new):
        path = names.plain_shard_path(modality, shard.number)
        if taken.isdisjoint((path, shard.path)):
            location.move(shard.path, path)
            plain[shard.path] = path
    return _with_paths(new, plain)


def _staged(manifest: Manifest) -> list[tuple[str, Shard]]:
    return [
        (modality, shard)
        for modality, contents in manifest.modalities.items()
        for shard in contents.shards
        if shard.path.endswith(names.STAGED)
    ]


def _paths(manifest: Manifest | None) -> set[str]:
    every = manifest.modalities.values() if manifest else ()
    return {file.path for contents in every for file in names.slots(contents).values()}


def _with_paths(manifest: Manifest, renamed: Mapping[str, str]) -> Manifest:
    modalities = {}
    for modality, contents in manifest.modalities.items():
        shards = (
            s.model_copy(update={"path": renamed.get(s.path, s.path)}) for s in contents.shards
        )
        modalities[modality] = contents.model_copy(update={"shards": tuple(shards)})
    return manifest.model_copy(update={"modalities": modalities})
