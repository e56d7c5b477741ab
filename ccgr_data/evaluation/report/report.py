"""The result of `evaluate`. Every figure is in percent."""

from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal

import pyarrow as pa
from pydantic import Field, JsonValue
from rich.console import Console
from rich.table import Table

from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data._runtime.ranks import current_rank
from ccgr_data.catalog import COVARIATES
from ccgr_data.catalog.presets import preset_mask
from ccgr_data.catalog.selection import Selection
from ccgr_data.evaluation import published, saving, tables
from ccgr_data.evaluation.averages import Matrix
from ccgr_data.evaluation.probes import codes_of, people_of
from ccgr_data.evaluation.provenance import Provenance
from ccgr_data.evaluation.scores import Group, RetrievalScores, Scores


class Report(Scores):
    """What every protocol reports."""

    #: The fields that give rank-1 by some name, and those that give it by two.
    BREAKDOWNS: ClassVar[tuple[str, ...]] = ()
    MATRICES: ClassVar[tuple[str, ...]] = ()

    protocol: Literal["easy", "hard", "retrieval"]
    metric: Literal["euclidean", "cosine"]
    flatten: bool
    precision: Literal["float32", "float64"]
    subjects: int
    sequences: int
    synthetic: bool
    filters: dict[str, list[JsonValue]] = Field(description="Those that chose the probes.")
    test_set: str = Field(repr=False, description="A digest of the probes' and gallery's keys.")
    caveat: str | None = Field(description="How the test set differs from the paper's, if it does.")
    provenance: Provenance | None = Field(repr=False)
    seen_subjects: int | None = Field(
        description="How many of the subjects the model trained on. None means unknown."
    )
    by_age: dict[str, Group] = Field(repr=False)
    by_gender: dict[str, Group] = Field(repr=False)

    @property
    def leak(self) -> str | None:
        """In words, that the model trained on subjects who are scored here, if it did."""
        if not self.seen_subjects:
            return None
        return f"the model trained on {self.seen_subjects} of the {self.subjects} subjects"

    @property
    def caveats(self) -> list[str]:
        """Every reason why these figures may not stand beside the published ones."""
        synthetic = "the data is synthetic" if self.synthetic else None
        filtered = f"the probes are chosen by {', '.join(self.filters)}" if self.filters else None
        return [reason for reason in (self.leak, synthetic, self.caveat, filtered) if reason]

    @property
    def comparable(self) -> bool:
        """Whether these figures may stand beside the published ones."""
        return not self.caveats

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
        return [] if current_rank().rank else saving.save(self, user_path(folder), pictures)

    def _html(self) -> Iterator[str]:
        yield from super()._html()
        yield from map(tables.as_html, self._all_tables())

    def _all_tables(self) -> Iterator[Table]:
        people = {"age group": self.by_age, "gender": self.by_gender}
        for table in (*self._tables(), *tables.group_tables(people)):
            table.caption = self.leak or table.caption
            yield table

    def _title(self) -> str:
        return (
            f"{self.protocol.capitalize()} protocol on {self.sequences:,} "
            f"{'synthetic ' if self.synthetic else ''}sequences of {self.subjects} subjects "
            f"({self.metric}, {'flattened' if self.flatten else 'by parts'})"
        )

    def _notes(self) -> Iterator[str]:
        if self.filters:
            subjects = len(self.per_probe["subject"].unique())
            yield f"The filters chose {len(self.per_probe):,} probes of {subjects} subject(s)."
        if not self.comparable:
            yield f"This score is not comparable with the paper's: {'; '.join(self.caveats)}."

    @abstractmethod
    def _tables(self) -> Iterator[Table]: ...


class GridReport(Report):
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


class RetrievalReport(RetrievalScores, Report):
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
