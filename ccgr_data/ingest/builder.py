"""Bringing one shard up to date, without touching what the manifest names.

A receipt in ROOT/.ingest records the files that each shard was made from. It lets a killed run
carry on and a repeated run do nothing. Readers never need the receipts.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from threading import Lock
from typing import NamedTuple

import numpy as np
from pydantic import ConfigDict, ValidationError

from ccgr_data._runtime.threads import stop_if_abandoned
from ccgr_data.catalog.keys import format_key
from ccgr_data.catalog.names import Record
from ccgr_data.errors import DataError, LostError
from ccgr_data.ingest.convert import convert
from ccgr_data.ingest.listing import Plan, SourceFile, gap
from ccgr_data.modalities.base import Shape
from ccgr_data.store import Location, Store
from ccgr_data.store.codecs import DEFAULT_CODEC, Codec
from ccgr_data.store.frame_shapes import frame_shape_of
from ccgr_data.store.index import ROW, Rows, rows_of
from ccgr_data.store.limits import MAX_METADATA_BYTES, check_limits
from ccgr_data.store.manifest import Gap, Shard
from ccgr_data.store.reader import Reader
from ccgr_data.store.shards import Encoded, write_shard

JOURNAL = ".ingest"


def shard_path(modality: str, subject: int, *, staged: bool = False) -> str:
    """A shard that replaces another is staged until the manifest has moved over to it."""
    return f"{modality}/{subject:04d}{'.staged' if staged else '.tar'}"


class Receipt(Record):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    stamp: str  #: of the source files; empty if any was faulty, so that it is tried again
    replaces: str | None  #: the SHA-256 of the shard whose other sequences were kept
    shard: Shard
    rows: bytes
    # A receipt in format 1 has neither of these.
    codec: str = DEFAULT_CODEC
    frame_shapes: tuple[Shape, ...] = ()


class Outcome(NamedTuple):
    modality: str
    subject: int
    changed: bool
    faults: list[Gap]


class Builder:
    """Builds shards, on any number of threads, for the store that was there at the start."""

    def __init__(
        self, location: Location, store: Store | None, codec: Codec, advance: Callable[[int], None]
    ) -> None:
        self._location, self._store, self._advance = location, store, advance
        self._codec = codec
        self._reader = Reader(location)
        self._lock = Lock()
        self._rows = cache(store.rows) if store else None

    def build(self, plan: Plan) -> Outcome:
        modality, subject = plan.modality, plan.subject
        old = self._store.shards.get(modality, {}).get(subject) if self._store else None
        replaces = old.sha256 if old else None
        receipt = read_receipt(self._reader, modality, subject)
        if receipt and (receipt.stamp, receipt.codec) == (plan.stamp, self._codec.name):
            is_new = receipt.shard.sha256 != replaces
            made = old if old and not is_new else receipt.shard
            in_step = not is_new or receipt.replaces == replaces
            if in_step and self._location.size(made.path) == made.size:
                self._advance(plan.size)
                return Outcome(modality, subject, is_new, [])
        if receipt:
            self._location.remove(_receipt_path(modality, subject))

        faults: list[Gap] = []
        path = shard_path(modality, subject, staged=old is not None)
        sequences = self._sequences(plan, old, faults)
        if (first := next(sequences, None)) is None:
            return Outcome(modality, subject, False, faults)
        with self._location.writing(path) as file:
            rows, shapes, size, sha256 = write_shard(
                file, modality, self._codec, chain([first], sequences)
            )
        if old and sha256 == replaces:  # the same bytes, which also mend a damaged copy
            self._location.move(path, old.path)
            path = old.path
        shard = Shard(path=path, size=size, sha256=sha256, subject=subject, sequences=len(rows))
        stamp = "" if faults else plan.stamp
        receipt = Receipt(
            stamp=stamp,
            replaces=replaces,
            shard=shard,
            rows=rows.tobytes(),
            codec=self._codec.name,
            frame_shapes=tuple(shapes),
        )
        self._location.write(_receipt_path(modality, subject), receipt.model_dump_json().encode())
        return Outcome(modality, subject, sha256 != replaces, faults)

    def _sequences(self, plan: Plan, old: Shard | None, faults: list[Gap]) -> Iterator[Encoded]:
        """The source's sequences, laid over the stored ones: no readable sequence is dropped."""
        stored = self._stored_rows(plan) if old else np.empty(0, ROW)
        numbers = {code: number for number, code in enumerate(stored["code"].tolist())}
        for code in sorted(plan.files.keys() | numbers.keys()):
            stop_if_abandoned()
            if files := plan.files.get(code):
                self._advance(sum(file.entry.size for file in files))
                try:
                    encoded = _convert(plan.modality, self._codec, code, files)
                except DataError as error:
                    faults.append(gap(files[0].entry.name, str(error), plan.modality, code))
                else:
                    yield encoded
                    continue
            if self._store and code in numbers:
                row = stored[numbers[code] :][:1]
                try:
                    [member] = self._store.read(plan.modality, row)
                except LostError:
                    cause = "is lost from the store, and these sources have no good copy of it"
                    faults.append(gap(format_key(code), cause, plan.modality, code))
                else:
                    shape = frame_shape_of(plan.modality, member, self._codec)
                    yield Encoded(code, int(row["frames"][0]), shape, member)

    def _stored_rows(self, plan: Plan) -> Rows:
        with self._lock:
            return rows_of(self._rows(plan.modality), plan.subject)  # type: ignore[misc]


def read_receipt(reader: Reader, modality: str, subject: int) -> Receipt | None:
    if data := reader.read_small(_receipt_path(modality, subject), MAX_METADATA_BYTES):
        with suppress(ValidationError):  # without a good receipt the shard is just built again
            receipt = Receipt.model_validate_json(data)
            if len(receipt.rows) == receipt.shard.sequences * ROW.itemsize:
                return receipt
    return None


def _receipt_path(modality: str, subject: int) -> str:
    return f"{JOURNAL}/{modality}/{subject:04d}.json"


def _convert(modality: str, codec: Codec, code: int, files: list[SourceFile]) -> Encoded:
    source, entry = files[0]
    # The same file may be reached twice, through a link or overlapping sources.
    if len(files) > 1 and len({os.path.realpath(s.path / e.name) for s, e in files}) > 1:
        other = f"{files[1].source.path.name}/{files[1].entry.name}"
        raise DataError(f"is one of {len(files)} files for one {modality} sequence, with {other}")
    check_limits(size=entry.size)
    try:
        return convert(modality, codec, code, entry.name, source.read(entry))
    except OSError as error:
        raise DataError(f"cannot be read: {error.strerror}") from None
