"""The easy and hard protocols: which (walk, view) cells are compared, and how hits are averaged.

The protocols average over a cell's probes, then over pairs of views, then over walks. That gives
each probe a fixed weight, and every figure is a weighted mean over whichever probes are chosen.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ccgr_data.catalog import VIEWS, WALKS, View, Walk, walk
from ccgr_data.catalog.keys import CELLS, Codes, unpack
from ccgr_data.errors import UsageError
from ccgr_data.evaluation.report.intervals import Floats
from ccgr_data.evaluation.report.metrics import RANKS, Matrix
from ccgr_data.evaluation.test_set import Indices, Mask

NM1, NM2 = walk("NM1").number, walk("NM2").number
#: A probe's hits are added up for each gallery walk, and for NM1 are also kept view by view.
COLUMNS = len(WALKS) + len(VIEWS)

_MAX_CELL_VALUES = 50_000_000


class Grid:
    """Sequences laid out as `tiles.count_hits` takes them. `chosen` says which are probes."""

    def __init__(self, codes: Codes, chosen: Mask, values: int, *, easy: bool) -> None:
        cells = np.unique(codes % CELLS)
        # Cells that are never compared lie together, so that whole tiles are skipped.
        walks, views = np.divmod(cells, len(VIEWS))
        cells = cells[np.lexsort((views, easy & (walks != NM1)))]
        walks, views = np.divmod(cells, len(VIEWS))
        row_of = np.zeros(CELLS, np.intp)
        row_of[cells] = np.arange(len(cells))
        subjects, places = np.unique(codes // CELLS, return_inverse=True)
        self._places = row_of[codes % CELLS], places

        width = -(-len(subjects) // 8) * 8  # a GPU's quickest products need a multiple of 8
        self.members: Indices = np.full((len(cells), width), -1)
        self.members[self._places] = np.arange(len(codes))
        self.columns: Indices = np.where(walks == NM1, len(WALKS) + views, walks)
        probes, galleries = np.isin(cells, codes[chosen] % CELLS), (walks == NM1) | (not easy)
        self.wanted: Mask = probes[:, None] & galleries & (views[:, None] != views)

        if not (self.wanted & (walks[:, None] != walks)).any():
            rule = "Easy needs NM1 and probes of another walk" if easy else "Hard needs two walks"
            raise UsageError(
                f"{rule} in different views; got {len(set(walks))} walk(s)"
                f"{'' if NM1 in walks else ' without NM1'} and {len(set(views))} view(s), with "
                f"probes in {len(set(walks[probes]))} walk(s). "
                "Embed or choose more of the test split, or use retrieval."
            )
        if len(subjects) * values > _MAX_CELL_VALUES:
            raise UsageError(
                f"One walk and view holds at most {_MAX_CELL_VALUES:,} values; got "
                f"{len(subjects)} subjects x {values:,}. Use fewer subjects or values."
            )

    def by_sequence(self, hits: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """From the hits of `count_hits` to (sequences, COLUMNS, RANKS)."""
        rows, places = self._places
        found = np.zeros((len(rows), COLUMNS, len(RANKS)), np.uint8)
        found[:, : hits.shape[1]] = hits[rows, :, :, places]
        found[:, NM1] = found[:, len(WALKS) :].sum(1, np.uint8)
        return found


class Averages(NamedTuple):
    """`columns` has a value for each chosen probe, and `tables` are fields of a `GridReport`."""

    columns: dict[str, Floats]
    tables: dict[str, dict[str, float] | Matrix]


def grid_averages(hits: NDArray[np.uint8], codes: Codes, chosen: Mask, *, easy: bool) -> Averages:
    """`hits` is (sequences, COLUMNS, RANKS). NaN marks missing data."""
    sizes = np.bincount(codes % CELLS, minlength=CELLS).reshape(len(WALKS), len(VIEWS))
    is_nm1 = np.arange(len(WALKS)) == NM1
    galleries = (sizes > 0) & (is_nm1 | (not easy))[:, None]
    # How many gallery cells of each walk a probe is compared with: (probe view, gallery walk).
    compared = galleries.sum(1) - galleries.T
    view_pairs = (sizes > 0) @ compared
    # The weight of one pair of cells in its gallery walk's figure: (probe walk, gallery walk).
    counted = (view_pairs > 0) & ~np.eye(len(WALKS), dtype=bool)
    pair_weights = np.nan_to_num(_ratio(counted, view_pairs * counted.sum(0)))
    protocols = (
        {"easy": pair_weights * is_nm1}
        if easy
        else {"hard": pair_weights, "easy": pair_weights * is_nm1}
    )

    _, walks, views = unpack(codes[chosen])
    hits, in_cell = hits[chosen], 1 / sizes[walks, views]
    shares = {name: np.zeros((len(RANKS) + 1, len(walks))) for name in protocols}
    totals = np.zeros((len(RANKS) + 1, len(WALKS), len(WALKS)))
    for number in np.unique(walks):
        rows = np.flatnonzero(walks == number)
        # The hits at each rank and, last, the cells compared: (RANKS + 1, probes, gallery walk).
        counts = np.concatenate(
            [hits[rows, : len(WALKS)].transpose(2, 0, 1), [compared[views[rows]]]]
        )
        weighted = counts * in_cell[rows, None]
        totals[:, number] = weighted.sum(1)
        for name, weights in protocols.items():
            shares[name][:, rows] = (weighted * weights[number]).sum(2)

    columns: dict[str, Floats] = {}
    for name, (*found, weight) in shares.items():
        columns |= {
            f"rank{k}_{name}": 100 * _ratio(f, weight) for k, f in zip(RANKS, found, strict=True)
        }
        columns[f"weight_{name}"] = weight

    walk_pairs = 100 * _ratio(totals[0], totals[-1])
    by_gallery = 100 * _ratio((totals[0] * pair_weights).sum(0), (totals[-1] * pair_weights).sum(0))
    in_view = views[walks == NM2, None] == np.arange(len(VIEWS))
    view_hits = in_view.T @ hits[walks == NM2, len(WALKS) :, 0].astype(float)
    view_tries = np.outer(in_view.sum(0), galleries[NM1]) * ~np.eye(len(VIEWS), dtype=bool)
    return Averages(
        columns,
        {
            "by_probe": _named(WALKS, walk_pairs[:, NM1]),
            "by_gallery": _named(WALKS, by_gallery),
            "by_view": _named(VIEWS, 100 * _ratio(view_hits.sum(1), view_tries.sum(1))),
            "walk_pairs": _named_rows(WALKS, walk_pairs),
            "view_pairs": _named_rows(VIEWS, 100 * _ratio(view_hits, view_tries)),
        },
    )


def _ratio(part: ArrayLike, whole: ArrayLike) -> Floats:
    return np.divide(part, np.where(whole, whole, np.nan))


def _named(records: Sequence[Walk | View], values: Floats) -> dict[str, float]:
    return {r.name: float(values[r.number]) for r in records if np.isfinite(values[r.number])}


def _named_rows(records: Sequence[Walk | View], values: Floats) -> Matrix:
    return {r.name: row for r in records if (row := _named(records, values[r.number]))}
