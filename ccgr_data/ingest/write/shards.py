"""Bringing one shard up to date, without touching what the manifest names."""

from collections.abc import Callable, Iterator
from itertools import chain
from threading import Lock
from typing import NamedTuple
from zlib import crc32

from ccgr_data._runtime.threads import stop_if_abandoned
from ccgr_data.errors import LostError
from ccgr_data.ingest.receipts import Receipt, read_receipt, receipt_path, shard_path
from ccgr_data.ingest.source.convert import convert_copies, same_contents
from ccgr_data.ingest.source.faults import LeftOut, gap, lost
from ccgr_data.ingest.source.listing import ShardFiles
from ccgr_data.store import Location, Store
from ccgr_data.store.format.codecs import Codec
from ccgr_data.store.format.index import Rows, rows_of
from ccgr_data.store.format.manifest import Shard
from ccgr_data.store.format.shards import Encoded, write_shard
from ccgr_data.store.frame_shapes import frame_shape_of
from ccgr_data.store.io.reader import Reader

_DIFFERS = "differs from the stored sequence, which was kept. To overwrite that, give --replace"


class Outcome(NamedTuple):
    modality: str
    subject: int
    changed: bool
    left_out: LeftOut


class Builder:
    """Builds shards, on any number of threads, for the store that was there at the start."""

    def __init__(
        self,
        location: Location,
        store: Store | None,
        codec: Codec,
        advance: Callable[[int], None],
        *,
        replace: bool,
    ) -> None:
        self._location, self._store, self._codec = location, store, codec
        self._advance, self._replace = advance, replace
        self._reader = Reader(location)
        self._lock = Lock()
        self._indexes: dict[str, Rows] = {}

    def build(self, given: ShardFiles) -> Outcome:
        modality, subject = given.modality, given.subject
        old = self._store.shards.get(modality, {}).get(subject) if self._store else None
        replaces = old.sha256 if old else None
        left = LeftOut([], [])
        receipt = read_receipt(self._reader, modality, subject)
        if receipt and (receipt.stamp, receipt.codec) == (given.stamp, self._codec.name):
            is_new = receipt.shard.sha256 != replaces
            made = old if old and not is_new else receipt.shard
            in_step = not is_new or receipt.replaces == replaces
            if in_step and self._location.size(made.path) == made.size:
                self._advance(given.size)
                return Outcome(modality, subject, is_new, left)
        if receipt:
            self._location.remove(receipt_path(modality, subject))

        path = shard_path(modality, subject, staged=old is not None)
        sequences = self._sequences(given, left)
        if (first := next(sequences, None)) is None:
            return Outcome(modality, subject, False, left)
        with self._location.writing(path) as file:
            rows, shapes, size, sha256 = write_shard(
                file, modality, self._codec, chain([first], sequences)
            )
        if old and sha256 == replaces:  # the same bytes, which also mend a damaged copy
            self._location.move(path, old.path)
            path = old.path
        receipt = Receipt(
            stamp="" if left.faults or left.ignored else given.stamp,
            replaces=replaces,
            shard=Shard(path=path, size=size, sha256=sha256, subject=subject, sequences=len(rows)),
            rows=rows.tobytes(),
            codec=self._codec.name,
            frame_shapes=tuple(shapes),
        )
        self._location.write(receipt_path(modality, subject), receipt.model_dump_json().encode())
        return Outcome(modality, subject, sha256 != replaces, left)

    def _sequences(self, given: ShardFiles, left: LeftOut) -> Iterator[Encoded]:
        """The source's sequences together with the stored ones: no readable one is dropped."""
        store, modality, rows = self._store, given.modality, self._stored_rows(given)
        for code in sorted(given.files.keys() | rows.keys()):
            stop_if_abandoned()
            files, row = given.files.get(code, []), rows.get(code)
            new = convert_copies(modality, self._codec, code, files, left)
            self._advance(sum(file.entry.size for file in files))
            if new and (row is None or self._replace or _is_stored_as(new, row)):
                yield new
            elif row is not None and store and (stored := self._read_stored(store, modality, row)):
                if new and not same_contents(modality, self._codec, new, stored):
                    left.faults.append(gap(files[0].entry.name, _DIFFERS, modality, code))
                yield stored
            elif new:
                yield new
            elif row is not None:
                left.faults.append(lost(modality, code))

    def _stored_rows(self, given: ShardFiles) -> dict[int, Rows]:
        """The shard's rows in the store, each on its own, by code."""
        if self._store is None or given.modality not in self._store.shards:
            return {}
        with self._lock:
            if given.modality not in self._indexes:
                self._indexes[given.modality] = self._store.rows(given.modality)
        rows = rows_of(self._indexes[given.modality], given.subject)
        return {code: rows[at : at + 1] for at, code in enumerate(rows["code"].tolist())}

    def _read_stored(self, store: Store, modality: str, row: Rows) -> Encoded | None:
        """None if its bytes are lost."""
        try:
            [member] = store.read(modality, row)
        except LostError:
            return None
        shape = frame_shape_of(modality, member, self._codec)
        return Encoded(int(row["code"][0]), int(row["frames"][0]), shape, member)


def _is_stored_as(new: Encoded, row: Rows) -> bool:
    """Whether the index shows the same bytes, which saves reading them."""
    return (len(new.member), crc32(new.member)) == (row["size"][0], row["checksum"][0])
