"""The result of `evaluate`. Every figure is in percent."""

import csv
import json
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from io import StringIO
from pathlib import Path
from typing import Any, Literal

from pydantic import Field
from rich.console import Console
from rich.table import Table

from ccgr_data._runtime.figures import can_draw, save_figure
from ccgr_data._runtime.files import AnyPath, atomic_write, user_path
from ccgr_data._runtime.ranks import current_rank
from ccgr_data.catalog.names import Record
from ccgr_data.evaluation import pictures, tables
from ccgr_data.evaluation.provenance import Provenance

Matrix = dict[str, dict[str, float]]


class Report(Record):
    """What every protocol reports."""

    protocol: Literal["easy", "hard", "retrieval"]
    metric: Literal["euclidean", "cosine"]
    flatten: bool
    subjects: int
    sequences: int
    synthetic: bool
    caveat: str | None = Field(description="How the test set differs from the paper's, if it does.")
    provenance: Provenance | None = Field(repr=False)
    seen_subjects: int | None = Field(
        description="How many of the subjects the model trained on. None means unknown."
    )

    @property
    def caveats(self) -> list[str]:
        """Every reason why these figures may not stand beside the published ones."""
        reasons = (self._leak(), "the data is synthetic" * self.synthetic, self.caveat)
        return [reason for reason in reasons if reason]

    @property
    def comparable(self) -> bool:
        """Whether these figures may stand beside the published ones."""
        return not self.caveats

    @property
    @abstractmethod
    def headline(self) -> dict[str, float]:
        """The main figures, by their names in `to_dict`."""

    def to_dict(self) -> dict[str, Any]:
        """Everything but the two large matrices, as `ccgr evaluate --json` prints it."""
        fields = self.model_dump(mode="json", exclude=set(self._matrices()))
        return fields | {"comparable": self.comparable, "caveats": self.caveats}

    def __str__(self) -> str:
        return "\n".join([self._title(), tables.one_line(self.headline), *self._notes()])

    def show(self) -> None:
        """Print the tables. Under torchrun, only rank 0 does."""
        if current_rank().rank == 0:
            console = Console(markup=False, highlight=False)
            for table in self._tables():
                table.caption = self._leak()
                console.print(table, "")
            console.print(str(self), soft_wrap=True)

    def save(self, folder: AnyPath) -> list[Path]:
        """Write JSON, CSV and, if matplotlib is installed, pictures. Returns the files written.

        Under torchrun, only rank 0 writes.
        """
        if current_rank().rank != 0:
            return []
        out, caveats = user_path(folder), "; ".join(self.caveats)
        files = {
            "scores.json": (json.dumps(self.to_dict(), indent=2) + "\n").encode(),
            "scores.csv": _csv([("figure", "name", "percent"), *self._rows()], caveats),
        }
        drawn = []
        for name, matrix in self._matrices().items():
            if matrix:
                files[f"{name}.csv"] = _csv(pictures.as_rows(matrix), self._leak())
            if matrix and can_draw():
                figure = pictures.heat_map(name, matrix, self.caveats)
                drawn.append(save_figure(figure, out / f"{name}.png"))
        for name, content in files.items():
            with atomic_write(out / name) as file:
                file.write(content)
        return [*(out / name for name in files), *drawn]

    def _title(self) -> str:
        return (
            f"{self.protocol.capitalize()} protocol on {self.sequences:,} "
            f"{'synthetic ' if self.synthetic else ''}sequences of {self.subjects} subjects "
            f"({self.metric}, {'flattened' if self.flatten else 'by parts'})"
        )

    def _notes(self) -> Iterator[str]:
        if not self.comparable:
            yield f"This score is not comparable with the paper's: {'; '.join(self.caveats)}."

    def _leak(self) -> str | None:
        if not self.seen_subjects:
            return None
        return f"the model trained on {self.seen_subjects} of the {self.subjects} subjects"

    def _rows(self) -> Iterator[tuple[str, str, float]]:
        return ((figure, "", value) for figure, value in self.headline.items())

    def _matrices(self) -> dict[str, Matrix]:
        return {}

    @abstractmethod
    def _tables(self) -> Iterator[Table]: ...


class GridReport(Report):
    """Easy or hard. The hard figures are None under easy; the easy ones are None without NM1."""

    rank1_easy: float | None
    rank1_hard: float | None
    rank5_easy: float | None
    rank5_hard: float | None
    by_probe: dict[str, float] = Field(repr=False, description="Each probe walk against NM1.")
    by_gallery: dict[str, float] = Field(repr=False, description="All other walks against each.")
    by_view: dict[str, float] = Field(repr=False, description="NM2 at each view against NM1.")
    walk_pairs: Matrix = Field(repr=False, description="Rank-1 of [probe walk][gallery walk].")
    view_pairs: Matrix = Field(repr=False, description="Rank-1 of [NM2's view][NM1's view].")

    @property
    def headline(self) -> dict[str, float]:
        return {
            name: value
            for name in tables.GRID_FIGURES
            if (value := getattr(self, name)) is not None
        }

    def _rows(self) -> Iterator[tuple[str, str, float]]:
        yield from super()._rows()
        for figure in ("by_probe", "by_gallery", "by_view"):
            yield from ((figure, name, value) for name, value in getattr(self, figure).items())

    def _matrices(self) -> dict[str, Matrix]:
        return {"walk_pairs": self.walk_pairs, "view_pairs": self.view_pairs}

    def _tables(self) -> Iterator[Table]:
        yield from tables.walk_tables(self.by_probe, beside_paper=self.comparable)
        if self.by_view:
            yield tables.view_table(self.by_view)
        if self.comparable:
            yield tables.full_comparison(self.headline)


class RetrievalReport(Report):
    """Retrieval."""

    rank1: float
    rank5: float
    rank10: float
    map: float
    minp: float
    minp_authors: float = Field(description="mINP by the formula behind the published figures.")
    probes: int
    gallery: int
    skipped: int = Field(description="Probes left out because the gallery lacks their subject.")

    @property
    def headline(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in tables.RETRIEVAL_FIGURES}

    def _title(self) -> str:
        return f"{super()._title()}: {self.probes:,} probes, {self.gallery:,} in the gallery"

    def _notes(self) -> Iterator[str]:
        if self.skipped:
            yield f"Skipped {self.skipped:,} probe(s) whose subject is not in the gallery."
        yield from super()._notes()

    def _tables(self) -> Iterator[Table]:
        if self.comparable:
            yield tables.mini_comparison(self.rank1)


def _csv(rows: Sequence[Sequence[object]], caveats: str | None) -> bytes:
    """Caveats go in every row, so that no selection of rows loses them."""
    if caveats:
        rows = [[*rows[0], "caveats"], *([*row, caveats] for row in rows[1:])]
    text = StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()
