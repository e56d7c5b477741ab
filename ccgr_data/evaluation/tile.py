"""Rank-1 and rank-5 between one cell and a run of others, in both directions at once.

A probe's rank is the number of other gallery entries that are as near as its true match, and all
that matters is whether it is below 1 and below 5. The screen's limits settle that for most probes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ccgr_data.catalog.subjects import LAST_SUBJECT
from ccgr_data.evaluation.doubts import RANKS, Matches, Pairs, settle, undecided
from ccgr_data.evaluation.points import Points
from ccgr_data.evaluation.screen import Screened, bounds


class Cells(NamedTuple):
    """Cells padded to one width. Padding has subject 0."""

    screened: Screened
    subjects: Tensor  # (cells, width)

    def cut(self, start: int, stop: int) -> "Cells":
        width = self.subjects.shape[1]
        return Cells(self.screened.cut(start * width, stop * width), self.subjects[start:stop])


def count_hits(points: Points, run: Cells, cell: Cells) -> Tensor:
    """(RANKS, 2, cells of the run): the hits with `cell` as the gallery, then as the probes."""
    cells, width = run.subjects.shape
    low, high = bounds(run.screened, cell.screened)

    column_of = run.subjects.new_full((LAST_SUBJECT + 1,), -1)
    column_of[cell.subjects[0]] = torch.arange(low.shape[1], device=low.device)
    columns = column_of[run.subjects.flatten()]
    i = (columns >= 0).nonzero()[:, 0]
    j, place = columns[i], i // width
    matches = Matches(i, j, points.reach(low[i, j].double()), points.reach(high[i, j].double()))

    padding = (run.subjects.flatten() == 0).nonzero()[:, 0]
    for limits in (low, high):
        limits[i, j] = limits[padding] = torch.inf
    low, high = low.view(cells, width, -1), high.view(cells, width, -1)
    # Each match is two probes: one that looks along its row, and one that looks down its column.
    row_ranks, along = _screen(low, high, (place, i % width), matches)
    column_ranks, down = _screen(low.mT, high.mT, (place, j), matches)
    along = along._replace(i=i[along.probe])
    down = down._replace(
        probe=down.probe + len(i), i=place[down.probe] * width + down.j, j=j[down.probe]
    )

    ranks = torch.cat([row_ranks, column_ranks])
    pairs = Pairs(*map(torch.cat, zip(along, down, strict=True)))
    settle(points, run.screened.points, cell.screened.points, matches, pairs, ranks)
    hits = torch.stack([ranks < rank for rank in RANKS]).view(len(RANKS), 2, len(i))
    return ranks.new_zeros(len(RANKS), 2, cells).index_add_(2, place, hits.long())


def _screen(
    low: Tensor, high: Tensor, probes: tuple[Tensor, Tensor], matches: Matches
) -> tuple[Tensor, Pairs]:
    """For each probe, the entries that are surely as near as its match; and the pairs in doubt.

    The last axis is the gallery, and `probes` indexes the other two. A pair's `j` is its entry.
    """
    near, far = low.new_zeros(2, *low.shape[:2], 1)
    # Moved apart by more than their own rounding to float32.
    near[probes] = (matches.near * (1 - 2.0**-23)).float()[:, None]
    far[probes] = (matches.far * (1 + 2.0**-23)).float()[:, None]
    # Flags are floats, which are compared and summed much faster than booleans.
    sure = torch.le(high, near, out=torch.empty_like(low))
    possible = torch.le(low, far, out=torch.empty_like(low))
    ranks = sure.sum(2)[probes].long()

    unsure = undecided(ranks, possible.sum(2)[probes]).nonzero()[:, 0]
    first, second = probes[0][unsure], probes[1][unsure]
    row, entry = possible.sub_(sure)[first, second].nonzero().T
    where = first[row], second[row], entry
    return ranks, Pairs(unsure[row], row, entry, low[where].double(), high[where].double())
