"""Coverage, in seeded simulations of subjects whose true score is known."""

from statistics import fmean

import numpy as np
import pytest

from ccgr_data.evaluation.report.intervals import Tally


def tally(hits):
    """From (subjects, probes)."""
    subjects = np.arange(len(hits)).repeat(hits.shape[1])
    return Tally.of(subjects, hits.ravel().astype(float), np.ones(hits.size))


@pytest.mark.parametrize("true", [0.05, 0.5, 0.8, 0.9, 0.95, 0.98, 0.995])
@pytest.mark.parametrize(
    ("subjects", "probes", "alike"),
    [(30, 1, 1), (5, 1, 1), (10, 8, 5), (30, 50, 0.5), (100, 20, 20)],
)
def test_coverage_is_at_least_93_percent(true, subjects, probes, alike):
    """The smaller `alike` is, the more the failures belong to a few subjects."""
    rng, intervals = np.random.default_rng(0), []
    for _ in range(1000):
        chances = rng.beta(true * alike, (1 - true) * alike, (subjects, 1))
        intervals.append(tally(rng.random((subjects, probes)) < chances).interval())
    assert fmean(low <= 100 * true <= high for low, high in intervals) >= 0.93
    assert all(0 <= low < high <= 100 for low, high in intervals)


def test_no_failure_gives_the_exact_binomial_limit():
    assert tally(np.ones((30, 1))).interval() == pytest.approx((88.43, 100), abs=0.01)
    assert tally(np.ones((4, 100))).interval() is None


def test_on_a_test_set_of_ccgrs_size_it_is_the_usual_interval():
    rng = np.random.default_rng(0)
    hits = rng.random((399, 50)) < rng.beta(4, 6, (399, 1))
    usual = 2 * 196 * hits.mean(1).std(ddof=1) / 399**0.5
    assert np.ptp(tally(hits).interval()) == pytest.approx(usual, rel=0.03)


@pytest.mark.parametrize(("subjects", "probes"), [(30, 1), (30, 20), (200, 5)])
@pytest.mark.parametrize(("first", "second"), [(0.95, 0.95), (0.99, 0.93), (0.6, 0.5)])
def test_paired_coverage_is_at_least_93_percent(first, second, subjects, probes):
    rng, covered = np.random.default_rng(0), []
    for _ in range(1000):
        luck = rng.random((subjects, probes))
        other = np.where(rng.random(luck.shape) < 0.3, rng.random(luck.shape), luck)
        low, high = tally(luck < first).difference_interval(tally(other < second))
        covered.append(low <= 100 * (first - second) <= high)
    assert fmean(covered) >= 0.93
