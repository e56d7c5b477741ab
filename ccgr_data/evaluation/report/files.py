"""The files of a run's folder and of a saved report, and whether saved results are current."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ccgr_data._runtime.figures import PICTURE_FORMATS, save_figure
from ccgr_data._runtime.files import AnyPath, atomic_write, user_path
from ccgr_data._runtime.progress import stderr
from ccgr_data._runtime.ranks import current_rank
from ccgr_data.errors import DataError, UsageError
from ccgr_data.evaluation.provenance import Provenance
from ccgr_data.evaluation.run.record import Run
from ccgr_data.evaluation.run.upgrade import from_run_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CHECKPOINT = "checkpoint.pt"
BEST = "best.pt"
RUN_JSON = "run.json"
LOG = "log.jsonl"
EMBEDDINGS = "embeddings.npz"
SCORES = "scores.json"
PROBES = "probes.parquet"
#: The key in the metadata of PROBES that holds the rest of the report, so one file has it all.
_REPORT_KEY = "ccgr_report"
#: The tables and plots that only some reports have.
_OPTIONAL = ("walk_pairs", "view_pairs", "cmc")


def holds_results(folder: Path) -> bool:
    """Whether this is a run, or a folder of scores or embeddings."""
    return any((folder / name).is_file() for name in (RUN_JSON, SCORES, EMBEDDINGS))


def read_run(folder: Path) -> Run | None:
    """None if the folder is not a run."""
    if not (path := folder / RUN_JSON).is_file():
        return None
    try:
        fields = json.loads(path.read_bytes())
        return from_run_json(fields) if "recipe" in fields else None  # other tools use the name too
    except (ValueError, TypeError, KeyError, AttributeError):
        raise DataError(
            f"{path} is damaged, or was written by a later release. Repeat the command that "
            "trained the run, which writes it again."
        ) from None


def run_of(path: Path, provenance: Provenance | None) -> Path | None:
    """The run that made the results at `path`: the folder that holds them, or the one they name."""
    if read_run(path):
        return path
    named = Path(provenance.run) if provenance and provenance.run else None
    around = read_run(path.parent)
    has_its_digest = around and provenance and around.digest and around.digest == provenance.digest
    if around and (has_its_digest or path.name in (EMBEDDINGS, SCORES, PROBES)):
        return path.parent
    return named if named and read_run(named) else None


def stale_reason(folder: Path, provenance: Provenance | None) -> str | None:
    """Why results of this provenance are not those of the run in `folder` as it is now.

    None if they are, or if the folder is not a run.
    """
    if (run := read_run(folder)) is None:
        return None
    if not run.digest:  # an earlier release trained it, and could only have made it longer
        steps = provenance and provenance.recipe.get("steps")
        is_longer = steps is not None and steps != run.recipe.get("steps")
        return "were made before the run's steps were changed" if is_longer else None
    if provenance is None or provenance.step is None:
        return "do not say which checkpoint they come from"
    if run.scored_step is not None and provenance.step != run.scored_step:
        return f"are of step {provenance.step:,}, and the run is now at step {run.scored_step:,}"
    if provenance.digest != run.digest and (provenance.digest or run.code_changes):
        return "were made with other code, settings or data than the run has now"
    return None


def check_current(path: Path, provenance: Provenance | None, what: str) -> None:
    """Never pass old "scores" or "embeddings" in silence. `path` is as the user named them.

    If it is a run, they are refused. If it names the results themselves, they get a warning.
    """
    run = run_of(path, provenance)
    if not (run and (reason := stale_reason(run, provenance))):
        return
    if run == path:
        raise UsageError(
            f"The {what} in {run} {reason}. Repeat the training command without --no-score, or "
            f"run: ccgr embed {run} --out {run / EMBEDDINGS} && ccgr evaluate {run} --out {run}"
        )
    if current_rank().rank == 0:
        stderr.print(f"The {what} in {path} are not the latest of {run}: they {reason}.")


def report_folder(given: AnyPath) -> Path:
    """A report is named by its folder, or by one of its two main files."""
    path = user_path(given)
    return path.parent if path.name in (SCORES, PROBES) else path


def write_report(
    folder: Path,
    fields: str,
    per_probe: pa.Table,
    texts: Mapping[str, str],
    figures: Mapping[str, "Figure"],
    stamp: Mapping[str, str],
) -> list[Path]:
    """SCORES is deleted first and written last, so a folder that has it holds one whole report."""
    if (folder / SCORES).exists() or (folder / PROBES).exists():
        (folder / SCORES).unlink(missing_ok=True)
        for name in _OPTIONAL:
            for suffix in ("csv", *PICTURE_FORMATS):
                (folder / f"{name}.{suffix}").unlink(missing_ok=True)
    with atomic_write(folder / PROBES) as file:
        pq.write_table(per_probe.replace_schema_metadata({_REPORT_KEY: fields, **stamp}), file)
    for name, figure in figures.items():
        save_figure(figure, folder / name, describe_stamp(stamp))
    for name in sorted(texts, key=lambda name: name == SCORES):
        with atomic_write(folder / name) as file:
            file.write(texts[name].encode())
    return [folder / name for name in (PROBES, *figures, *texts)]


def describe_stamp(stamp: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in stamp.items())


@contextmanager
def saved_fields(folder: Path) -> Iterator[dict[str, Any]]:
    """The fields of a saved report. A block that finds them invalid gets the same clear error."""
    remedy = f"Score it with: ccgr evaluate EMBEDDINGS_OR_RUN --out {folder}"
    if absent := [name for name in (SCORES, PROBES) if not (folder / name).is_file()]:
        raise UsageError(
            f"A saved report has {SCORES} and {PROBES}, but {folder} lacks {' and '.join(absent)}. "
            + remedy
        )
    try:
        with (folder / PROBES).open("rb") as file:
            table = pq.ParquetFile(file).read()
        fields = json.loads((table.schema.metadata or {})[_REPORT_KEY.encode()])
        yield fields | {"per_probe": table.replace_schema_metadata()}
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        raise DataError(
            f"{folder / PROBES} is damaged, or was written by a later release ({error}). {remedy}"
        ) from None
