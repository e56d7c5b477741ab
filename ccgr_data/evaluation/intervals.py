"""95% intervals, by a seeded bootstrap over subjects.

One subject's probes succeed or fail together, so subjects are drawn, not probes.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ccgr_data.evaluation.points import Floats

Interval = tuple[float, float]

_DRAWS = 4000
_DRAWS_AT_ONCE = 250


class Tally(NamedTuple):
    """A figure subject by subject: the weighted sum of each one's shares, and of its weights."""

    sums: Floats
    weights: Floats

    def percent(self) -> float:
        return float(100 * (self.sums.sum() / self.weights.sum()))

    def interval(self) -> Interval | None:
        """None with one subject, who shows nothing of how subjects differ."""
        count = len(self.weights)
        if count < 2:
            return None
        rng = np.random.default_rng(0)
        draws = (
            rng.integers(count, size=(_DRAWS_AT_ONCE, count))
            for _ in range(_DRAWS // _DRAWS_AT_ONCE)
        )
        figures = np.concatenate([self.sums[d].sum(1) / self.weights[d].sum(1) for d in draws])
        # Plain percentiles are too narrow for few subjects. They are widened as Student's t is.
        z = NormalDist().inv_cdf(0.975)
        t = z + (z**3 + z) / (4 * (count - 1))
        tail = NormalDist().cdf(-t * (count / (count - 1)) ** 0.5)
        low, high = 100 * np.quantile(figures, [tail, 1 - tail])
        return float(low), float(high)
