"""Reading the runs of a comparison: their settings, validation scores and saved results."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from pydantic import JsonValue

from ccgr_data.errors import UsageError
from ccgr_data.evaluation.protocols import is_ccgr
from ccgr_data.evaluation.provenance import Provenance, differences
from ccgr_data.evaluation.report import files
from ccgr_data.evaluation.report.intervals import Tally
from ccgr_data.evaluation.report.scores import tallies
from ccgr_data.evaluation.report.views import AnyReport, read_report
from ccgr_data.evaluation.run.record import ValidationScores


class Result(NamedTuple):
    """A saved report. Its `per_probe`, 60 MB for the full test set, is reduced to `tallies`."""

    folder: Path
    report: AnyReport
    tallies: dict[str, Tally]
    subjects: frozenset[object]  #: those who have probes

    @classmethod
    def read(cls, folder: Path) -> "Result":
        report = read_report(folder)
        if not (table := report.per_probe):
            raise UsageError(
                f"A comparison needs each probe's result, which release 0.1.0 did not save in "
                f"{folder}. Score it again: ccgr evaluate EMBEDDINGS_OR_RUN --out {folder}"
            )
        light = report.model_copy(update={"per_probe": table.schema.empty_table()})
        subjects = frozenset(table["subject"].unique().to_pylist())
        return cls(folder, light, named_tallies(table), subjects)


def named_tallies(table: pa.Table) -> dict[str, Tally]:
    return {str(measure): tally for measure, tally in tallies(table).items()}


@dataclass
class ComparedRun:
    """One checkpoint, and its results by dataset. `notes` say which results are out of date."""

    name: str
    provenance: Provenance | None
    validation: ValidationScores | None = None
    results: dict[str, Result] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def settings(self) -> dict[str, JsonValue]:
        """All that may tell it from another run, the seed and the way of scoring included."""
        settings: dict[str, JsonValue] = {}
        if origin := self.provenance:
            settings = {"model": origin.model, "modality": origin.modality}
            for name, value in origin.recipe.items():
                nested = (
                    {f"{name}.{k}": v for k, v in value.items()}
                    if isinstance(value, dict)
                    else None
                )
                settings |= {name: value} if nested is None else nested
        plain = min(filter(is_ccgr, self.results), default=None)
        for dataset, result in self.results.items():
            prefix = "" if dataset == plain else f"{dataset}."
            settings[f"{prefix}metric"] = result.report.metric
            settings[f"{prefix}flatten"] = result.report.flatten
        return settings

    def is_seed_of(self, other: "ComparedRun") -> bool:
        """Whether the two differ in their seed alone, and their code computes the same."""
        seeds = {run.settings.get("seed") for run in (self, other)} - {None}
        is_alike = len(seeds) == 2 and self._experiment() == other._experiment()
        return is_alike and not self._computes_otherwise(other)

    def _experiment(self) -> object:
        """All that it records, but for its seed and its fingerprint."""
        if (origin := self.provenance) is None:
            return None
        is_validated = self.validation or self.settings.get("validate")  # each has its best step
        data = (origin.trained_on, origin.training_data, origin.test_transform)
        return self.settings | {"seed": None}, None if is_validated else origin.step, data

    def _computes_otherwise(self, other: "ComparedRun") -> bool:
        ours, theirs = self.provenance, other.provenance
        return bool(ours and theirs and differences(ours.fingerprint, theirs.fingerprint))

    def note_hidden_difference(self, others: Sequence["ComparedRun"]) -> None:
        """The table of settings cannot show why two such runs get a row each."""
        for other in others:
            if self._experiment() == other._experiment() and self._computes_otherwise(other):
                self.notes.append(
                    f"{self.name} has the settings of {other.name}, but its code gives other "
                    "results for the same input and seed."
                )
                return

    def has_checkpoint_of(self, other: "ComparedRun") -> bool:
        ours, theirs = self.provenance, other.provenance
        if not (ours and theirs and ours.step == theirs.step):
            return False
        if ours.digest:
            return ours.digest == theirs.digest
        return bool(ours.run) and ours.run == theirs.run


def read_runs(folders: Sequence[Path], names: Sequence[str]) -> list[ComparedRun]:
    """Folders that hold one checkpoint's results on different datasets become one run."""
    runs: list[ComparedRun] = []
    for new in map(_read_run, folders, names):
        for run in runs:
            if new.results and run.has_checkpoint_of(new) and not run.results.keys() & new.results:
                run.results |= new.results
                run.notes += new.notes
                run.validation = run.validation or new.validation
                break
        else:
            new.note_hidden_difference(runs)
            runs.append(new)
    return runs


def default_names(paths: Sequence[Path]) -> list[str]:
    """Each path from the folder that they share."""
    whole = [path.resolve() for path in paths]
    shared = os.path.commonpath([path.parent for path in whole] or [Path()])
    return [path.relative_to(shared).as_posix() for path in whole]


def _read_run(folder: Path, name: str) -> ComparedRun:
    if (record := files.read_run(folder)) is None:
        result = Result.read(folder)
        origin = result.report.provenance
        run = ComparedRun(name, origin, results={result.report.benchmark: result})
        source = files.run_of(folder, origin)
        if source and (reason := files.stale_reason(source, origin)):
            run.notes.append(f"The scores of {name} are not its run's latest: they {reason}.")
        return run

    run = ComparedRun(name, None, record.validation)
    for result in _saved_results(folder):
        origin, place = result.report.provenance, Path(name) / result.folder.relative_to(folder)
        if reason := files.stale_reason(folder, origin):
            run.notes.append(f"The scores in {place.as_posix()} are left out: they {reason}.")
        elif result.report.benchmark in run.results:
            run.notes.append(
                f"{place.as_posix()} is left out: it repeats {result.report.benchmark}."
            )
        else:
            run.results[result.report.benchmark] = result
            run.provenance = run.provenance or origin
    if record.digest or not run.provenance:
        scored = run.provenance
        run.provenance = record.provenance(
            synthetic=record.synthetic, test_transform=scored and scored.test_transform
        )
    return run


def _saved_results(run: Path) -> Iterator[Result]:
    """The run's own report, then those in the folders inside it, unless those are runs too."""
    if (run / files.SCORES).is_file():
        yield Result.read(run)
    others = {path.parent for path in run.rglob(files.RUN_JSON)} - {run}
    paths = (path for path in run.glob(f"*/**/{files.SCORES}") if others.isdisjoint(path.parents))
    inner = [Result.read(path.parent) for path in sorted(paths)]
    # Of two reports on one dataset, the one in its usual folder counts.
    yield from sorted(inner, key=lambda result: result.folder.name != result.report.folder_name)
