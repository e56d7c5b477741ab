"""The kinds of report. Their members, such as `rank1` and `by_view`, read one long table."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa

from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data._runtime.tables import Table
from ccgr_data.catalog.probes import codes_of, nested_covariates, people_of
from ccgr_data.catalog.selection import GridSelection
from ccgr_data.datasets.ccgr import EASY, HARD, RETRIEVAL
from ccgr_data.evaluation.report import files, tables, upgrade
from ccgr_data.evaluation.report.report import Report, Scores, View
from ccgr_data.evaluation.report.scores import Group, Score

#: One figure, or one for each probe set.
BySet = dict[str, float] | float | None


def _figure(rows: list[Score]) -> Any:
    """A number, a dict by probe set, or None if the report lacks the figure."""
    values = {row.probe_set: row.percent for row in rows}
    return values.get("", values or None)


def _by_name(rows: Iterable[Score]) -> dict[str, float]:
    return {row.name: row.percent for row in rows}


def _by_probe_set(rows: list[Score]) -> dict[str, dict[str, float]]:
    return {name: _by_name(some) for name, some in groupby(rows, lambda row: row.probe_set)}


def _matrix(rows: list[Score]) -> dict[str, dict[str, float]]:
    lines = groupby(rows, lambda row: row.name)
    return {name: {row.against: row.percent for row in line} for name, line in lines}


def _curve(rows: list[Score]) -> list[float]:
    return [row.percent for row in rows]


def _groups(rows: list[Score]) -> dict[str, Group]:
    groups = groupby(rows, lambda row: (row.name, row.size or (0, 0)))
    return {name: Group.of_scores(scores, size) for (name, size), scores in groups}


class RetrievalScores(Scores):
    """Retrieval with any labels."""

    rank1 = View[float](_figure)
    rank5 = View[float](_figure)
    rank10 = View[float](_figure)
    map = View[float](_figure)
    minp = View[float](_figure)
    minp_authors = View[float](_figure)  #: by the formula behind CCGR's published figures
    cmc = View(_curve)  #: rank-1, rank-2 and so on, up to rank 100

    def _title(self) -> str:
        return f"{super()._title()}: {self.probes:,} probes, {self.gallery:,} in the gallery"


class CCGRReport(Report):
    """What CCGR's three protocols report."""

    by_age = View(_groups)
    by_gender = View(_groups)

    def probes_in(self, filters: Mapping[str, Any]) -> pa.Table:
        selection = GridSelection(dict(filters), people_of(self.per_probe))
        return self.per_probe.filter(selection.mask(codes_of(self.per_probe)))

    def covariate_curve(self) -> dict[int, Group]:
        """Figure 9: for each N that adds probes, the figures of the preset `covariates-N`."""
        masks = nested_covariates(codes_of(self.per_probe))
        return {count: Group.of(self.per_probe.filter(chosen)) for count, chosen in masks}

    def _breakdowns(self) -> Iterator[Table]:
        is_retrieval = self.protocol == RETRIEVAL.name
        yield from tables.ccgr_tables(self.scores, is_retrieval, self.comparable)
        yield tables.group_table("age group", self.by_age)
        yield tables.group_table("gender", self.by_gender)


class GridReport(CCGRReport):
    """Easy or hard. The hard figures are None under easy; the easy ones are None without NM1."""

    rank1_easy = View[float | None](_figure)
    rank1_hard = View[float | None](_figure)
    rank5_easy = View[float | None](_figure)
    rank5_hard = View[float | None](_figure)
    by_probe = View(_by_name)  #: each probe walk against NM1
    by_gallery = View(_by_name)  #: all other walks against each
    by_view = View(_by_name)  #: NM2 at each view against NM1
    walk_pairs = View(_matrix)  #: rank-1 of [probe walk][gallery walk]
    view_pairs = View(_matrix)  #: rank-1 of [NM2's view][NM1's view]


class RetrievalReport(RetrievalScores, CCGRReport):
    """Retrieval on CCGR's keys."""

    by_covariate = View(_by_name)
    by_group = View(_by_name)
    by_view = View(_by_name)
    by_layer = View(_by_name)


class DatasetReport(Report):
    """Another dataset. A figure is a dict by probe set, or a number if the one set has no name."""

    rank1 = View[BySet](_figure)
    rank5 = View[BySet](_figure)
    rank10 = View[BySet](_figure)
    rank20 = View[BySet](_figure)
    map = View[BySet](_figure)
    minp = View[BySet](_figure)
    reid_rank1 = View[BySet](_figure)
    reid_map = View[BySet](_figure)
    reid_minp = View[BySet](_figure)
    by_view = View(_by_probe_set)  #: cross-view rank-1 of [probe set][probe view]

    def to_dict(self) -> dict[str, Any]:
        """Without the figures that the protocol lacks."""
        fields = super().to_dict().items()
        return {name: v for name, v in fields if v is not None or name not in vars(DatasetReport)}

    def _breakdowns(self) -> Iterator[Table]:
        yield tables.probe_set_table(self.by_view)


AnyReport = GridReport | RetrievalReport | DatasetReport
_KINDS: dict[str, type[AnyReport]] = {
    EASY.name: GridReport,
    HARD.name: GridReport,
    RETRIEVAL.name: RetrievalReport,
}


def report_of(fields: Mapping[str, Any]) -> AnyReport:
    """The class that has the views of this protocol's figures."""
    return _KINDS.get(fields["protocol"], DatasetReport).model_validate(fields)


def load_report(folder: AnyPath) -> AnyReport:
    """The report that `report.save(folder)`, `ccgr evaluate --out` or `ccgr train` wrote.

    A run's report is refused if the run has changed since it was scored.
    """
    report = read_report(files.report_folder(folder))
    files.check_current(user_path(folder), report.provenance, "scores")
    return report


def read_report(folder: Path) -> AnyReport:
    """The report in this folder, whether or not it is current."""
    with upgrade.current_fields(folder) as fields:
        return report_of(fields)
