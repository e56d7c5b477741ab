"""The retrieval protocol: each probe against one gallery that may hold several true matches."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.ranks import Rank
from ccgr_data.catalog.keys import CELLS
from ccgr_data.evaluation.distances import exact
from ccgr_data.evaluation.points import Points, Rows, block_rows

FIGURES = ("rank1", "rank5", "rank10", "map", "minp", "minp_authors")


def retrieval_figures(
    points: Points, probes: Rows, gallery: Rows, rank: Rank
) -> NDArray[np.float64]:
    """(probes, FIGURES), with zeros for the probes of other ranks. Every probe has a match."""
    figures = np.zeros((len(probes), len(FIGURES)))
    mine = np.array_split(np.arange(len(probes)), rank.world_size)[rank.rank]
    step = block_rows(points.values)
    with progress("Scoring", len(mine) * len(gallery), show=rank.rank == 0) as advance:
        for start in range(0, len(mine), step):
            chosen = mine[start : start + step]
            block = _Probes(points, probes[chosen])
            reach = block.reach_of_matches(gallery)
            # passed[p, k] counts the wrong entries that come just before probe p's k-th match.
            passed = reach.new_zeros(len(reach), reach.shape[1] + 1)
            for distances, wrong in block.distances(gallery, matches=False):
                passed.scatter_add_(1, torch.searchsorted(reach, distances), wrong.double())
                advance(wrong.numel())
            figures[chosen] = _figures(passed.cumsum(1)[:, :-1], reach.isfinite()).cpu().numpy()
    return figures


class _Probes:
    """A block of probes."""

    def __init__(self, points: Points, numbers: Rows) -> None:
        self._points = points
        self._block = points.read(numbers)
        self._subjects = points.codes[numbers] // CELLS

    def distances(self, gallery: Rows, *, matches: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """The distances to the true matches or to the rest, and their mask, a block at a time."""
        step = block_rows(self._points.values)
        for start in range(0, len(gallery), step):
            numbers = gallery[start : start + step]
            same = self._subjects[:, None] == self._points.codes[numbers] // CELLS
            wanted = torch.from_numpy(same == matches).to(self._points.device)
            yield exact(self._block, self._points.read(numbers), wanted), wanted

    def reach_of_matches(self, gallery: Rows) -> Tensor:
        """For each probe, the reach of its matches from near to far, padded with infinity."""
        subjects = self._points.codes[gallery] // CELLS
        most = int(np.bincount(subjects)[self._subjects].max())
        found = self._block.new_full((len(self._block), most), torch.inf, dtype=torch.float64)
        relevant = gallery[np.isin(subjects, self._subjects)]
        for distances, wanted in self.distances(relevant, matches=True):
            merged = torch.cat([found, distances.masked_fill_(~wanted, torch.inf)], 1)
            found = merged.topk(most, largest=False).values
        return self._points.reach(found)


def _figures(wrong_before: Tensor, is_match: Tensor) -> Tensor:
    matches = is_match.sum(1)
    nth = is_match.cumsum(1)
    places = wrong_before + nth  # from 1
    precision = (nth / places * is_match).sum(1) / matches
    last = places.gather(1, matches[:, None] - 1)[:, 0]
    hits = [(places[:, 0] <= rank).double() for rank in (1, 5, 10)]
    return 100 * torch.stack([*hits, precision, matches / last, (matches + 1) / (2 * last)], 1)
