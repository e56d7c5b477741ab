"""Fitting a store's RGB arrays. Crops that were stretched to a square get their shape back."""

from collections.abc import Callable
from functools import cache

import numpy as np

from ccgr_data.errors import UsageError
from ccgr_data.loading.order import Numbers
from ccgr_data.modalities.base import Array, Fit
from ccgr_data.modalities.fitting import fit_stretched, needs_true_shape
from ccgr_data.store import Store
from ccgr_data.store.format.index import Rows
from ccgr_data.store.format.members import Member


class Resizer:
    def __init__(self, store: Store, name: str, fit: Fit) -> None:
        self._store, self._modality, self._fit = store, store.modalities[name], fit
        self._is_stretched = store.is_stretched(name)
        has_ratios = self._is_stretched and "ratios" in store.shards
        self._ratios = store.rows("ratios") if has_ratios else None

    def for_rows(self, rows: Rows, picks: Numbers | None) -> Callable[[int, Array], Array]:
        """A function that fits the clip of row n. It reads the rows' ratios once, if at all."""
        store, fit, read = self._store, self._fit, cache(lambda: self._read_ratios(rows))

        def resize(n: int, clip: Array) -> Array:
            if not (self._is_stretched and needs_true_shape(fit, clip)):
                return self._modality.resize(clip, fit)
            code, frames = int(rows[n]["code"]), int(rows[n]["frames"])
            length, member = read().get(code, (0, b""))
            if length != frames:
                raise UsageError(
                    f"rgb_fit={fit.mode!r} keeps the aspect ratio, but {store.keys.format(code)} "
                    f"in {store.location} has {frames:,} crops that were stretched to a square, "
                    f"and ratios for {length:,}. Ingest its ratios file, or use rgb_fit='stretch'."
                )
            picked = None if picks is None else picks[n]
            return fit_stretched(clip, store.decode("ratios", code, frames, member, picked), fit)

        return resize

    def _read_ratios(self, rows: Rows) -> dict[int, tuple[int, Member]]:
        """Lengths and members by code. A row that has no ratios reads a neighbour's in vain."""
        if self._ratios is None:
            return {}
        places = np.searchsorted(self._ratios["code"], rows["code"]).clip(max=len(self._ratios) - 1)
        found = self._ratios[np.unique(places)]
        members = zip(found["frames"].tolist(), self._store.read("ratios", found), strict=True)
        return dict(zip(found["code"].tolist(), members, strict=True))
