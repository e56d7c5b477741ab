"""Bringing one shard up to date, without touching any file that the manifest names."""

from collections.abc import Callable, Container, Iterable, Iterator
from itertools import chain
from threading import Lock
from typing import NamedTuple, cast

import numpy as np
from zlib_ng.zlib_ng import crc32

from ccgr_data._runtime.threads import stop_if_abandoned
from ccgr_data.catalog.keys import format_key
from ccgr_data.errors import LostError
from ccgr_data.ingest.write import names
from ccgr_data.ingest.write.receipts import Receipt, read_receipt, receipt_path
from ccgr_data.modalities.base import Array, Modality
from ccgr_data.sources.faults import LeftOut, gap, lost
from ccgr_data.store import Location, Store
from ccgr_data.store.format.codecs import Codec, Member
from ccgr_data.store.format.frame_shapes import frame_shape_of
from ccgr_data.store.format.index import ROW, Rows, rows_of
from ccgr_data.store.format.limits import check_limits
from ccgr_data.store.format.manifest import Shard
from ccgr_data.store.format.members import (
    content_checksum,
    decode_array,
    encode_array,
    header_size,
    is_video,
)
from ccgr_data.store.format.shards import Encoded, write_shard
from ccgr_data.store.io.reader import Reader

_DIFFERS = "differs from the stored sequence, which was kept. To overwrite that, give --replace"


class Offered(NamedTuple):
    """A sequence from a source."""

    sequence: Encoded
    source: str  #: its name in messages


class ShardJob(NamedTuple):
    """What a source has for one shard."""

    modality: Modality
    subject: int
    stamp: str  #: changes whenever the sequences may have
    size: int  #: its share of the progress bar
    #: Reads the sequences, in code order, and notes those that it cannot read.
    read: Callable[[LeftOut], Iterable[Offered]]
    #: Codes of stored sequences to leave out of the shard.
    discard: Container[int] = ()


class Outcome(NamedTuple):
    modality: str
    subject: int
    shard: Shard | None  #: the new shard, if it differs from the stored one
    left_out: LeftOut
    overwritten: tuple[int, ...] = ()  #: the codes of stored sequences that have new contents


def encode(code: int, array: Array, codec: Codec) -> Encoded:
    array = np.ascontiguousarray(array)
    member = encode_array(array, codec)
    check_limits(size=len(member))  # noise grows when compressed
    head = codec.head(member, 256)
    checksum = crc32(array.reshape(-1).view(np.uint8).data, crc32(head[: header_size(head)]))
    return Encoded(code, len(array), array.shape[1:], member, checksum)


def stored_sequence(store: Store, modality: str, row: np.void, member: Member) -> Encoded:
    shape = frame_shape_of(store.modalities[modality], member, store.codec(modality))
    checksums = int(row["content_checksum"]), int(row["state_checksum"])
    return Encoded(int(row["code"]), int(row["frames"]), shape, member, *checksums)


class Builder:
    """Builds shards, on any number of threads, for the store as it was when the run began.

    Stored sequences are kept. With `replace`, a source's differing sequence overwrites its stored
    one. With `from_scratch`, a shard holds the source's sequences alone.
    """

    def __init__(
        self,
        location: Location,
        store: Store | None,
        codec: Codec,
        *,
        replace: bool = False,
        from_scratch: bool = False,
    ) -> None:
        self._location, self._store, self._codec = location, store, codec
        self._replace, self._from_scratch = replace, from_scratch
        self._reader = Reader(location)
        self._lock = Lock()
        self._indexes: dict[str, Rows] = {}

    def finished(self, job: ShardJob) -> Outcome | None:
        """The outcome, if an earlier run did this job and its shard is still there."""
        name, location, old = job.modality.name, self._location, self._old_shard(job)
        receipt = read_receipt(self._reader, name, job.subject)
        wanted = (job.stamp, self._codec.name)
        if not (receipt and receipt.has_rows and (receipt.stamp, receipt.codec) == wanted):
            return None
        shard, nothing = receipt.shard, LeftOut([], [])
        if names.may_replace(shard.path, old):
            if location.size(shard.path) == shard.size:
                return Outcome(name, job.subject, shard, nothing, receipt.overwritten)
            plain = names.plain_shard_path(name, job.subject)
            if location.folder and old is None and location.sha256(plain) == shard.sha256:
                # The run was killed between renaming its shards and publishing them.
                return Outcome(name, job.subject, shard.model_copy(update={"path": plain}), nothing)
        is_stored = old and old.sha256 == shard.sha256 and location.size(old.path) == old.size
        # From scratch, the job is done again even if its result is already in the store.
        return (
            Outcome(name, job.subject, None, nothing)
            if is_stored and not self._from_scratch
            else None
        )

    def build(self, job: ShardJob) -> Outcome:
        name, location, old = job.modality.name, self._location, self._old_shard(job)
        left, overwritten = LeftOut([], []), list[int]()
        sequences = self._merged(job, left, overwritten)
        if (first := next(sequences, None)) is None:
            return Outcome(name, job.subject, None, left)
        path = names.new_shard_path(location, name, job.subject, old)
        with location.writing(path) as file:
            rows, shapes, size, sha256 = write_shard(
                file, name, self._codec, chain([first], sequences)
            )
        shard = Shard(path=path, size=size, sha256=sha256, subject=job.subject, sequences=len(rows))
        # If the stored file is damaged, the same bytes replace it like any new shard.
        if old and sha256 == old.sha256 == location.sha256(old.path):
            location.remove(path)
            shard = old
        receipt = Receipt(
            stamp="" if left.faults or left.ignored else job.stamp,
            replaces=old.sha256 if old else None,
            shard=shard,
            rows=rows.tobytes(),
            codec=self._codec.name,
            frame_shapes=tuple(shapes),
            overwritten=tuple(overwritten),
        )
        location.write(receipt_path(name, job.subject), receipt.model_dump_json().encode())
        return Outcome(name, job.subject, None if shard is old else shard, left, tuple(overwritten))

    def stored_rows(self, modality: str, subject: int) -> Rows:
        """The rows that a new shard starts from."""
        if self._store is None or self._from_scratch or modality not in self._store.shards:
            return np.zeros(0, ROW)
        with self._lock:
            if modality not in self._indexes:
                self._indexes[modality] = self._store.rows(modality)
        return rows_of(self._indexes[modality], subject)

    def _old_shard(self, job: ShardJob) -> Shard | None:
        shards = self._store.shards.get(job.modality.name, {}) if self._store else {}
        return shards.get(job.subject)

    def _merged(self, job: ShardJob, left: LeftOut, overwritten: list[int]) -> Iterator[Encoded]:
        """The source's sequences together with the stored ones. No readable one is dropped."""
        rows, at = self.stored_rows(job.modality.name, job.subject), 0
        codes = rows["code"].tolist()
        for offered in chain(job.read(left), [None]):
            stop_if_abandoned()
            while at < len(codes) and (offered is None or codes[at] < offered.sequence.code):
                if codes[at] not in job.discard:
                    if stored := self._read_stored(job, rows[at : at + 1]):
                        yield stored
                    else:
                        left.faults.append(lost(job.modality.name, format_key(codes[at])))
                at += 1
            if offered and at < len(codes) and codes[at] == offered.sequence.code:
                yield self._choose(job, offered, rows[at : at + 1], left, overwritten)
                at += 1
            elif offered:
                yield offered.sequence

    def _choose(
        self, job: ShardJob, offered: Offered, row: Rows, left: LeftOut, overwritten: list[int]
    ) -> Encoded:
        """Between a source's sequence and the stored one with the same key."""
        new = offered.sequence
        # Equal contents keep their state checksum, so that saved loader states still load.
        unchanged = new._replace(state_checksum=int(row["state_checksum"][0]))
        if (len(new.member), crc32(new.member)) == (row["size"][0], row["checksum"][0]):
            return unchanged
        if (stored := self._read_stored(job, row)) is None:
            if new.content_checksum == row["content_checksum"][0]:
                return unchanged
        elif self._same_contents(job.modality, new, stored):
            return stored
        elif not self._replace:
            left.faults.append(
                gap(offered.source, _DIFFERS, job.modality.name, format_key(new.code))
            )
            return stored
        overwritten.append(new.code)
        return new

    def _same_contents(self, modality: Modality, new: Encoded, stored: Encoded) -> bool:
        """Two versions of a compressor may give different bytes for one array."""
        if self._replace or is_video(new.member) or is_video(stored.member):
            return new.content_checksum == content_checksum(stored.member, self._codec)
        arrays = [decode_array(modality, one.member, self._codec) for one in (new, stored)]
        return np.array_equal(arrays[0], arrays[1], equal_nan=True)

    def _read_stored(self, job: ShardJob, row: Rows) -> Encoded | None:
        """None if its bytes are lost."""
        store = cast(Store, self._store)  # it has rows
        try:
            [member] = store.read(job.modality.name, row)
        except LostError:
            return None
        return stored_sequence(store, job.modality.name, row[0], member)
