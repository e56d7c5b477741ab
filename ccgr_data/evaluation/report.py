"""The result of `evaluate`. Every figure is in percent."""

import csv
import json
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any, Literal

from pydantic import Field
from rich.console import Console
from rich.table import Table

from ccgr_data._runtime.files import atomic_write, user_path
from ccgr_data._runtime.ranks import current_rank
from ccgr_data.catalog.names import Record
from ccgr_data.evaluation import pictures, tables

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

    @property
    def comparable(self) -> bool:
        """Whether these figures may stand beside the published ones."""
        return self.caveat is None and not self.synthetic

    @property
    @abstractmethod
    def headline(self) -> dict[str, float]:
        """The main figures, by their names in `to_dict`."""

    def to_dict(self) -> dict[str, Any]:
        """Everything but the two large matrices, as `ccgr evaluate --json` prints it."""
        return self.model_dump(exclude=set(self._matrices())) | {"comparable": self.comparable}

    def __str__(self) -> str:
        return "\n".join([self._title(), tables.one_line(self.headline), *self._notes()])

    def show(self) -> None:
        """Print the tables. Under torchrun, only rank 0 does."""
        if current_rank().rank == 0:
            console = Console(markup=False, highlight=False)
            for table in self._tables():
                console.print(table, "")
            console.print(str(self), soft_wrap=True)

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write JSON, CSV and, if matplotlib is installed, pictures. Returns the files written.

        Under torchrun, only rank 0 writes.
        """
        if current_rank().rank != 0:
            return []
        files = {
            "scores.json": (json.dumps(self.to_dict(), indent=2) + "\n").encode(),
            "scores.csv": _csv([("figure", "name", "percent"), *self._rows()]),
        }
        for name, matrix in self._matrices().items():
            if matrix:
                files[f"{name}.csv"] = _csv(pictures.as_rows(matrix))
            if matrix and find_spec("matplotlib"):
                files[f"{name}.png"] = pictures.heat_map(name, matrix, synthetic=self.synthetic)
        paths = [user_path(folder) / name for name in files]
        for path in paths:
            with atomic_write(path) as file:
                file.write(files[path.name])
        return paths

    def _title(self) -> str:
        return (
            f"{self.protocol.capitalize()} protocol on {self.sequences:,} "
            f"{'synthetic ' if self.synthetic else ''}sequences of {self.subjects} subjects "
            f"({self.metric}, {'flattened' if self.flatten else 'by parts'})"
        )

    def _notes(self) -> Iterator[str]:
        if not self.comparable:
            reason = "the data is synthetic" if self.synthetic else self.caveat
            yield f"This score is not comparable with the paper's: {reason}."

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


def _csv(rows: Iterable[Sequence[object]]) -> bytes:
    text = StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()
