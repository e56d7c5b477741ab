"""A store's sequences in the form in which they are written, to keep them or to copy them."""

from collections.abc import Iterator
from threading import Lock
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ccgr_data.errors import LostError
from ccgr_data.keys import places_by_value
from ccgr_data.store import Store
from ccgr_data.store.format.codecs import Member
from ccgr_data.store.format.frame_shapes import frame_shape_of
from ccgr_data.store.format.index import Rows
from ccgr_data.store.format.shards import Encoded


class StoredSequence(NamedTuple):
    store: Store
    modality: str
    code: int
    row: Rows  #: an array of one
    inputs: tuple[int, ...]

    def read(self) -> Encoded | None:
        """None if its bytes are lost. A network fault is raised."""
        try:
            [member] = self.store.read(self.modality, self.row)
        except LostError:
            return None
        return self.with_member(member)

    def with_member(self, member: Member) -> Encoded:
        store, name, [row] = self.store, self.modality, self.row
        shape = frame_shape_of(store.modalities[name], member, store.codec(name))
        checksums = int(row["content_checksum"]), int(row["state_checksum"])
        return Encoded(self.code, int(row["frames"]), shape, member, *checksums, self.inputs)


class StoredSequences:
    """Reads each index once, for any number of threads. Outdated results are left out."""

    def __init__(self, store: Store) -> None:
        self.store, self._lock = store, Lock()
        self._indexes: dict[str, tuple[Rows, NDArray[np.uint32]]] = {}
        self._places: dict[str, dict[int, NDArray[np.intp]]] = {}

    def index(self, modality: str) -> tuple[Rows, NDArray[np.uint32]]:
        """The rows, and the checksums of each row's inputs."""
        with self._lock:
            if modality not in self._indexes:
                self._indexes[modality] = rows, _ = self.store.rows_with_inputs(modality)
                self._places[modality] = places_by_value(self.store.shard_of(rows["code"]))
        return self._indexes[modality]

    def at(self, modality: str, places: NDArray[np.intp]) -> Iterator[StoredSequence]:
        rows, inputs = self.index(modality)
        for place, code in zip(places.tolist(), rows["code"][places].tolist(), strict=True):
            row, checksums = rows[place : place + 1], tuple(inputs[place].tolist())
            yield StoredSequence(self.store, modality, code, row, checksums)

    def in_shard(self, modality: str, number: int) -> Iterator[StoredSequence]:
        if modality in self.store.shards:
            self.index(modality)
            yield from self.at(modality, self._places[modality].get(number, np.zeros(0, np.intp)))
