"""The rows of a comparison: runs on one test set, grouped where they differ only in seed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ccgr_data._runtime.tables import Value
from ccgr_data.errors import UsageError
from ccgr_data.evaluation.report.intervals import Interval, Tally
from ccgr_data.evaluation.report.tables import mean_of
from ccgr_data.evaluation.report.views import AnyReport, read_report
from ccgr_data.studies.runs import ComparedRun, Result, named_tallies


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
    dataset: str
    source: str = ""  #: its runs' digests and steps, and the settings that set it apart

    def on(self, dataset: str) -> "Entry":
        return replace(self, dataset=dataset)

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

    def value(self, figure: str) -> Value | None:
        """The mean and the deviation, as a table's cell."""
        return mean_of(self._values().get(figure, []), self.source)

    def interval(self, figure: str) -> Interval | None:
        """95%, of the mean."""
        return Tally.mean([result.tallies[figure] for result in self.results]).interval()

    def differences(self, other: "Entry") -> Differences:
        results, count = [*other.results, *self.results], len(other.results)
        if len({result.report.test_set for result in results}) == 1:
            found, shared = [result.tallies for result in results], None
        else:
            found, shared = _on_shared_probes(results)
        points, intervals = {}, {}
        for figure in found[0]:
            tallies = [run[figure] for run in found]
            theirs, ours = Tally.mean(tallies[:count]), Tally.mean(tallies[count:])
            points[figure] = ours.percent() - theirs.percent()
            intervals[figure] = ours.difference_interval(theirs)
        return Differences(points, intervals, shared)

    def _values(self) -> dict[str, list[float]]:
        values: dict[str, list[float]] = {}
        for report in self.reports:
            for figure, percent in report.headline.items():
                values.setdefault(figure, []).append(percent)
        return values


def _on_shared_probes(results: Sequence[Result]) -> tuple[list[dict[str, Tally]], int]:
    """Each result's tallies over the probes that all have. One table is in memory at a time."""

    def rows(like: pa.Table, result: Result) -> pa.Table:
        table = read_report(result.folder).per_probe
        return table.take(pc.index_in(_probe_ids(like), _probe_ids(table)).drop_null())

    first = reduce(rows, results[1:], read_report(results[0].folder).per_probe)
    # With the same weights too, runs that agree on every shared probe do not differ.
    weights = {name: first[name] for name in first.column_names if name.startswith("weight")}
    tables = (rows(first, result) for result in results)
    columns = (dict(zip(table.column_names, table.columns, strict=True)) for table in tables)
    return [named_tallies(pa.table(one | weights)) for one in columns], len(first)


def _probe_ids(table: pa.Table) -> pa.Array:
    names = [table[name] for name in ("probe_set", "key") if name in table.column_names]
    return pc.binary_join_element_wise(*names, "/").combine_chunks()


def group_seeds(runs: Sequence[ComparedRun], dataset: str) -> list[Entry]:
    """In the order given. A seed that is already in an entry starts another."""
    groups: list[list[ComparedRun]] = []
    for run in runs:
        if group := next((group for group in groups if all(map(run.is_seed_of, group))), None):
            group.append(run)
        else:
            groups.append([run])
    return [Entry(g[0].name + (f" ({len(g)} seeds)" if g[1:] else ""), g, dataset) for g in groups]


def check_one_test_set(runs: Sequence[ComparedRun], dataset: str) -> None:
    """Every pair is checked, since contents can only be compared within a modality."""
    results = {run.name: run.results[dataset] for run in runs if dataset in run.results}
    for (one, a), (other, b) in combinations(results.items(), 2):
        if a.report.protocol != b.report.protocol:
            raise UsageError(
                f"A comparison needs one protocol, but {one} is scored by {a.report.protocol} and "
                f"{other} by {b.report.protocol}. Score both alike with ccgr evaluate --protocol."
            )
        if not _same_keys(a, b):
            raise UsageError(
                f"A comparison needs one test set, but {one} has {_describe(a.report)}, and "
                f"{other} has {_describe(b.report)}. Embed the same sequences for both, and score "
                "them with the same gallery and filters."
            )
        if changed := _changed_contents(a.report, b.report):
            raise UsageError(
                f"A comparison needs one test set, but {one} and {other} were embedded from "
                f"different {' and '.join(changed)} data of {a.report.benchmark_title}, as when "
                "sequences were replaced in between. Embed both from the store as it is now: "
                "repeat each training command, or run ccgr embed."
            )


def _same_keys(a: Result, b: Result) -> bool:
    first, second = a.report, b.report
    # Each modality of a whole test set may lack a few sequences.
    both_whole = not any(report.caveat or report.filters for report in (first, second))
    alike = (a.subjects, a.tallies.keys(), first.rules) == (
        b.subjects,
        b.tallies.keys(),
        second.rules,
    )
    same_keys = first.test_set == second.test_set or (both_whole and alike)
    return same_keys and first.synthetic == second.synthetic


def _changed_contents(a: AnyReport, b: AnyReport) -> list[str]:
    """The modalities that both were embedded from, and whose sequences differ."""
    if a.test_set != b.test_set and a.contents.keys() != b.contents.keys():
        return []  # a modality that only one has narrowed its sequences, and so their digests
    return [name for name, digest in a.contents.items() if b.contents.get(name, digest) != digest]


def _describe(report: AnyReport) -> str:
    return (
        f"{report.probes:,} probes among {report.sequences:,} "
        f"{'synthetic ' if report.synthetic else ''}sequences "
        f"({report.protocol}, test set {report.test_set})"
    )
