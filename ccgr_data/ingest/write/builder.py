"""Bringing one shard up to date, without touching any file that the manifest names."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from ccgr_data._runtime.threads import stop_if_abandoned
from ccgr_data.ingest.write import names
from ccgr_data.ingest.write.receipts import Receipt, read_receipt, receipt_path
from ccgr_data.ingest.write.stored import StoredSequence, StoredSequences
from ccgr_data.keys import KeySpace
from ccgr_data.modalities.base import Array, Modality
from ccgr_data.sources.faults import LeftOut, gap, lost
from ccgr_data.store import Location, Store
from ccgr_data.store.format.codecs import Codec
from ccgr_data.store.format.index import encode_index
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
    number: int
    stamp: str  #: changes whenever the sequences may have
    size: int  #: its share of the progress bar
    #: Reads the sequences, in code order, and notes those that it cannot read.
    read: Callable[[LeftOut], Iterable[Offered]]
    #: Whether an earlier run's shard with the same stamp will do.
    may_resume: bool = True


class Outcome(NamedTuple):
    modality: str
    number: int
    shard: Shard | None  #: the new shard, if it differs from the stored one
    left_out: LeftOut
    is_empty: bool = False  #: true if the stored shard held only outdated results


def encode(code: int, array: Array, codec: Codec) -> Encoded:
    array = np.ascontiguousarray(array)
    member = encode_array(array, codec)
    check_limits(size=len(member))  # noise grows when compressed
    head = codec.head(member, 256)
    checksum = crc32(array.reshape(-1).view(np.uint8).data, crc32(head[: header_size(head)]))
    return Encoded(code, len(array), array.shape[1:], member, checksum)


class Builder:
    """Builds shards, on any number of threads, for the store as it was when the run began.

    Stored sequences are kept. With `replace`, a source's differing sequence overwrites its stored
    one.
    """

    def __init__(
        self, location: Location, store: Store | None, keys: KeySpace, codec: Codec, replace: bool
    ) -> None:
        self._location, self._store, self._keys = location, store, keys
        self._codec, self._replace = codec, replace
        self._reader, self._stored = Reader(location), StoredSequences(store) if store else None

    def unpublished(self, job: ShardJob) -> Receipt | None:
        """The receipt, if this same command built the job's shard and then did not finish."""
        receipt = self._receipt(job)
        return receipt if receipt and self._is_unpublished(job, receipt) else None

    def finished(self, job: ShardJob) -> Outcome | None:
        """The outcome, if an earlier run did this job and its shard is still there."""
        name, location, old = job.modality.name, self._location, self._old_shard(job)
        if not (receipt := self._receipt(job)):
            return None
        shard, nothing = receipt.shard, LeftOut([], [])
        if self._is_unpublished(job, receipt):
            return Outcome(name, job.number, shard, nothing)
        if old and old.sha256 == shard.sha256 and location.size(old.path) == old.size:
            return Outcome(name, job.number, None, nothing)
        return None

    def build(self, job: ShardJob) -> Outcome:
        name, location, old = job.modality.name, self._location, self._old_shard(job)
        left = LeftOut([], [])
        sequences = self._merged(job, left)
        if (first := next(sequences, None)) is None:
            return Outcome(name, job.number, None, left, is_empty=bool(old) and not any(left))
        path = names.new_shard_path(location, name, job.number, old)
        with location.writing(path) as file:
            table, size, sha256 = write_shard(
                file, self._keys, name, self._codec, chain([first], sequences)
            )
        shard = Shard(path=path, size=size, sha256=sha256, number=job.number, sequences=len(table))
        # If the stored file is damaged, the same bytes replace it like any new shard.
        if old and sha256 == old.sha256 == location.sha256(old.path):
            location.remove(path)
            shard = old
        receipt = Receipt(
            stamp="" if any(left) else job.stamp,
            replace=self._replace,
            codec=self._codec.name,
            shard=shard,
            index=encode_index(table),
        )
        location.write(receipt_path(name, job.number), receipt.model_dump_json().encode())
        return Outcome(name, job.number, None if shard is old else shard, left)

    def _receipt(self, job: ShardJob) -> Receipt | None:
        receipt = job.may_resume and read_receipt(self._reader, job.modality.name, job.number)
        wanted = job.stamp, self._codec.name
        return receipt if receipt and (receipt.stamp, receipt.codec) == wanted else None

    def _is_unpublished(self, job: ShardJob, receipt: Receipt) -> bool:
        shard = receipt.shard
        return (
            receipt.replace == self._replace
            and names.may_replace(shard.path, self._old_shard(job))
            and self._location.size(shard.path) == shard.size
        )

    def _old_shard(self, job: ShardJob) -> Shard | None:
        shards = self._store.shards.get(job.modality.name, {}) if self._store else {}
        return shards.get(job.number)

    def _merged(self, job: ShardJob, left: LeftOut) -> Iterator[Encoded]:
        """The source's sequences together with the stored ones. No readable one is dropped."""
        name = job.modality.name
        stored = iter(self._stored.in_shard(name, job.number) if self._stored else ())
        old = next(stored, None)
        for offered in chain(job.read(left), [None]):
            stop_if_abandoned()
            while old and (offered is None or old.code < offered.sequence.code):
                if kept := old.read():
                    yield kept
                else:
                    left.faults.append(lost(name, self._keys.format(old.code)))
                old = next(stored, None)
            if offered and old and old.code == offered.sequence.code:
                yield self._choose(job.modality, offered, old, left)
                old = next(stored, None)
            elif offered:
                yield offered.sequence

    def _choose(
        self, modality: Modality, offered: Offered, old: StoredSequence, left: LeftOut
    ) -> Encoded:
        """Between a source's sequence and the stored one with the same key."""
        new, [row] = offered.sequence, old.row
        # Equal contents keep their state checksum, so that saved loader states still load.
        unchanged: dict[str, object] = {"state_checksum": int(row["state_checksum"])}
        unchanged["inputs"] = new.inputs if self._replace else old.inputs
        if (len(new.member), crc32(new.member)) == (row["size"], row["checksum"]):
            return new._replace(**unchanged)  # type: ignore[arg-type]
        if (kept := old.read()) is None:
            is_same = new.content_checksum == row["content_checksum"]
            return new._replace(**unchanged) if is_same else new  # type: ignore[arg-type]
        if self._same_contents(modality, new, kept):
            return kept._replace(**unchanged)  # type: ignore[arg-type]
        if self._replace:
            return new
        key = self._keys.format(new.code)
        left.faults.append(gap(offered.source, _DIFFERS, modality.name, key))
        return kept

    def _same_contents(self, modality: Modality, new: Encoded, stored: Encoded) -> bool:
        """Two versions of a compressor may give different bytes for one array."""
        if self._replace or is_video(new.member) or is_video(stored.member):
            return new.content_checksum == content_checksum(stored.member, self._codec)
        arrays = [decode_array(modality, one.member, self._codec) for one in (new, stored)]
        return np.array_equal(arrays[0], arrays[1], equal_nan=True)
