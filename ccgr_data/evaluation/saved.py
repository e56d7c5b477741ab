"""Reading a saved report again."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data.errors import DataError, UsageError
from ccgr_data.evaluation.report.report import GridReport, RetrievalReport
from ccgr_data.evaluation.saving import PROBES, REPORT_KEY, SCORES


def report_folder(given: AnyPath) -> Path:
    """A report is named by its folder, or by one of its two main files."""
    path = user_path(given)
    return path.parent if path.name in (SCORES, PROBES) else path


def load_report(folder: AnyPath) -> GridReport | RetrievalReport:
    """The report that `report.save(folder)`, `ccgr evaluate --out` or `ccgr train` wrote."""
    path = report_folder(folder)
    remedy = f"Score it with: ccgr evaluate EMBEDDINGS_OR_RUN --out {path}"
    if absent := [name for name in (SCORES, PROBES) if not (path / name).is_file()]:
        raise UsageError(
            f"A saved report has {SCORES} and {PROBES}, but {path} lacks {' and '.join(absent)}. "
            + remedy
        )
    try:
        with (path / PROBES).open("rb") as file:
            table = pq.ParquetFile(file).read()
        fields = json.loads((table.schema.metadata or {})[REPORT_KEY])
        kind = RetrievalReport if fields["protocol"] == "retrieval" else GridReport
        return kind.model_validate(fields | {"per_probe": table.replace_schema_metadata()})
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        raise DataError(
            f"{path / PROBES} is damaged, or was not written by this release ({error}). {remedy}"
        ) from None
