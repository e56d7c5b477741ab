"""The result of `evaluate`. Every figure is in percent."""

import json
from collections.abc import Callable, Iterator, Mapping
from inspect import getmembers
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

import pyarrow as pa
from pydantic import ConfigDict, Field, JsonValue
from pydantic_core import to_jsonable_python

from ccgr_data._runtime.figures import PICTURE_FORMATS, can_draw
from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data._runtime.names import Record, choose
from ccgr_data._runtime.ranks import current_rank
from ccgr_data._runtime.tables import Table, csv_text, html_page, show
from ccgr_data.catalog.paper import MATRICES, matrix_rows
from ccgr_data.datasets import DATASETS, DatasetInfo
from ccgr_data.datasets.protocol import CCGR_PROTOCOLS
from ccgr_data.datasets.published import Published
from ccgr_data.evaluation.provenance import Provenance
from ccgr_data.evaluation.report import files, plots, tables, upgrade
from ccgr_data.evaluation.report.intervals import Interval
from ccgr_data.evaluation.report.scores import Group, Measure, Score
from ccgr_data.keys import KeySpace
from ccgr_data.selection import Selection

if TYPE_CHECKING:
    from matplotlib.figure import Figure

T = TypeVar("T")


class View(Generic[T]):
    """A member that `read`s the rows of the breakdown, or of the figure, that it is named after."""

    def __init__(self, read: Callable[[list[Score]], T]) -> None:
        self.read = read

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, report: "Scores | None", owner: type | None = None) -> T:
        if report is None:
            return self  # type: ignore[return-value]
        return self.read([row for row in report.scores if (row.by or row.figure) == self.name])


class Scores(Record):
    """What every scoring gives. `scores` has every figure, and the other members are its views."""

    model_config = ConfigDict(arbitrary_types_allowed=True, ignored_types=(View,))

    scores: tuple[Score, ...] = Field(repr=False)
    per_probe: pa.Table = Field(repr=False, exclude=True)
    probes: int
    gallery: int | None = None
    skipped: int = Field(default=0, description="Probes with no true match under retrieval.")

    @property
    def measures(self) -> dict[Measure, Score]:
        """The rows of the headline figures."""
        return {score.measure: score for score in self.scores if not score.by}

    @property
    def headline(self) -> dict[str, float]:
        """The main figures. That of a probe set has a name such as "rank1 CL"."""
        return {str(measure): score.percent for measure, score in self.measures.items()}

    @property
    def intervals(self) -> dict[str, Interval]:
        """95%, of each headline figure."""
        return {str(name): one.interval for name, one in self.measures.items() if one.interval}

    def to_dict(self) -> dict[str, Any]:
        """Everything but the matrices and `per_probe`, as `ccgr evaluate --json` prints it."""
        names = [name for name, _ in getmembers(type(self), lambda one: isinstance(one, View))]
        names = [name for name in (*names, "intervals") if name not in MATRICES]
        views = {name: getattr(self, name) for name in names}
        return self.model_dump(mode="json", exclude={"scores"}) | to_jsonable_python(views)

    def __str__(self) -> str:
        lines = []
        for measure, score in self.measures.items():
            span = score.interval and " (95% interval {:.2f} to {:.2f})".format(*score.interval)
            lines.append(f"{measure.label} {score.percent:.2f}%{span or ''}")
        return "\n".join([self._title(), *lines, *self._notes()])

    def _repr_html_(self) -> str:
        summary = tables.headline_table(self._title(), self.measures.values())
        return html_page([summary, *self._tables()], self._notes())

    def _title(self) -> str:
        return "Scores"

    def _notes(self) -> Iterator[str]:
        """What a reader must know about the figures."""
        if self.skipped:
            yield f"Skipped {self.skipped:,} probe(s) that have no true match in the gallery."

    def _tables(self) -> Iterator[Table]:
        yield from ()


class Report(Scores):
    """What every protocol reports."""

    protocol: str
    dataset: str = Field(description="As `--dataset` names it, or else the protocol's name.")
    benchmark: str = Field(description="`dataset`, with `+PROTOCOL` if that is not its own.")
    metric: Literal["euclidean", "cosine"]
    flatten: bool
    precision: Literal["float32", "float64"] | None
    subjects: int
    sequences: int
    left_out: int = Field(default=0, description="Embedded subjects outside the test set.")
    unmatched: int = Field(default=0, description="Sequences whose condition fits no pattern.")
    filters: dict[str, list[JsonValue]] = Field(default={}, description="What chose the probes.")
    synthetic: bool = Field(description="Of the test data.")
    test_set: str = Field(repr=False, description="A digest of the probes' and gallery's keys.")
    rules: str | None = Field(default=None, repr=False, description="A digest of the protocol.")
    caveat: str | None = Field(description="How the test set differs from the whole one.")
    provenance: Provenance | None = Field(default=None, repr=False)
    seen_subjects: int | None = Field(
        default=None, description="How many of the subjects the model trained on, if known."
    )

    @property
    def contents(self) -> dict[str, str]:
        """A digest of the embedded sequences for each modality, where it is known."""
        return self.provenance.contents if self.provenance else {}

    @property
    def leak(self) -> str | None:
        """In words, that the model trained on subjects who are scored here, if it did."""
        if not self.seen_subjects:
            return None
        return f"the model trained on {self.seen_subjects} of the {self.subjects} subjects"

    @property
    def caveats(self) -> list[str]:
        """Every reason why these figures cannot be compared with the published ones."""
        origin = self.provenance
        transform = origin and origin.test_transform
        reasons = (
            self.leak,
            self.synthetic and "the test data is synthetic",
            origin and origin.synthetic_training and "the model trained on synthetic data",
            transform and f"the test data went through {transform}, which is not the run's own",
            self.caveat,
            self.filters and f"the probes are chosen by {', '.join(self.filters)}",
        )
        return [reason for reason in reasons if isinstance(reason, str) and reason]

    @property
    def comparable(self) -> bool:
        """Whether these figures can be compared with the published ones."""
        return not self.caveats

    @property
    def published(self) -> tuple[Published, ...]:
        """The published scores on this dataset, if these figures can be compared with them."""
        known = DATASETS.get(self.benchmark)
        return known.published if known and self.comparable else ()

    @property
    def benchmark_title(self) -> str:
        """Such as "CCGR-Mini", or "CASIA-B (lab)" under a protocol that is not the dataset's."""
        label = self.protocol
        if self.benchmark == self.dataset:
            label = DATASETS[self.dataset].protocol_label if self.dataset in DATASETS else ""
        return dataset_title(self.dataset) + (f" ({label})" if label else "")

    @property
    def folder_name(self) -> str:
        """Where a run keeps this report, unless it is the one on the run's own test set."""
        return DatasetInfo(name=self.benchmark, title="").folder_name

    @property
    def heading(self) -> str:
        """The dataset and its protocol, in words."""
        name = self.protocol.capitalize() if self.protocol in CCGR_PROTOCOLS else self.protocol
        if self.protocol == self.dataset:
            return f"{self.benchmark_title} protocol"
        return f"{dataset_title(self.dataset)}, {name} protocol"

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"comparable": self.comparable, "caveats": self.caveats}

    def subset(self, **filters: object) -> Group:
        """The figures of the probes that pass the filters, with no new scoring.

        report.subset(containing="CL", age=">60").headline
        """
        return Group.of(self.probes_in(filters))

    def probes_in(self, filters: Mapping[str, Any]) -> pa.Table:
        """The rows of `per_probe` that pass the filters."""
        space = KeySpace.of((keys := self.per_probe["key"]).to_pylist())
        selection = Selection(space, dict(filters), test=space.subjects)
        return self.per_probe.filter(selection.mask(space.parse_all(keys)))

    def show(self) -> None:
        """Print the tables. Under torchrun, only rank 0 does."""
        if current_rank().rank == 0:
            show(*self._tables(), str(self))

    def save(self, folder: AnyPath, pictures: str = "png") -> list[Path]:
        """Write JSON, CSV, `probes.parquet` and, if matplotlib is installed, PNG or PDF pictures.

        Returns the files written. Under torchrun, only rank 0 writes.
        """
        ending = choose("picture format", pictures, PICTURE_FORMATS)
        if current_rank().rank != 0:
            return []
        # These go in every row, so that no selection of rows loses them.
        stamp = self.provenance.stamp() if self.provenance else {}
        rows = tables.score_rows(self.scores)
        texts = {"scores.csv": csv_text(rows, caveats="; ".join(self.caveats), **stamp)}
        for name, matrix in self._matrices().items():
            texts[f"{name}.csv"] = csv_text(matrix_rows(matrix), caveats=self.leak, **stamp)
        texts[files.SCORES] = json.dumps(self.to_dict(), indent=2) + "\n"
        figures = {f"{name}.{ending}": plot for name, plot in self._plots()} if can_draw() else {}
        fields = json.dumps(
            {"format_version": upgrade.FORMAT_VERSION, **self.model_dump(mode="json")}
        )
        return files.write_report(user_path(folder), fields, self.per_probe, texts, figures, stamp)

    def _matrices(self) -> dict[str, dict[str, dict[str, float]]]:
        return {name: matrix for name in MATRICES if (matrix := getattr(self, name, None))}

    def _plots(self) -> Iterator[tuple[str, "Figure"]]:
        for name, matrix in self._matrices().items():
            yield name, plots.heat_map(name, matrix, self.caveats)
        if curve := getattr(self, "cmc", None):
            yield "cmc", plots.cmc_curve(curve, self.caveats)

    def _title(self) -> str:
        return (
            f"{self.heading} on {self.sequences:,} {'synthetic ' if self.synthetic else ''}"
            f"sequences of {self.subjects:,} subjects "
            f"({self.metric}, {'flattened' if self.flatten else 'by parts'})"
        )

    def _notes(self) -> Iterator[str]:
        if self.left_out:
            yield f"Left out {self.left_out:,} subject(s) who are not in the test set."
        if self.unmatched:
            yield f"Left out {self.unmatched:,} sequence(s) whose condition fits no probe set."
        if self.filters:
            subjects = len(self.per_probe["subject"].unique())
            yield f"The filters chose {self.probes:,} probes of {subjects} subject(s)."
        yield from super()._notes()
        if not self.comparable:
            yield f"This score is not comparable with the paper's: {'; '.join(self.caveats)}."

    def _tables(self) -> Iterator[Table]:
        for table in self._breakdowns():
            if table.rows:
                yield table._replace(notes=[self.leak]) if self.leak else table
        if self.published:
            yield tables.published_table(self.published, self.measures)

    def _breakdowns(self) -> Iterator[Table]:
        yield from ()


def dataset_title(name: str) -> str:
    return DATASETS[name].title if name in DATASETS else name
