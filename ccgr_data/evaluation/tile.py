"""Rank-1 and rank-5 between one cell and a run of others, in both directions at once.

A probe's rank is the number of other gallery entries that are as near as its true match. Limits
on the distances settle most probes. The entries that could still change a score are measured
again, first in the embeddings' own precision and then, if need be, in float64.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ccgr_data.catalog.subjects import LAST_SUBJECT
from ccgr_data.evaluation.distances import PRODUCT_GAIN, exact, paired, paired_bounds
from ccgr_data.evaluation.points import Points
from ccgr_data.evaluation.screen import Screened, bounds

RANKS = (1, 5)


class Cells(NamedTuple):
    """Cells padded to one width. Padding has subject 0."""

    screened: Screened
    subjects: Tensor  # (cells, width)

    def cut(self, start: int, stop: int) -> "Cells":
        width = self.subjects.shape[1]
        return Cells(self.screened.cut(start * width, stop * width), self.subjects[start:stop])


def count_hits(points: Points, cell: Cells, run: Cells) -> Tensor:
    """(RANKS, 2, cells of the run): the hits with `cell` as the probes, then as the gallery."""
    cells, width = run.subjects.shape
    a, b = cell.screened.points, run.screened.points
    row_of = run.subjects.new_full((LAST_SUBJECT + 1,), -1)
    row_of[cell.subjects[0]] = torch.arange(len(a), device=a.device)
    rows = row_of[run.subjects.flatten()]
    # The true matches are a[i] and b[j]. Each is two probes: k from a's side, k + len(j) from b's.
    j = (rows >= 0).nonzero()[:, 0]
    i, place = rows[j], j // width
    near, far = map(points.reach, paired_bounds(a, b, i, j))

    low, high = bounds(cell.screened, run.screened)
    padding = (run.subjects.flatten() == 0).nonzero()[:, 0]
    for limits in (low, high):
        limits[i, j] = limits[:, padding] = torch.inf
    forth = _screen(low.view(-1, width), high.view(-1, width), i * cells + place, near, far)
    back = _screen(low.T, high.T, j, near, far)
    ranks = torch.cat([forth.ranks, back.ranks])

    # The pairs in doubt are a[x] and b[y], each on behalf of a probe.
    probe = torch.cat([forth.probe, back.probe + len(j)])
    x = torch.cat([i[forth.probe], back.entry])
    y = torch.cat([place[forth.probe] * width + forth.entry, j[back.probe]])
    if 0 < len(probe) <= low.numel() / PRODUCT_GAIN * 2:
        least, most = paired_bounds(a, b, x, y)
        nearer = most <= near[probe % len(j)]
        doubt = ~nearer & (least <= far[probe % len(j)])
        ranks.index_add_(0, probe, nearer.long())
        doubt &= _undecided(ranks, ranks.index_add(0, probe, doubt.long()))[probe]
        probe, x, y = probe[doubt], x[doubt], y[doubt]
    if len(probe):
        matches, match = (probe % len(j)).unique(return_inverse=True)
        reach = points.reach(paired(a, b, i[matches], j[matches], torch.float64))
        ranks.index_add_(0, probe, (_measure(a, b, x, y) <= reach[match]).long())

    hits = torch.stack([ranks < rank for rank in RANKS]).view(len(RANKS), 2, len(j))
    return ranks.new_zeros(len(RANKS), 2, cells).index_add_(2, place, hits.long())


class _Screening(NamedTuple):
    ranks: Tensor  # for each probe, the entries that are surely as near as its match
    probe: Tensor  # with `entry`: the pairs that could still change a score
    entry: Tensor


def _screen(low: Tensor, high: Tensor, rows: Tensor, near: Tensor, far: Tensor) -> _Screening:
    """Probe k has the limits in row `rows[k]`, and a match between `near[k]` and `far[k]`."""
    inner, outer = low.new_zeros(2, len(low), 1)
    # Moved apart by more than their own rounding to float32.
    inner[rows, 0], outer[rows, 0] = (near * (1 - 2.0**-23)).float(), (far * (1 + 2.0**-23)).float()
    flags = torch.empty_like(low)  # floats are compared and summed much faster than booleans
    surely = torch.le(high, inner, out=flags).sum(1)[rows].long()
    possibly = torch.le(low, outer, out=flags).sum(1)[rows].long()
    probes = _undecided(surely, possibly).nonzero()[:, 0]
    rows = rows[probes]
    which, entry = ((low[rows] <= outer[rows]) & (high[rows] > inner[rows])).nonzero().T
    return _Screening(surely, probes[which], entry)


def _undecided(least: Tensor, most: Tensor) -> Tensor:
    return torch.stack([(least < rank) & (most >= rank) for rank in RANKS]).any(0)


def _measure(a: Tensor, b: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if len(x) <= len(a) * len(b) / PRODUCT_GAIN:
        return paired(a, b, x, y, torch.float64)
    wanted = a.new_zeros(len(a), len(b), dtype=torch.bool)
    wanted[x, y] = True
    return exact(a, b, wanted)[x, y]
