"""From each probe's hits to the figures of easy and hard.

The protocols average over a cell's probes, then over pairs of views, then over walks. That gives
each probe a fixed weight, and every figure is a weighted mean over whichever probes are chosen.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ccgr_data.catalog import VIEWS, WALKS, View, Walk
from ccgr_data.catalog.keys import CELLS, Codes, unpack
from ccgr_data.evaluation.grid import NM1, NM2
from ccgr_data.evaluation.points import Floats, Mask
from ccgr_data.evaluation.tiles import RANKS

Matrix = dict[str, dict[str, float]]


class Averages(NamedTuple):
    """`columns` has a value for each chosen probe, and `tables` are fields of a `GridReport`."""

    columns: dict[str, Floats]
    tables: dict[str, dict[str, float] | Matrix]


def grid_averages(hits: NDArray[np.uint8], codes: Codes, chosen: Mask, *, easy: bool) -> Averages:
    """`hits` is (sequences, COLUMNS, RANKS). NaN marks what there is no data for."""
    sizes = np.bincount(codes % CELLS, minlength=CELLS).reshape(len(WALKS), len(VIEWS))
    is_nm1 = np.arange(len(WALKS)) == NM1
    galleries = (sizes > 0) & (is_nm1 | (not easy))[:, None]
    # The gallery cells that a probe meets in each walk: (probe view, gallery walk).
    meets = galleries.sum(1) - galleries.T
    view_pairs = (sizes > 0) @ meets
    # What one pair of cells counts for in its gallery walk's figure: (probe walk, gallery walk).
    counted = (view_pairs > 0) & ~np.eye(len(WALKS), dtype=bool)
    worth = np.nan_to_num(_ratio(counted, view_pairs * counted.sum(0)))
    protocols = {"easy": worth * is_nm1} if easy else {"hard": worth, "easy": worth * is_nm1}

    _, walks, views = unpack(codes[chosen])
    hits, in_cell = hits[chosen], 1 / sizes[walks, views]
    shares = {name: np.zeros((len(RANKS) + 1, len(walks))) for name in protocols}
    totals = np.zeros((len(RANKS) + 1, len(WALKS), len(WALKS)))
    for walk in np.unique(walks):
        rows = np.flatnonzero(walks == walk)
        # The hits at each rank and, last, the cells met: (RANKS + 1, probes, gallery walk).
        counts = np.concatenate([hits[rows, : len(WALKS)].transpose(2, 0, 1), [meets[views[rows]]]])
        weighted = counts * in_cell[rows, None]
        totals[:, walk] = weighted.sum(1)
        for name, weights in protocols.items():
            shares[name][:, rows] = (weighted * weights[walk]).sum(2)

    columns: dict[str, Floats] = {}
    for name, (*found, weight) in shares.items():
        columns |= {
            f"rank{k}_{name}": 100 * _ratio(f, weight) for k, f in zip(RANKS, found, strict=True)
        }
        columns[f"weight_{name}"] = weight

    walk_pairs = 100 * _ratio(totals[0], totals[-1])
    by_gallery = 100 * _ratio((totals[0] * worth).sum(0), (totals[-1] * worth).sum(0))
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
