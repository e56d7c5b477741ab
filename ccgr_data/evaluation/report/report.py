"""The result of `evaluate`. Every figure is in percent."""

import json
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import pyarrow as pa
from pydantic import Field, JsonValue
from rich.console import Console
from rich.table import Table

from ccgr_data._runtime.figures import PICTURE_FORMATS, can_draw
from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data._runtime.ranks import current_rank
from ccgr_data.catalog import COVARIATES
from ccgr_data.catalog.names import choose
from ccgr_data.catalog.presets import preset_mask
from ccgr_data.catalog.selection import Selection
from ccgr_data.evaluation.provenance import Provenance
from ccgr_data.evaluation.report import files, plots, published, tables
from ccgr_data.evaluation.report.metrics import LABELS, Group, Matrix, RetrievalScores, Scores
from ccgr_data.evaluation.report.probes import codes_of, people_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: One figure, or one for each probe set.
BySet = dict[str, float] | float | None


class Report(Scores):
    """What every protocol reports."""

    #: The fields that are saved as files of their own.
    MATRICES: ClassVar[tuple[str, ...]] = ()

    protocol: str
    metric: Literal["euclidean", "cosine"]
    flatten: bool
    precision: Literal["float32", "float64"]
    subjects: int
    sequences: int
    synthetic: bool
    test_set: str = Field(repr=False, description="A digest of the probes' and gallery's keys.")
    caveat: str | None = Field(
        description="How the test set differs from the whole one, if it does."
    )
    provenance: Provenance | None = Field(repr=False)

    @property
    def leak(self) -> str | None:
        """In words, that the model trained on subjects who are scored here, if it did."""
        return None

    @property
    def caveats(self) -> list[str]:
        """Every reason why these figures cannot be compared with the published ones."""
        synthetic = "the data is synthetic" if self.synthetic else None
        return [reason for reason in (self.leak, synthetic, self.caveat) if reason]

    @property
    def comparable(self) -> bool:
        """Whether these figures can be compared with the published ones."""
        return not self.caveats

    def to_dict(self) -> dict[str, Any]:
        """Everything but the matrices and `per_probe`, as `ccgr evaluate --json` prints it."""
        fields = self.model_dump(mode="json", exclude=set(self.MATRICES))
        return fields | {"comparable": self.comparable, "caveats": self.caveats}

    def __str__(self) -> str:
        return "\n".join([self._title(), super().__str__(), *self._notes()])

    def show(self) -> None:
        """Print the tables. Under torchrun, only rank 0 does."""
        if current_rank().rank == 0:
            console = Console(markup=False, highlight=False, emoji=False)
            for table in self._all_tables():
                console.print(table, "")
            console.print(str(self), soft_wrap=True)

    def save(self, folder: AnyPath, pictures: str = "png") -> list[Path]:
        """Write JSON, CSV, `probes.parquet` and, if matplotlib is installed, PNG or PDF pictures.

        Returns the files written. Under torchrun, only rank 0 writes.
        """
        ending = choose("picture format", pictures, PICTURE_FORMATS)
        if current_rank().rank != 0:
            return []
        # These go in every row, so that no selection of rows loses them.
        stamp = self.provenance.stamp() if self.provenance else {}
        scores = tables.csv_text(list(self._score_rows()), caveats="; ".join(self.caveats), **stamp)
        texts = {"scores.csv": scores}
        for name in self.MATRICES:
            if matrix := getattr(self, name):
                rows = tables.matrix_rows(matrix)
                texts[f"{name}.csv"] = tables.csv_text(rows, caveats=self.leak, **stamp)
        texts[files.SCORES] = json.dumps(self.to_dict(), indent=2) + "\n"
        figures = {f"{name}.{ending}": plot for name, plot in self._plots()} if can_draw() else {}
        fields = self.model_dump_json()
        return files.write_report(user_path(folder), fields, self.per_probe, texts, figures, stamp)

    def _score_rows(self) -> Iterator[tables.Row]:
        yield "figure", "name", "percent", "low", "high"
        for figure, value in self.headline.items():
            name, _, probe_set = figure.partition(" ")
            yield name, probe_set, value, *self.intervals.get(figure, ("", ""))

    def _plots(self) -> Iterator[tuple[str, "Figure"]]:
        for name in self.MATRICES:
            if matrix := getattr(self, name):
                yield name, plots.heat_map(name, matrix, self.caveats)

    def _html(self) -> Iterator[str]:
        yield from super()._html()
        yield from map(tables.as_html, self._all_tables())

    def _all_tables(self) -> Iterator[Table]:
        return self._tables()

    def _title(self) -> str:
        return (
            f"{tables.protocol_title(self.protocol)} on {self.sequences:,} "
            f"{'synthetic ' if self.synthetic else ''}sequences of {self.subjects} subjects "
            f"({self.metric}, {'flattened' if self.flatten else 'by parts'})"
        )

    def _notes(self) -> Iterator[str]:
        if not self.comparable:
            yield f"This score is not comparable with the paper's: {'; '.join(self.caveats)}."

    @abstractmethod
    def _tables(self) -> Iterator[Table]: ...


class CCGRReport(Report):
    """What CCGR's three protocols report."""

    #: The fields that give rank-1 by covariate, view and so on.
    BREAKDOWNS: ClassVar[tuple[str, ...]] = ()

    protocol: Literal["easy", "hard", "retrieval"]
    filters: dict[str, list[JsonValue]] = Field(description="The filters that chose the probes.")
    seen_subjects: int | None = Field(
        description="How many of the subjects the model trained on. None means unknown."
    )
    by_age: dict[str, Group] = Field(repr=False)
    by_gender: dict[str, Group] = Field(repr=False)

    @property
    def leak(self) -> str | None:
        if not self.seen_subjects:
            return None
        return f"the model trained on {self.seen_subjects} of the {self.subjects} subjects"

    @property
    def caveats(self) -> list[str]:
        filtered = [f"the probes are chosen by {', '.join(self.filters)}"] if self.filters else []
        return super().caveats + filtered

    def subset(self, **filters: object) -> Group:
        """The figures of the probes that pass the filters, with no new scoring.

        report.subset(containing="CL", age=">60").headline
        """
        return Group.of(self.probes_in(Selection(**filters)))

    def probes_in(self, selection: Selection) -> pa.Table:
        """The selected rows of `per_probe`."""
        codes = codes_of(self.per_probe)
        return self.per_probe.filter(
            selection.mask(codes, people_of(self.per_probe), lambda: codes)
        )

    def covariate_curve(self) -> dict[int, Group]:
        """Figure 9: for each N that adds probes, the figures of the preset `covariates-N`."""
        codes, curve, before = codes_of(self.per_probe), {}, 0
        for count in range(1, len(COVARIATES) + 1):
            chosen = preset_mask(f"covariates-{count}", codes, codes)
            if chosen.sum() > before:
                curve[count], before = Group.of(self.per_probe.filter(chosen)), chosen.sum()
        return curve

    def _score_rows(self) -> Iterator[tables.Row]:
        yield from super()._score_rows()
        for field in self.BREAKDOWNS:
            yield from (
                (field, name, value, "", "") for name, value in getattr(self, field).items()
            )
        for field, groups in (("by_age", self.by_age), ("by_gender", self.by_gender)):
            for name, group in groups.items():
                for figure, value in group.headline.items():
                    yield f"{figure}_{field}", name, value, *group.intervals.get(figure, ("", ""))

    def _all_tables(self) -> Iterator[Table]:
        people = {"age group": self.by_age, "gender": self.by_gender}
        for table in (*self._tables(), *tables.group_tables(people)):
            table.caption = self.leak or table.caption
            yield table

    def _notes(self) -> Iterator[str]:
        if self.filters:
            subjects = len(self.per_probe["subject"].unique())
            yield f"The filters chose {len(self.per_probe):,} probes of {subjects} subject(s)."
        yield from super()._notes()


class GridReport(CCGRReport):
    """Easy or hard. The hard figures are None under easy; the easy ones are None without NM1."""

    BREAKDOWNS = ("by_probe", "by_gallery", "by_view")
    MATRICES = ("walk_pairs", "view_pairs")

    rank1_easy: float | None = None
    rank1_hard: float | None = None
    rank5_easy: float | None = None
    rank5_hard: float | None = None
    by_probe: dict[str, float] = Field(repr=False, description="Each probe walk against NM1.")
    by_gallery: dict[str, float] = Field(repr=False, description="All other walks against each.")
    by_view: dict[str, float] = Field(repr=False, description="NM2 at each view against NM1.")
    walk_pairs: Matrix = Field(repr=False, description="Rank-1 of [probe walk][gallery walk].")
    view_pairs: Matrix = Field(repr=False, description="Rank-1 of [NM2's view][NM1's view].")

    def _tables(self) -> Iterator[Table]:
        yield from tables.walk_tables(self.by_probe, beside_paper=self.comparable)
        if self.by_view:
            yield tables.view_table("Table 7: views, rank-1 of NM2 against NM1", self.by_view)
        if self.comparable:
            yield tables.published_view_table(self.by_view)
            yield tables.published_table(self.headline, published.FULL)


class RetrievalReport(RetrievalScores, CCGRReport):
    """Retrieval on CCGR's keys."""

    BREAKDOWNS = ("by_covariate", "by_group", "by_view", "by_layer")

    by_covariate: dict[str, float] = Field(repr=False)
    by_group: dict[str, float] = Field(repr=False)
    by_view: dict[str, float] = Field(repr=False)
    by_layer: dict[str, float] = Field(repr=False)

    def _tables(self) -> Iterator[Table]:
        yield tables.covariate_table(self.by_covariate, self.by_group)
        yield tables.view_table("Rank-1 by the probe's view", self.by_view, self.by_layer)
        if self.comparable:
            yield tables.published_table(self.headline, published.MINI)

    def _plots(self) -> Iterator[tuple[str, "Figure"]]:
        yield "cmc", plots.cmc_curve(self.cmc, self.caveats)


class DatasetReport(Report):
    """Another dataset. A figure is a dict by probe set, or a number if the probes were listed."""

    rank1: BySet
    rank5: BySet
    rank10: BySet = None
    map: BySet = None
    minp: BySet = None
    reid_rank1: BySet = None
    reid_map: BySet = None
    reid_minp: BySet = None
    by_view: Matrix = Field(repr=False, description="Cross-view rank-1 of [probe set][probe view].")
    rules: str = Field(repr=False, description="A digest of the protocol and its listed probes.")
    skipped: int = Field(description="Probes that retrieval leaves out, for lack of a true match.")
    left_out: int = Field(description="Embedded subjects who are not in the test set.")

    @property
    def headline(self) -> dict[str, float]:
        """Every figure. That of a probe set has a name such as "rank1 CL"."""
        figures = {name: getattr(self, name, None) for name in LABELS}
        return {
            f"{name} {probe_set}".rstrip(): value
            for name, values in figures.items()
            if values is not None
            for probe_set, value in (values if isinstance(values, dict) else {"": values}).items()
        }

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict()
        return {name: v for name, v in fields.items() if v is not None or name not in LABELS}

    def _tables(self) -> Iterator[Table]:
        if self.by_view:
            yield tables.probe_set_table(self.by_view)

    def _notes(self) -> Iterator[str]:
        if self.left_out:
            yield f"Left out {self.left_out:,} subject(s) who are not in the test set."
        if self.skipped:
            yield f"Retrieval skipped {self.skipped:,} probe(s) that have no true match."
        yield from super()._notes()


AnyReport = GridReport | RetrievalReport | DatasetReport


def load_report(folder: AnyPath) -> AnyReport:
    """The report that `report.save(folder)`, `ccgr evaluate --out` or `ccgr train` wrote.

    A run's report is refused if the run has changed since it was scored.
    """
    report = read_report(files.report_folder(folder))
    files.check_current(user_path(folder), report.provenance, "scores")
    return report


def read_report(folder: Path) -> AnyReport:
    """The report in this folder, whether or not it is current."""
    kinds = {"easy": GridReport, "hard": GridReport, "retrieval": RetrievalReport}
    with files.saved_fields(folder) as fields:
        kind: type[AnyReport] = kinds.get(fields["protocol"], DatasetReport)  # type: ignore[assignment]
        return kind.model_validate(fields)
