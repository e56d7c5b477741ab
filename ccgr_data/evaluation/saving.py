"""The files of a saved report."""

import csv
import json
from collections.abc import Iterator, Sequence
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow.parquet as pq

from ccgr_data._runtime.figures import can_draw, save_figure
from ccgr_data._runtime.files import atomic_write
from ccgr_data.catalog.names import choose
from ccgr_data.evaluation import pictures
from ccgr_data.evaluation.scores import RetrievalScores

if TYPE_CHECKING:
    from ccgr_data.evaluation.report.report import Report

SCORES, PROBES = "scores.json", "probes.parquet"
#: The key in the metadata of PROBES that holds the rest of the report, so one file has it all.
REPORT_KEY = b"ccgr_report"
PICTURE_FORMATS = ("png", "pdf")

Row = Sequence[object]


def save(report: "Report", folder: Path, picture_format: str) -> list[Path]:
    """SCORES goes first and comes last, so a folder that has it holds one whole report."""
    ending = choose("picture format", picture_format, PICTURE_FORMATS)
    caveats = "; ".join(report.caveats)
    sheets = {"scores": csv_text(_with_caveats(list(_score_rows(report)), caveats))}
    figures = {}
    for name in report.MATRICES:
        if matrix := getattr(report, name):
            sheets[name] = csv_text(_with_caveats(pictures.as_rows(matrix), report.leak))
            if can_draw():
                figures[name] = pictures.heat_map(name, matrix, report.caveats)
    if isinstance(report, RetrievalScores) and can_draw():
        figures["cmc"] = pictures.cmc_curve(report.cmc, report.caveats)

    if (folder / SCORES).exists():  # nothing of the earlier report may pass for part of this one
        (folder / SCORES).unlink()
        for name in pictures.TITLES:
            for suffix in ("csv", *PICTURE_FORMATS):
                (folder / f"{name}.{suffix}").unlink(missing_ok=True)
    with atomic_write(folder / PROBES) as file:
        metadata = {REPORT_KEY: report.model_dump_json()}
        pq.write_table(report.per_probe.replace_schema_metadata(metadata), file)
    written = [folder / PROBES]
    written += [
        save_figure(figure, folder / f"{name}.{ending}") for name, figure in figures.items()
    ]
    texts = {f"{name}.csv": text for name, text in sheets.items()}
    for name, text in (texts | {SCORES: json.dumps(report.to_dict(), indent=2) + "\n"}).items():
        with atomic_write(folder / name) as file:
            file.write(text.encode())
        written.append(folder / name)
    return written


def csv_text(rows: Sequence[Row]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    text = StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if _is_formula(cell) else cell for cell in row] for row in rows
    )
    return text.getvalue()


def _is_formula(cell: object) -> bool:
    return isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))


def _score_rows(report: "Report") -> Iterator[Row]:
    yield "figure", "name", "percent", "low", "high"
    for figure, value in report.headline.items():
        yield figure, "", value, *report.intervals.get(figure, ("", ""))
    for field in report.BREAKDOWNS:
        yield from ((field, name, value, "", "") for name, value in getattr(report, field).items())
    for field, groups in (("by_age", report.by_age), ("by_gender", report.by_gender)):
        for name, group in groups.items():
            for figure, value in group.headline.items():
                yield f"{figure}_{field}", name, value, *group.intervals.get(figure, ("", ""))


def _with_caveats(rows: Sequence[Row], caveats: str | None) -> Sequence[Row]:
    """Caveats go in every row, so that no selection of rows loses them."""
    return [[*rows[0], "caveats"], *([*row, caveats] for row in rows[1:])] if caveats else rows
