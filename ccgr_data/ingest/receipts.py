"""A receipt in ROOT/.ingest records the files that a shard was made from, and its index rows.

It lets a killed run carry on and a repeated run do nothing. Readers never need the receipts.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from pydantic import ConfigDict, ValidationError

from ccgr_data._runtime.threads import read_ahead
from ccgr_data.catalog.names import Record
from ccgr_data.modalities.base import Shape
from ccgr_data.store import Location
from ccgr_data.store.format.codecs import DEFAULT_CODEC
from ccgr_data.store.format.index import ROW, Rows
from ccgr_data.store.format.limits import MAX_METADATA_BYTES
from ccgr_data.store.format.manifest import Shard
from ccgr_data.store.io.reader import Reader

JOURNAL = ".ingest"


class IndexedShard(NamedTuple):
    """A shard with its part of the index."""

    shard: Shard
    rows: Rows
    frame_shapes: Sequence[Shape]  #: one for each row, or none if format 1 left them out


class Receipt(Record):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    stamp: str  #: of the source files; empty if any was faulty, so that it is tried again
    replaces: str | None  #: the SHA-256 of the shard whose other sequences were kept
    shard: Shard
    rows: bytes
    # A receipt in format 1 has neither of these.
    codec: str = DEFAULT_CODEC
    frame_shapes: tuple[Shape, ...] = ()

    def indexed(self) -> IndexedShard:
        shared: dict[Shape, Shape] = {}  # a million rows then hold a few tuples between them
        shapes = [shared.setdefault(shape, shape) for shape in self.frame_shapes]
        return IndexedShard(self.shard, np.frombuffer(self.rows, ROW), shapes)


def shard_path(modality: str, subject: int, *, staged: bool = False) -> str:
    """A shard that replaces another is staged until the manifest has moved over to it."""
    return f"{modality}/{subject:04d}{'.staged' if staged else '.tar'}"


def receipt_path(modality: str, subject: int) -> str:
    return f"{JOURNAL}/{modality}/{subject:04d}.json"


def read_receipt(reader: Reader, modality: str, subject: int) -> Receipt | None:
    if data := reader.read_small(receipt_path(modality, subject), MAX_METADATA_BYTES):
        with suppress(ValidationError):  # without a good receipt the shard is just built again
            receipt = Receipt.model_validate_json(data)
            if len(receipt.rows) == receipt.shard.sequences * ROW.itemsize:
                return receipt
    return None


def read_receipts(
    location: Location, modality: str, subjects: Iterable[int]
) -> Iterator[Receipt | None]:
    return read_ahead(partial(read_receipt, Reader(location), modality), subjects, 16, 16)
