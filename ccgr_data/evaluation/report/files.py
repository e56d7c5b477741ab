"""The files in a run's folder, and whether the results among them are current."""

from pathlib import Path

from pydantic import BaseModel, JsonValue, ValidationError

from ccgr_data.errors import DataError, UsageError
from ccgr_data.evaluation.provenance import Provenance

CHECKPOINT = "checkpoint.pt"
BEST = "best.pt"
RUN_JSON = "run.json"
LOG = "log.jsonl"
EMBEDDINGS = "embeddings.npz"
SCORES = "scores.json"
PROBES = "probes.parquet"


class ValidationScores(BaseModel):
    """The best validation of a run."""

    step: int
    rank1: float
    map: float


class RunSummary(BaseModel):
    """What `run.json` says of a run's present state. Releases before 0.3.0 wrote only `recipe`."""

    digest: str | None = None
    scored_step: int | None = None  #: of the checkpoint that `embed` would use
    settings: dict[str, JsonValue] = {}
    validation: ValidationScores | None = None
    recipe: dict[str, JsonValue] = {}


def holds_results(folder: Path) -> bool:
    """Whether this is a run, or a folder of scores or embeddings."""
    return any((folder / name).is_file() for name in (RUN_JSON, SCORES, EMBEDDINGS))


def read_summary(folder: Path) -> RunSummary | None:
    """None if the folder is not a run."""
    if not (path := folder / RUN_JSON).is_file():
        return None
    try:
        return RunSummary.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise DataError(
            f"{path} is damaged: {error.errors()[0]['msg']}. Repeat the command that trained the "
            "run, which writes it again."
        ) from None


def stale_reason(folder: Path, provenance: Provenance | None) -> str | None:
    """Why results of this provenance are not those of the run in `folder` as it is now.

    None if they are, or if the folder is not a run.
    """
    if (run := read_summary(folder)) is None:
        return None
    if provenance is None or provenance.step is None:
        return "do not say which checkpoint they come from"
    if run.scored_step is not None and provenance.step != run.scored_step:
        return f"are of step {provenance.step:,}, and the run is now at step {run.scored_step:,}"
    if run.digest and provenance.digest:
        is_same = run.digest == provenance.digest
    else:
        is_same = provenance.recipe.get("steps") == run.recipe.get("steps") or bool(run.digest)
    return None if is_same else "were made before the run's code, recipe or data changed"


def check_current(folder: Path, provenance: Provenance | None, what: str) -> None:
    """Refuse the "scores" or "embeddings" in a run's folder if the run has changed since."""
    if reason := stale_reason(folder, provenance):
        raise UsageError(
            f"The {what} in {folder} {reason}. Repeat the training command without --no-score, "
            f"or run: ccgr embed {folder} --out {folder / EMBEDDINGS} && "
            f"ccgr evaluate {folder} --out {folder}"
        )
