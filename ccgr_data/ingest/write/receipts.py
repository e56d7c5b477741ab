"""A receipt in ROOT/.ingest records what a shard was made from, and its index rows.

It lets a killed run resume and a repeated run do nothing. Readers never need the receipts.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from pydantic import ConfigDict, ValidationError

from ccgr_data._runtime.threads import read_ahead
from ccgr_data.catalog.names import Record
from ccgr_data.ingest.write.names import JOURNAL
from ccgr_data.modalities.base import Shape
from ccgr_data.store import Location
from ccgr_data.store.format.index import ROW, Rows
from ccgr_data.store.format.limits import MAX_METADATA_BYTES
from ccgr_data.store.format.manifest import Shard
from ccgr_data.store.io.reader import Reader


class IndexedShard(NamedTuple):
    """A shard with its part of the index."""

    shard: Shard
    rows: Rows
    frame_shapes: Sequence[Shape]  #: one for each row, or none if format 1 left them out


class Receipt(Record):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    stamp: str  #: the job's stamp; empty if a source file was faulty, so that it is tried again
    replaces: str | None  #: the SHA-256 of the shard that was in the store
    shard: Shard
    rows: bytes
    # Receipts from older formats lack some of these.
    codec: str = ""
    frame_shapes: tuple[Shape, ...] = ()
    overwritten: tuple[int, ...] = ()  #: the codes whose contents differ from the replaced shard's

    @property
    def has_rows(self) -> bool:
        """False for a receipt from format 1 or 2, whose rows have fewer fields."""
        return len(self.rows) == self.shard.sequences * ROW.itemsize

    def indexed(self, shard: Shard) -> IndexedShard | None:
        """None unless this is a receipt for `shard`, which may have been renamed since."""
        if not self.has_rows or self.shard.sha256 != shard.sha256:
            return None
        shared: dict[Shape, Shape] = {}  # a million rows then share a few tuples
        shapes = [shared.setdefault(shape, shape) for shape in self.frame_shapes]
        return IndexedShard(shard, np.frombuffer(self.rows, ROW), shapes)


def receipt_path(modality: str, subject: int) -> str:
    return f"{JOURNAL}/{modality}/{subject:04d}.json"


def read_receipt(reader: Reader, modality: str, subject: int) -> Receipt | None:
    if data := reader.read_small(receipt_path(modality, subject), MAX_METADATA_BYTES):
        with suppress(ValidationError):  # without a good receipt the shard is just built again
            return Receipt.model_validate_json(data)
    return None


def read_receipts(
    location: Location, modality: str, subjects: Iterable[int]
) -> Iterator[Receipt | None]:
    return read_ahead(partial(read_receipt, Reader(location), modality), subjects, 16, 16)
