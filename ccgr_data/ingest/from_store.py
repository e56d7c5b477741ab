"""Another store as a source: one job for each of its shards."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from ccgr_data._runtime.files import AnyPath
from ccgr_data._runtime.ranks import Rank
from ccgr_data.catalog.keys import CELLS, format_key, parse_key
from ccgr_data.errors import DataError, LostError, UsageError
from ccgr_data.ingest.listing import Survey
from ccgr_data.ingest.write.shards import Offered, ShardJob, encode, stored_sequence
from ccgr_data.modalities import Modality
from ccgr_data.sources.faults import LeftOut, gap
from ccgr_data.store import Location, Store
from ccgr_data.store.format.codecs import Codec, Member
from ccgr_data.store.format.index import Rows, rows_of
from ccgr_data.store.format.limits import MAX_METADATA_BYTES
from ccgr_data.store.format.manifest import MANIFEST, Gap
from ccgr_data.store.format.members import decode_array, is_video
from ccgr_data.store.format.shards import Encoded

_BYTES_A_READ = 2**24


def as_store(source: AnyPath | Location, storage_options: Mapping[str, Any] | None) -> Store | None:
    """The source, if it is a store. A URL must be one."""
    location = source if isinstance(source, Location) else Location(source, storage_options)
    if location.folder and location is not source:
        try:  # a download may have a manifest.json of its own
            with (location.folder / MANIFEST).open("rb") as file:
                if b'"ccgr-data"' not in file.read(MAX_METADATA_BYTES):
                    return None
        except OSError:
            return None
    if not location.folder and location.read(MANIFEST) is None:
        raise UsageError(
            f"There is no store at {location}, and only a store can be a remote source. "
            "Download folders and archives first."
        )
    return Store(location)


class StoreSource:
    """This rank's share of a store's shards. The store is only read."""

    def __init__(self, store: Store, rank: Rank) -> None:
        if store.manifest.unknown:
            raise UsageError(
                f"This release cannot read {min(store.manifest.unknown)} in {store.location}, so "
                "a copy would lack it. Upgrade ccgr-data."
            )
        self._store, self._rank = store, rank
        self._rows = {name: store.rows(name) for name in store.shards}
        self.manifest = store.manifest
        shards = [shard for each in store.shards.values() for shard in each.values()]
        self.survey = Survey(
            files=len(shards),
            size=sum(shard.size for shard in shards),
            codes=store.codes(),
            modalities=set(store.shards),
            synthetic={store.synthetic},
            faults=[],
            ignored=0,
            ignored_files=[],
        )
        self.size = sum(shard.sequences for shard in shards if self._is_mine(shard.subject))

    def modalities(self, store: Store | None) -> dict[str, Modality]:
        for name, contents in store.manifest.modalities.items() if store else ():
            ours = self.manifest.modalities.get(name)
            if ours and ours.derived != contents.derived:
                raise UsageError(
                    f"Both stores have a modality {name}, but they were made in different ways. "
                    f"Remove one with `ccgr derive {name} ROOT --remove`, or name a new root."
                )
        return dict(self._store.modalities)

    def jobs(
        self, modalities: Mapping[str, Modality], codec: Codec, advance: Callable[[int], None]
    ) -> Iterator[ShardJob]:
        for name, shards in self._store.shards.items():
            for subject in filter(self._is_mine, shards):
                rows = rows_of(self._rows[name], subject)
                stamp = f"{shards[subject].sha256} {crc32(rows['state_checksum'].tobytes())}"
                read = partial(self._read, name, rows, codec, advance)
                yield ShardJob(modalities[name], subject, stamp, len(rows), read)

    def without_copy(self, lost: Sequence[Gap]) -> list[Gap]:
        """This rank's lost sequences that the source does not have."""
        return [
            sequence
            for sequence in lost
            if self._is_mine((code := parse_key(str(sequence.key))) // CELLS)
            and not self._has(str(sequence.modality), code)
        ]

    def _has(self, modality: str, code: int) -> bool:
        return (
            modality in self._rows and code in rows_of(self._rows[modality], code // CELLS)["code"]
        )

    def _is_mine(self, subject: int) -> bool:
        return subject % self._rank.world_size == self._rank.rank

    def _read(
        self, name: str, rows: Rows, codec: Codec, advance: Callable[[int], None], left: LeftOut
    ) -> Iterator[Offered]:
        starts = np.flatnonzero(np.diff(rows["offset"] // _BYTES_A_READ)) + 1
        for part in np.split(rows, starts):
            for row, member in zip(part, self._members(name, part), strict=True):
                advance(1)
                code = int(row["code"])
                try:
                    if member is None:
                        raise DataError("is missing or damaged in the source store")
                    yield Offered(self._recompressed(name, row, member, codec), format_key(code))
                except DataError as error:
                    left.faults.append(gap(format_key(code), str(error), name, format_key(code)))

    def _members(self, name: str, rows: Rows) -> Sequence[Member | None]:
        """None for a member that is lost. A network fault is raised."""
        try:
            return list(self._store.read(name, rows, bridge=True))
        except LostError:
            if len(rows) == 1:
                return [None]
        return [self._members(name, rows[at : at + 1])[0] for at in range(len(rows))]

    def _recompressed(self, name: str, row: np.void, member: Member, codec: Codec) -> Encoded:
        store = self._store
        if is_video(member):
            return stored_sequence(store, name, row, member)._replace(
                content_checksum=crc32(member)
            )
        array = decode_array(store.modalities[name], member, store.codec(name))
        sequence = encode(int(row["code"]), array, codec)
        return sequence._replace(state_checksum=int(row["state_checksum"]))
