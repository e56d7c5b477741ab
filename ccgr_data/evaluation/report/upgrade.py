"""Reading the reports, and the embeddings' settings, of every release in today's form.

Until version 4 a report had a field for each figure and breakdown. Release 0.1.0 wrote only
scores.json and CSV files, so its reports have no intervals and no rows in `per_probe`.
"""

import csv
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from ccgr_data.catalog.paper import MATRICES
from ccgr_data.catalog.probes import MIN_DENSITY, codes_of, density
from ccgr_data.datasets.ccgr import CCGR, CCGR_MINI, RETRIEVAL
from ccgr_data.datasets.protocol import CCGR_PROTOCOLS
from ccgr_data.errors import DataError
from ccgr_data.evaluation.provenance import Provenance
from ccgr_data.evaluation.report import files
from ccgr_data.evaluation.report.scores import LABELS, Measure, Score

FORMAT_VERSION = 4

_NO_PROBES = pa.schema({"key": "string", "subject": "int32", "walk": "string", "view": "string"})
_BREAKDOWNS = ("by_probe", "by_gallery", "by_covariate", "by_group", "by_view", "by_layer")


@contextmanager
def current_fields(folder: Path) -> Iterator[dict[str, Any]]:
    """The fields of the report in this folder. A block that finds them invalid gets a DataError."""
    if first_release := _fields_of_0_1(folder):
        try:
            yield _long_form(first_release | _read_matrices(folder))
        except (KeyError, TypeError, ValueError) as error:
            raise DataError(
                f"The report in {folder} is damaged ({error}). Score it again."
            ) from None
        return
    with files.saved_fields(folder) as fields:
        if (version := fields.pop("format_version", 0)) > FORMAT_VERSION:
            raise ValueError(f"it has format version {version}")
        yield fields if version else _long_form(fields)


def split_synthetic(synthetic: bool, origin: Provenance | None) -> dict[str, Any]:
    """Before version 4, a folder of real data was called synthetic if the run's data was."""
    if synthetic and origin and origin.digest and origin.dataset != CCGR.name:
        origin, synthetic = origin.model_copy(update={"synthetic_training": True}), False
    return {"synthetic": synthetic, "provenance": origin}


def _fields_of_0_1(folder: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, TypeError):
        fields = json.loads((folder / files.SCORES).read_bytes())
        if "protocol" in fields and "intervals" not in fields:
            unknown = {"precision": None, "test_set": "", "per_probe": _NO_PROBES.empty_table()}
            return {name: value for name, value in fields.items() if name != "comparable"} | unknown
    return None


def _read_matrices(folder: Path) -> dict[str, Any]:
    matrices = {}
    for path in filter(Path.exists, (folder / f"{name}.csv" for name in MATRICES)):
        rows = csv.DictReader(path.read_text("utf-8").splitlines())
        cells = {row.pop("probe"): row for row in rows}
        matrices[path.stem] = {
            probe: {gallery: float(text) for gallery, text in row.items() if text}
            for probe, row in cells.items()
        }
    return matrices


def _long_form(fields: dict[str, Any]) -> dict[str, Any]:
    """Takes the figures out of `fields`."""
    figures = {figure: fields.pop(figure, None) for figure in LABELS}
    scores = list(_headline(figures, fields.pop("intervals", {})))
    for k, percent in enumerate(fields.pop("cmc", ()), 1):
        scores.append(Score(f"rank{k}", percent, by="cmc", name=str(k)))
    if fields["protocol"] not in CCGR_PROTOCOLS:
        for probe_set, views in fields.pop("by_view").items():
            scores += [Score("rank1", views[v], None, probe_set, "by_view", v) for v in views]
    for by in (*_BREAKDOWNS, *MATRICES):
        for name, line in fields.pop(by, {}).items():
            cells = line.items() if by in MATRICES else [("", line)]
            scores += [Score("rank1", p, by=by, name=name, against=other) for other, p in cells]
    for by in ("by_age", "by_gender"):
        for name, group in fields.pop(by, {}).items():
            place = {"by": by, "name": name, "size": (group["subjects"], group["probes"])}
            scores += [
                s._replace(**place) for s in _headline(group["headline"], group["intervals"])
            ]

    origin = fields.get("provenance") and Provenance.model_validate(fields["provenance"])
    dataset = _dataset_of(fields)
    added = {"probes": len(fields["per_probe"]), "dataset": dataset, "benchmark": dataset}
    return added | fields | split_synthetic(fields["synthetic"], origin) | {"scores": scores}


def _headline(figures: Mapping[str, Any], intervals: Mapping[str, Any]) -> Iterator[Score]:
    for figure, values in figures.items():
        for probe_set, percent in (values if isinstance(values, dict) else {"": values}).items():
            if percent is not None:
                interval = intervals.get(str(Measure(figure, probe_set)))
                yield Score(figure, percent, interval, probe_set)


def _dataset_of(fields: Mapping[str, Any]) -> str:
    protocol, probes = str(fields["protocol"]), fields["per_probe"]
    if protocol not in CCGR_PROTOCOLS:
        return protocol
    has_listed_gallery = protocol == RETRIEVAL.name and "one probe" not in str(fields["caveat"])
    is_mini = has_listed_gallery and (not probes or density(codes_of(probes)) < MIN_DENSITY)
    return CCGR_MINI.name if is_mini else CCGR.name
