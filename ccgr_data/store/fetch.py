"""Fetching a modality's bytes for a dataset: whole members, or only some of their frames."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from ccgr_data.errors import DataError, LostError
from ccgr_data.store.format.codecs.lz4_blocks import Part, Table, checked_table, tail_size
from ccgr_data.store.format.index import Rows
from ccgr_data.store.format.packed import Packed
from ccgr_data.store.io.ranges import Span
from ccgr_data.store.store import Store

T = TypeVar("T")

# From a disk, frames of at least this many stored bytes are read one by one.
_LARGE_FRAME = 2**13
# From remote storage they are, if each added request saves transferring this many bytes.
_WORTH_A_REQUEST = 2**17


class Fetcher:
    """Reads a modality's rows, and follows them if an ingest rewrites their shards meanwhile.

    With `bridge`, whole shards are selected, so a request may include other sequences.
    """

    def __init__(self, store: Store, modality: str, *, bridge: bool = False) -> None:
        self.store, self.modality, self._bridge = store, modality, bridge
        self._latest: tuple[Store, Rows] | None = None

    def members(self, rows: Rows) -> Packed:
        """The rows' whole members, checked."""

        def read(store: Store, rows: Rows) -> Packed:
            return store.read(self.modality, rows, bridge=self._bridge and store is self.store)

        return self._follow(rows, read)

    def tables(self, rows: Rows, picked: int | None) -> list[Table] | None:
        """The members' tables of frames, if reading `picked` frames of each beats reading all.

        None means that whole members should be read, which is also how damage gets reported.
        """
        if not self.store.codec(self.modality).addressable:
            return None
        sizes, lengths = rows["size"].tolist(), rows["frames"].tolist()
        frame_bytes = sum(sizes) / sum(lengths)
        if frame_bytes < _LARGE_FRAME:
            return None
        skipped = sum(max(0, length - (picked or length)) for length in lengths)
        download = skipped * frame_bytes >= _WORTH_A_REQUEST * len(rows) * (picked or 1)

        def peek(store: Store, rows: Rows) -> Packed:
            tails = []
            for member, length in zip(store.spans(self.modality, rows), lengths, strict=True):
                size = min(tail_size(length), member.size)
                tails.append(member._replace(offset=member.offset + member.size - size, size=size))
            return store.reader.peek(tails, download=download)

        found = map(checked_table, self._follow(rows, peek), lengths, rows["checksum"].tolist())
        tables = [table for table in found if table is not None]
        return tables if len(tables) == len(rows) else None

    def parts(self, rows: Rows, parts: Sequence[Sequence[Part]], into: Packed) -> None:
        """Read some parts of each row's member into `into`, and check them."""

        def read(store: Store, rows: Rows) -> None:
            members = store.spans(self.modality, rows)
            spans = [
                Span(file, offset + start, size, checksum, code)
                for (file, offset, _, _, code), wanted in zip(members, parts, strict=True)
                for start, size, checksum in wanted
            ]
            store.reader.read_into(spans, into)

        self._follow(rows, read)

    def _follow(self, rows: Rows, read: Callable[[Store, Rows], T]) -> T:
        while True:
            latest = self._latest
            store, current = (
                (latest[0], self._find(rows, *latest)) if latest else (self.store, rows)
            )
            try:
                return read(store, current)
            except DataError as error:
                if self._latest is not latest or self._reopen(store):
                    continue
                if isinstance(error, LostError):
                    raise LostError(f"{error} If an ingest is running, let it finish.") from None
                raise

    def _reopen(self, known: Store) -> bool:
        """Open the store again. Returns whether it has a newer index than `known` has."""
        try:
            store = Store(known.location, known.reader.cache)
            if self.modality not in store.shards:
                return False
            if store.contents(self.modality) == known.contents(self.modality):
                return False
            if not len(rows := store.rows(self.modality)):
                return False
            self._latest = store, rows
        except DataError:
            return False
        return True

    def _find(self, rows: Rows, store: Store, index: Rows) -> Rows:
        """The same sequences in a newer index, whose codes differ if the store has gained names."""
        keys = [self.store.keys.format(code) for code in rows["code"].tolist()]
        codes = np.array([store.keys.parse(key) for key in keys])
        # np.searchsorted would first copy the whole strided column.
        places = [bisect_left(index["code"], code) for code in codes.tolist()]
        found = index[np.minimum(places, len(index) - 1)]
        if (changed := (found["code"] != codes) | (found["checksum"] != rows["checksum"])).any():
            raise DataError(
                f"{keys[changed.argmax()]} in {self.store.location} has been replaced or removed "
                "since this dataset was made. Make the dataset again."
            )
        return found
