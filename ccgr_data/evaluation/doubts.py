"""Settling the near ties that the screen leaves, with as few careful measurements as will do.

The true matches are measured first, then the pairs most likely to decide a probe, then the rest:
all in the embeddings' own precision. What is still in doubt after that is measured in float64.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ccgr_data.evaluation.distances import PRODUCT_GAIN, exact, paired, paired_bounds
from ccgr_data.evaluation.points import Points

RANKS = (1, 5)

# Smaller embeddings are measured in float64 in less time than it takes to choose among them.
_WORTH_CHOOSING = 128


class Matches(NamedTuple):
    """True matches a[i], b[j], with limits on their reach. Probe p has match p % len(i)."""

    i: Tensor
    j: Tensor
    near: Tensor
    far: Tensor


class Pairs(NamedTuple):
    """Pairs a[i], b[j] that may be as near as their probe's match. Sorted by probe."""

    probe: Tensor
    i: Tensor
    j: Tensor
    low: Tensor
    high: Tensor

    def take(self, mask: Tensor) -> "Pairs":
        index = mask.nonzero()[:, 0]
        return Pairs(*(field.index_select(0, index) for field in self))


def undecided(least: Tensor, most: Tensor) -> Tensor:
    """Which probes' scores depend on where between these limits their rank lies."""
    return torch.stack([(least < rank) & (most >= rank) for rank in RANKS]).any(0)


def settle(
    points: Points, a: Tensor, b: Tensor, matches: Matches, pairs: Pairs, ranks: Tensor
) -> None:
    """Add to each probe's `ranks` until it lies on the right side of each of RANKS."""
    many = len(a) * len(b) / PRODUCT_GAIN
    if len(pairs.probe) and points.values >= _WORTH_CHOOSING:
        needed = (pairs.probe.unique_consecutive() % len(matches.i)).unique()
        limits = paired_bounds(a, b, matches.i[needed], matches.j[needed])
        matches.near[needed], matches.far[needed] = map(points.reach, limits)
        pairs = _narrow(pairs, matches, ranks)
        for choosy in (True, True, False):
            if 0 < len(pairs.probe) <= 2 * many:
                chosen = _decisive(pairs, matches, ranks) if choosy else slice(None)
                limits = paired_bounds(a, b, pairs.i[chosen], pairs.j[chosen])
                pairs.low[chosen], pairs.high[chosen] = limits
                pairs = _narrow(pairs, matches, ranks)
    if not len(pairs.probe):
        return

    needed, match = (pairs.probe % len(matches.i)).unique(return_inverse=True)
    reach = points.reach(paired(a, b, matches.i[needed], matches.j[needed], torch.float64))
    if len(pairs.probe) <= many:
        distances = paired(a, b, pairs.i, pairs.j, torch.float64)
    else:
        wanted = a.new_zeros(len(a), len(b), dtype=torch.bool)
        wanted[pairs.i, pairs.j] = True
        distances = exact(a, b, wanted)[pairs.i, pairs.j]
    ranks.index_add_(0, pairs.probe, (distances <= reach[match]).long())


def _narrow(pairs: Pairs, matches: Matches, ranks: Tensor) -> Pairs:
    """Count the pairs that are now sure, and keep those that could still change a score."""
    nearer = pairs.high <= matches.near.repeat(2).index_select(0, pairs.probe)
    doubt = ~nearer & (pairs.low <= matches.far.repeat(2).index_select(0, pairs.probe))
    ranks.index_add_(0, pairs.probe, nearer.long())
    most = ranks.index_add(0, pairs.probe, doubt.long())
    return pairs.take(doubt & undecided(ranks, most).index_select(0, pairs.probe))


def _decisive(pairs: Pairs, matches: Matches, ranks: Tensor) -> Tensor:
    """The fewest pairs that would settle each probe, if their limits' midpoints are right.

    If the rank seems to be 3, that is the nearest pair, to show that it is at least 1, and all
    but the nearest four, to show that it is under 5. A wrong guess only costs another round.
    """
    reach = (matches.near + matches.far).repeat(2)[pairs.probe] / 2
    gap = (pairs.low + pairs.high) / 2 / reach - 1
    guess = ranks.index_add(0, pairs.probe, (gap <= 0).long())
    steps = ranks.new_tensor([0, *RANKS, len(gap) + RANKS[-1] + 1])
    step = torch.bucketize(guess, steps[1:-1], right=True)

    order = (pairs.probe + gap.clamp(-0.4, 0.4)).argsort()  # by probe, then from near to far
    place = torch.arange(len(gap), device=gap.device) - torch.searchsorted(pairs.probe, pairs.probe)
    rank = ranks[pairs.probe] + place + 1  # if this pair and those before it are nearer
    return order[(rank <= steps[step][pairs.probe]) | (rank >= steps[step + 1][pairs.probe])]
