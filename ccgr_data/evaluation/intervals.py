"""95% intervals, by a seeded bootstrap over subjects.

One subject's probes succeed or fail together, so subjects are drawn, not probes.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ccgr_data.evaluation.points import Floats

Interval = tuple[float, float]

_ROUNDS, _DRAWS_AT_ONCE = 16, 250
_FEWEST_SUBJECTS = 5


class Tally(NamedTuple):
    """A figure subject by subject: the weighted sum of each one's shares, and of its weights."""

    sums: Floats
    weights: Floats

    def percent(self) -> float:
        return float(100 * (self.sums.sum() / self.weights.sum()))

    def resampled(self) -> Floats:
        """The figure for each draw of subjects. Tallies of the same subjects get the same draws."""
        rng, count = np.random.default_rng(0), len(self.weights)
        draws = (rng.integers(count, size=(_DRAWS_AT_ONCE, count)) for _ in range(_ROUNDS))
        return 100 * np.concatenate([self.sums[d].sum(1) / self.weights[d].sum(1) for d in draws])

    def interval(self) -> Interval | None:
        return interval_of(self.resampled(), len(self.weights))


def interval_of(resampled: Floats, subjects: int) -> Interval | None:
    """None for too few subjects: the truth would often lie outside the range of them all."""
    if subjects < _FEWEST_SUBJECTS:
        return None
    # Plain percentiles are too narrow for few subjects. They are widened as Student's t is.
    z = NormalDist().inv_cdf(0.975)
    t = z + (z**3 + z) / (4 * (subjects - 1))
    tail = NormalDist().cdf(-t * (subjects / (subjects - 1)) ** 0.5)
    low, high = np.quantile(resampled, [tail, 1 - tail])
    return float(low), float(high)
