"""The easy and hard protocols: which (walk, view) cells are compared, and how hits are averaged.

The protocols average over a cell's probes, then over pairs of views, then over walks. That gives
each probe a fixed weight, and every figure is a weighted mean over whichever probes are chosen.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from ccgr_data._runtime.ranks import Rank
from ccgr_data.datasets.ccgr import EASY, REFERENCE_WALK, REPEATED_WALK
from ccgr_data.errors import UsageError
from ccgr_data.evaluation.distances import Points
from ccgr_data.evaluation.report.intervals import Floats
from ccgr_data.evaluation.report.scores import RANKS, Columns, Results, Score
from ccgr_data.evaluation.test_set import Indices, Mask, TestSet
from ccgr_data.evaluation.tiles import count_hits, float32_is_accurate

_MAX_CELL_VALUES = 50_000_000


def score_cells(test_set: TestSet, points: Points, precision: str | None, rank: Rank) -> Results:
    cells = Cells(test_set, points.values)
    if not precision:
        is_accurate = all(rank.gather(float32_is_accurate(points, cells.members)))
        precision = "float32" if is_accurate else "float64"
    dtype = getattr(torch, precision)
    share = count_hits(points, cells.members, cells.wanted, cells.columns, dtype, rank)
    columns, breakdowns = cells.averages(reduce(np.add, rank.gather(share)))
    return Results(precision, [columns], breakdowns)


class Cells:
    """A test set laid out as `count_hits` takes it, for embeddings of this many `values`.

    A probe's hits are added up for each gallery walk, and for the reference walk view by view.
    """

    def __init__(self, test_set: TestSet, values: int) -> None:
        self._space = space = test_set.space
        self._easy = easy = test_set.protocol == EASY
        self._reference = reference = space.number("condition", REFERENCE_WALK)
        self._cell_of = test_set.codes % space.cells
        self._probes = test_set.probe_sets[0].probes

        cells = np.unique(self._cell_of)
        # Cells that are never compared lie together, so that whole tiles are skipped.
        _, walks, views = space.unpack(cells)
        cells = cells[np.lexsort((views, easy & (walks != reference)))]
        _, walks, views = space.unpack(cells)
        row_of = np.zeros(space.cells, np.intp)
        row_of[cells] = np.arange(len(cells))
        subjects, places = np.unique(test_set.subjects, return_inverse=True)
        self._places = row_of[self._cell_of], places

        width = -(-len(subjects) // 8) * 8  # a GPU's quickest products need a multiple of 8
        self.members: Indices = np.full((len(cells), width), -1)
        self.members[self._places] = np.arange(len(places))
        self.columns: Indices = np.where(walks == reference, len(space.conditions) + views, walks)
        probes = np.isin(cells, self._cell_of[self._probes])
        galleries = (walks == reference) | (not easy)
        self.wanted: Mask = probes[:, None] & galleries & (views[:, None] != views)

        if not (self.wanted & (walks[:, None] != walks)).any():
            needs = f"{REFERENCE_WALK} and probes of another walk" if easy else "two walks"
            without = "" if reference in walks else f" without {REFERENCE_WALK}"
            raise UsageError(
                f"{test_set.protocol.name.title()} needs {needs} in different views; got "
                f"{len(set(walks))} walk(s){without} and {len(set(views))} view(s), "
                f"with probes in {len(set(walks[probes]))} walk(s). "
                "Embed or choose more of the test split, or use retrieval."
            )
        if len(subjects) * values > _MAX_CELL_VALUES:
            raise UsageError(
                f"One walk and view holds at most {_MAX_CELL_VALUES:,} values; got "
                f"{len(subjects)} subjects x {values:,}. Use fewer subjects or values."
            )

    def averages(self, counted_hits: NDArray[np.uint8]) -> tuple[Columns, list[Score]]:
        """From the hits of `count_hits`, each probe's results and the breakdowns of rank-1."""
        space, reference, easy = self._space, self._reference, self._easy
        walk_names, view_names = space.conditions, space.views
        walk_count, view_count = len(walk_names), len(view_names)
        sizes = np.bincount(self._cell_of, minlength=space.cells).reshape(walk_count, view_count)
        is_reference = np.arange(walk_count) == reference
        galleries = (sizes > 0) & (is_reference | (not easy))[:, None]
        # How many gallery cells of each walk a probe is compared with: (probe view, gallery walk).
        compared = galleries.sum(1) - galleries.T
        view_pairs = (sizes > 0) @ compared
        # The weight of one pair of cells in its gallery walk's figure: (probe walk, gallery walk).
        counted = (view_pairs > 0) & ~np.eye(walk_count, dtype=bool)
        pair_weights = np.nan_to_num(_ratio(counted, view_pairs * counted.sum(0)))
        protocols = ({} if easy else {"hard": pair_weights}) | {"easy": pair_weights * is_reference}

        _, walks, views = space.unpack(self._cell_of[self._probes])
        hits, in_cell = self._by_probe(counted_hits), 1 / sizes[walks, views]
        shares = {name: np.zeros((len(RANKS) + 1, len(walks))) for name in protocols}
        totals = np.zeros((len(RANKS) + 1, walk_count, walk_count))
        for number in np.unique(walks):
            rows = np.flatnonzero(walks == number)
            # The hits at each rank, then the cells compared: (RANKS + 1, probes, gallery walk).
            by_rank = hits[rows, :walk_count].transpose(2, 0, 1)
            weighted = np.concatenate([by_rank, [compared[views[rows]]]]) * in_cell[rows, None]
            totals[:, number] = weighted.sum(1)
            for name, weights in protocols.items():
                shares[name][:, rows] = (weighted * weights[number]).sum(2)

        columns: Columns = {}
        for name, (*found, weight) in shares.items():
            for k, share in zip(RANKS, found, strict=True):
                columns[f"rank{k}_{name}"] = 100 * _ratio(share, weight)
            columns[f"weight_{name}"] = weight

        walk_pairs = _ratio(totals[0], totals[-1])
        by_gallery = _ratio((totals[0] * pair_weights).sum(0), (totals[-1] * pair_weights).sum(0))
        is_repeated = walks == space.number("condition", REPEATED_WALK)
        in_view = views[is_repeated, None] == np.arange(view_count)
        view_hits = in_view.T @ hits[is_repeated, walk_count:, 0].astype(float)
        tries = np.outer(in_view.sum(0), galleries[reference]) * ~np.eye(view_count, dtype=bool)
        return columns, [
            *_scores("by_probe", walk_names, walk_pairs[:, reference]),
            *_scores("by_gallery", walk_names, by_gallery),
            *_scores("by_view", view_names, _ratio(view_hits.sum(1), tries.sum(1))),
            *_scores("walk_pairs", walk_names, walk_pairs),
            *_scores("view_pairs", view_names, _ratio(view_hits, tries)),
        ]

    def _by_probe(self, hits: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """(probes, each gallery walk and then each of the reference walk's views, RANKS)."""
        rows, places = (part[self._probes] for part in self._places)
        walk_count = len(self._space.conditions)
        found = np.zeros((len(rows), walk_count + len(self._space.views), len(RANKS)), np.uint8)
        found[:, : hits.shape[1]] = hits[rows, :, :, places]
        found[:, self._reference] = found[:, walk_count:].sum(1, np.uint8)
        return found


def _ratio(part: ArrayLike, whole: ArrayLike) -> Floats:
    """NaN marks missing data."""
    return np.divide(part, np.where(whole, whole, np.nan))


def _scores(by: str, names: Sequence[str], shares: Floats) -> Iterator[Score]:
    """From a share for each name, or for each pair of names."""
    for place in np.argwhere(np.isfinite(shares)):
        name, against = names[place[0]], names[place[1]] if shares.ndim == 2 else ""
        yield Score("rank1", float(100 * shares[tuple(place)]), by=by, name=name, against=against)
