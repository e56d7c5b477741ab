"""95% intervals over subjects.

One subject's probes succeed or fail together, so the sample is one of subjects, not of probes.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Interval = tuple[float, float]

_TAIL = 0.025
#: With fewer subjects, their variance says too little for an interval.
_MIN_SUBJECTS = 5


class Tally(NamedTuple):
    """A figure by subject: the weighted sum of the probes' scores, and the sum of their weights."""

    sums: Floats
    weights: Floats
    probes: float  #: how many probes of equal weight would be as informative

    @classmethod
    def of(cls, subjects: NDArray[np.integer], scores: Floats, weights: Floats) -> "Tally":
        """From each probe's subject number, its score from 0 to 1, and its weight."""
        probes = float(weights.sum() ** 2 / np.square(weights).sum())
        sums, totals = np.bincount(subjects, weights * scores), np.bincount(subjects, weights)
        return cls(sums.astype(float), totals.astype(float), probes)

    @classmethod
    def mean(cls, tallies: Sequence["Tally"]) -> "Tally":
        """The mean of several runs on the same subjects."""
        sums = np.mean([tally.sums / tally.weights.sum() for tally in tallies], 0)
        weights = np.mean([tally.weights / tally.weights.sum() for tally in tallies], 0)
        return cls(sums, weights, tallies[0].probes)

    def percent(self) -> float:
        return float(100 * (self.sums.sum() / self.weights.sum()))

    def interval(self) -> Interval | None:
        """Wilson's interval, at the sample size that gives the variance seen between subjects."""
        if (subjects := int(np.count_nonzero(self.weights))) < _MIN_SUBJECTS:
            return None
        share = min(self.percent() / 100, 1.0)
        variance = _variance(self._residuals(), subjects)
        low = _lower_limit(share, variance, subjects)
        return 100 * low, 100 * (1 - _lower_limit(1 - share, variance, subjects))

    def difference_interval(self, other: "Tally") -> Interval | None:
        """The interval of this figure less the other, which is on the same probes."""
        if (subjects := int(np.count_nonzero(self.weights))) < _MIN_SUBJECTS:
            return None
        error = math.sqrt(_variance(self._residuals() - other._residuals(), subjects))
        # Two runs that agree on every probe of a sample may still differ on a few others.
        margin = 100 * max(_student_t(subjects) * error + 0.5 / self.probes, _unseen(self.probes))
        difference = self.percent() - other.percent()
        return max(difference - margin, -100), min(difference + margin, 100)

    def _residuals(self) -> Floats:
        """How far each subject moves the figure."""
        return (self.sums - self.weights * self.percent() / 100) / self.weights.sum()


def _variance(residuals: Floats, subjects: int) -> float:
    return float(np.square(residuals).sum() * subjects / (subjects - 1))


def _lower_limit(share: float, variance: float, subjects: int) -> float:
    # Near 100% the variance is too small whenever the sample holds none of the hard subjects.
    limit = share * (1 - _unseen(subjects))
    if variance > 0 and 0 < share < 1:
        size = share * (1 - share) / variance
        corrected, spread = max(share - 0.5 / size, 0), _student_t(subjects) ** 2 / size
        root = math.sqrt(spread * corrected * (1 - corrected) + spread**2 / 4)
        limit = min(limit, (corrected + spread / 2 - root) / (1 + spread))
    return max(limit, 0.0)


def _unseen(size: float) -> float:
    """The largest share of a population that a sample of this size may well miss altogether."""
    return 1 - math.pow(_TAIL, 1 / size)


def _student_t(subjects: int) -> float:
    """The 97.5% quantile, by the Cornish-Fisher expansion."""
    z, freedom = NormalDist().inv_cdf(1 - _TAIL), subjects - 1
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
