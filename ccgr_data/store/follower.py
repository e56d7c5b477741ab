"""Reading on after an ingest has changed a store."""

from bisect import bisect_left

import numpy as np

from ccgr_data.catalog.keys import format_key
from ccgr_data.errors import DataError, LostError
from ccgr_data.store.format.index import Rows
from ccgr_data.store.format.packed import Packed
from ccgr_data.store.store import Store


class Follower:
    """Reads the rows of one modality as they were, wherever in their shards they are now.

    An ingest that adds sequences rewrites the shards, which moves the members that they had.
    """

    def __init__(self, store: Store, modality: str) -> None:
        self._store, self._modality = store, modality
        self._latest: tuple[Store, Rows] | None = None

    def read(self, rows: Rows, *, bridge: bool = False) -> Packed:
        while True:
            latest = self._latest
            store, own = (latest[0], self._find(rows, latest[1])) if latest else (self._store, rows)
            try:
                return store.read(self._modality, own, bridge=bridge and not latest)
            except DataError as error:
                if self._latest is not latest or self._reopen(store):
                    continue
                if isinstance(error, LostError):
                    raise LostError(f"{error} If an ingest is running, let it finish.") from None
                raise

    def _reopen(self, known: Store) -> bool:
        """Whether there is a newer index than that of `known`."""
        try:
            store = Store(known.location, known.reader.cache)
            if store.contents(self._modality) == known.contents(self._modality):
                return False
            self._latest = store, store.rows(self._modality)
        except DataError:
            return False
        return True

    def _find(self, rows: Rows, index: Rows) -> Rows:
        # np.searchsorted would first copy the whole strided column.
        places = [bisect_left(index["code"], code) for code in rows["code"].tolist()]
        found = index[np.minimum(places, len(index) - 1)]
        changed = (found["code"] != rows["code"]) | (found["checksum"] != rows["checksum"])
        if changed.any():
            raise DataError(
                f"{format_key(rows['code'][changed][0])} in {self._store.location} has been "
                "replaced or removed since this dataset was made. Make the dataset again."
            )
        return found
