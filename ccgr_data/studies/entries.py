"""The rows of a comparison: runs on one test set, gathered where they differ only in seed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev

import numpy as np

from ccgr_data.errors import UsageError
from ccgr_data.evaluation import Report
from ccgr_data.evaluation.intervals import Interval, interval_of
from ccgr_data.evaluation.points import Floats
from ccgr_data.evaluation.probes import tallies


@dataclass(frozen=True)
class Entry:
    """One run, or several that differ only in seed. Intervals are over subjects, not seeds."""

    name: str
    reports: Sequence[Report]

    @property
    def headline(self) -> dict[str, float]:
        """The mean of each figure over the runs."""
        figures = self.reports[0].headline
        return {figure: fmean(r.headline[figure] for r in self.reports) for figure in figures}

    @property
    def deviations(self) -> dict[str, float]:
        """The sample standard deviation of each figure over the runs, if there are several."""
        figures = self.headline if len(self.reports) > 1 else {}
        return {figure: stdev(r.headline[figure] for r in self.reports) for figure in figures}

    def interval(self, figure: str, less: "Entry | None" = None) -> Interval | None:
        """95%, of the mean or of its difference from another's, on the same draws of subjects."""
        resampled, subjects = self._resampled[figure]
        return interval_of(resampled - (less._resampled[figure][0] if less else 0), subjects)

    @cached_property
    def _resampled(self) -> dict[str, tuple[Floats, int]]:
        runs = [tallies(report.per_probe) for report in self.reports]
        return {
            figure: (np.mean([run[figure].resampled() for run in runs], 0), len(tally.weights))
            for figure, tally in runs[0].items()
        }


def gather_seeds(reports: Mapping[str, Report]) -> list[Entry]:
    """In the order given. A seed that is already in an entry starts another."""
    groups: list[dict[str, Report]] = []
    for name, report in reports.items():
        for group in groups:
            if all(_differ_only_in_seed(report, other) for other in group.values()):
                group[name] = report
                break
        else:
            groups.append({name: report})
    return [Entry(_joint_name(group), list(group.values())) for group in groups]


def check_one_test_set(reports: Mapping[str, Report]) -> None:
    (first_name, first), *others = reports.items()
    for name, report in others:
        if report.protocol != first.protocol:
            raise UsageError(
                f"A comparison needs one protocol, but {first_name} is scored by {first.protocol} "
                f"and {name} by {report.protocol}. Score both alike with ccgr evaluate --protocol."
            )
        if report.synthetic != first.synthetic or not _same_test_set(first, report):
            raise UsageError(
                f"A comparison needs one test set, but {first_name} has {_describe(first)}, and "
                f"{name} has {_describe(report)}. Embed the same sequences for both, and score "
                "them with the same gallery and filters."
            )


def _same_test_set(a: Report, b: Report) -> bool:
    # Each modality of the paper's test set may lack a few sequences of its own.
    both_the_papers = not (a.caveat or b.caveat or a.filters or b.filters)
    same_subjects = a.per_probe["subject"].unique() == b.per_probe["subject"].unique()
    return a.test_set == b.test_set or (both_the_papers and same_subjects)


def _describe(report: Report) -> str:
    return (
        f"{len(report.per_probe):,} probes among {report.sequences:,} "
        f"{'synthetic ' if report.synthetic else ''}sequences (test set {report.test_set})"
    )


def _differ_only_in_seed(a: Report, b: Report) -> bool:
    if not (a.provenance and b.provenance):
        return False
    seeds = [origin.recipe.get("seed") for origin in (a.provenance, b.provenance)]
    best_step_varies = {"step": True} if a.provenance.recipe.get("validate") else {}
    first, second = (
        origin.model_dump(exclude={"root": True, "recipe": {"seed"}, **best_step_varies})
        for origin in (a.provenance, b.provenance)
    )
    scored_alike = (a.metric, a.flatten) == (b.metric, b.flatten)
    return None not in seeds and seeds[0] != seeds[1] and first == second and scored_alike


def _joint_name(names: Iterable[str]) -> str:
    first, *others = names
    return f"{first} ({1 + len(others)} seeds)" if others else first
