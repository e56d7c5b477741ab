"""A receipt in ROOT/.ingest records what a shard was made from, and its part of the index.

It lets a killed run resume and a repeated run do nothing. Readers never need the receipts.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import pyarrow as pa
from pydantic import ConfigDict, ValidationError

from ccgr_data._runtime.names import Record
from ccgr_data._runtime.threads import read_ahead
from ccgr_data.ingest.write.names import JOURNAL
from ccgr_data.store import Location
from ccgr_data.store.format.index import read_table
from ccgr_data.store.format.limits import MAX_METADATA_BYTES
from ccgr_data.store.format.manifest import Shard
from ccgr_data.store.io.reader import Reader


class IndexedShard(NamedTuple):
    shard: Shard
    table: pa.Table  #: its part of the index


class Receipt(Record):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    stamp: str  #: the job's stamp; empty if a source file was faulty, so that it is tried again
    replace: bool  #: whether the command was allowed to overwrite stored sequences
    codec: str
    shard: Shard
    index: bytes

    def table(self) -> pa.Table:
        return read_table(self.index, f"in the receipt of {self.shard.path}")

    def indexed(self, shard: Shard) -> IndexedShard | None:
        """None unless this is a receipt for `shard`, which may have been renamed since."""
        return IndexedShard(shard, self.table()) if self.shard.sha256 == shard.sha256 else None


def receipt_path(modality: str, number: int) -> str:
    return f"{JOURNAL}/{modality}/{number:04d}.json"


def read_receipt(reader: Reader, modality: str, number: int) -> Receipt | None:
    if data := reader.read_small(receipt_path(modality, number), MAX_METADATA_BYTES):
        with suppress(ValidationError):  # without a good receipt the shard is just built again
            return Receipt.model_validate_json(data)
    return None


def read_receipts(
    location: Location, modality: str, numbers: Iterable[int]
) -> Iterator[Receipt | None]:
    return read_ahead(partial(read_receipt, Reader(location), modality), numbers, 16, 16)
