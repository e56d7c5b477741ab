"""The rows of a comparison: runs on one test set, grouped where they differ only in seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from statistics import fmean, stdev
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ccgr_data.errors import UsageError
from ccgr_data.evaluation.provenance import CCGR
from ccgr_data.evaluation.report.intervals import Interval, Tally
from ccgr_data.evaluation.report.metrics import tallies
from ccgr_data.evaluation.report.report import AnyReport, read_report
from ccgr_data.studies.runs import ComparedRun, Result


class Differences(NamedTuple):
    """One entry less another, figure by figure, on the probes that they share."""

    points: dict[str, float]
    intervals: dict[str, Interval | None]
    shared_probes: int | None  #: None if they have the same probes


@dataclass(frozen=True)
class Entry:
    """One run, or several that differ only in seed. Intervals are over subjects, not seeds.

    The figures are those on `dataset`, and `entry.on("casia-b")` has those on another.
    """

    name: str
    runs: Sequence[ComparedRun]
    dataset: str = CCGR

    def on(self, dataset: str) -> "Entry":
        return Entry(self.name, self.runs, dataset)

    @property
    def results(self) -> list[Result]:
        """Empty if the runs are not scored on this dataset."""
        return [run.results[self.dataset] for run in self.runs if self.dataset in run.results]

    @property
    def reports(self) -> list[AnyReport]:
        """Each run's report, without the rows of `per_probe`."""
        return [result.report for result in self.results]

    @property
    def headline(self) -> dict[str, float]:
        """The mean of each figure over the runs."""
        return {figure: fmean(values) for figure, values in self._values().items()}

    @property
    def deviations(self) -> dict[str, float]:
        """The sample standard deviation of each figure over the runs, if there are several."""
        return {figure: stdev(values) for figure, values in self._values().items() if values[1:]}

    def interval(self, figure: str, less: "Entry | None" = None) -> Interval | None:
        """95%, of the mean or of its paired difference from another entry's."""
        if less:
            return self.differences(less).intervals[figure]
        return Tally.mean([result.tallies[figure] for result in self.results]).interval()

    def differences(self, other: "Entry") -> Differences:
        results, count = [*other.results, *self.results], len(other.results)
        if len({result.report.test_set for result in results}) == 1:
            found, shared = [result.tallies for result in results], None
        else:
            found, shared = _on_shared_probes(results)
        points, intervals = {}, {}
        for figure in found[0]:
            theirs, own = (
                Tally.mean([run[figure] for run in s]) for s in (found[:count], found[count:])
            )
            points[figure] = own.percent() - theirs.percent()
            intervals[figure] = own.difference_interval(theirs)
        return Differences(points, intervals, shared)

    def _values(self) -> dict[str, list[float]]:
        headlines = [report.headline for report in self.reports]
        return {figure: [one[figure] for one in headlines] for one in headlines for figure in one}


def _on_shared_probes(results: Sequence[Result]) -> tuple[list[dict[str, Tally]], int]:
    """Each result's tallies over the probes that all have. One table is in memory at a time."""

    def rows(result: Result, among: pa.Array | None = None) -> pa.Table:
        table = read_report(result.folder).per_probe
        return table if among is None else table.filter(pc.is_in(_probe_ids(table), among))

    first = reduce(
        lambda table, result: rows(result, _probe_ids(table)), results[1:], rows(results[0])
    )
    shared = _probe_ids(first)
    # With the same weights too, runs that agree on every shared probe do not differ.
    weights = [name for name in first.column_names if name.startswith("weight")]

    def reweighted(table: pa.Table) -> pa.Table:
        return pa.table(
            {name: (first if name in weights else table)[name] for name in table.column_names}
        )

    return [tallies(reweighted(rows(result, shared))) for result in results], len(shared)


def _probe_ids(table: pa.Table) -> pa.Array:
    names = [table[name] for name in ("probe_set", "key") if name in table.column_names]
    return pc.binary_join_element_wise(*names, "/").combine_chunks()


def group_seeds(runs: Sequence[ComparedRun]) -> list[Entry]:
    """In the order given. A seed that is already in an entry starts another."""
    groups: list[list[ComparedRun]] = []
    for run in runs:
        for group in groups:
            if all(_differ_only_in_seed(run, other) for other in group):
                group.append(run)
                break
        else:
            groups.append([run])
    return [Entry(g[0].name + (f" ({len(g)} seeds)" if g[1:] else ""), g) for g in groups]


def _differ_only_in_seed(a: ComparedRun, b: ComparedRun) -> bool:
    def the_rest(run: ComparedRun) -> object:
        origin = run.provenance
        is_validated = run.validation or run.settings.get("validate")  # each has its own best step
        step = origin and not is_validated and origin.step
        return (
            run.settings | {"seed": None},
            step,
            origin and (origin.trained_on, origin.training_data),
        )

    seeds = [run.settings.get("seed") for run in (a, b)]
    return None not in seeds and seeds[0] != seeds[1] and the_rest(a) == the_rest(b)


def check_one_test_set(runs: Sequence[ComparedRun], dataset: str) -> None:
    (first_name, first), *others = [
        (r.name, r.results[dataset]) for r in runs if dataset in r.results
    ]
    for name, result in others:
        if result.report.protocol != first.report.protocol:
            raise UsageError(
                f"A comparison needs one protocol, but {first_name} is scored by "
                f"{first.report.protocol} and {name} by {result.report.protocol}. Score both alike "
                "with ccgr evaluate --protocol."
            )
        if not _same_test_set(first, result):
            raise UsageError(
                f"A comparison needs one test set, but {first_name} has {_describe(first)}, and "
                f"{name} has {_describe(result)}. Embed the same sequences for both, and score "
                "them with the same gallery and filters."
            )


def _same_test_set(a: Result, b: Result) -> bool:
    first, second = a.report, b.report
    if a.dataset == CCGR and first.synthetic != second.synthetic:
        return False
    # Each modality of a whole test set may lack a few sequences of its own.
    both_whole = not any(one.caveat or getattr(one, "filters", None) for one in (first, second))
    alike = a.subjects == b.subjects and a.tallies.keys() == b.tallies.keys()
    same_rules = getattr(first, "rules", None) == getattr(second, "rules", None)
    return first.test_set == second.test_set or (both_whole and alike and same_rules)


def _describe(result: Result) -> str:
    report = result.report
    return (
        f"{result.probes:,} probes among {report.sequences:,} "
        f"{'synthetic ' if report.synthetic else ''}sequences "
        f"({report.protocol}, test set {report.test_set})"
    )
