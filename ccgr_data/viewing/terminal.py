"""Summaries and the catalog as text, on stdout."""

import math
from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from ccgr_data.catalog import COVARIATES, VIEWS, walk
from ccgr_data.modalities.derived import Description
from ccgr_data.store.format.frame_shapes import describe_sizes
from ccgr_data.viewing.layers import ANGLES, LAYERS, column_of
from ccgr_data.viewing.summary import Summary

_SHADES, _ASCII_SHADES = "·░▒▓█", ".-+*#"


def print_summary(summary: Summary, selection: str) -> None:
    console = _console()
    origin = " (synthetic, not CCGR data)" if summary.synthetic else ""
    lines = [
        f"{summary.root}{origin}",
        f"Recipes and protocols: {'CCGR-Mini' if summary.mini else 'the full set'}",
        f"Selection: {selection or 'everything'}",
        f"{summary.sequences:,} sequences of {summary.subjects:,} subjects",
        *(
            f"  {name}: {split.sequences:,} of {split.subjects:,}"
            for name, split in summary.splits.items()
        ),
        f"Ages: {_tally(summary.ages)}",
        f"Genders: {_tally(summary.genders)}",
        "Frame sizes:",
        *(f"  {name}: {_sizes(held.frame_sizes)}" for name, held in summary.modalities.items()),
    ]
    if derived := {name: own.derived for name, own in summary.modalities.items() if own.derived}:
        lines += [
            "Derived modalities:",
            *(f"  {name}: {_origin(derived[name])}" for name in derived),
        ]
    if summary.passed_over:
        lines.append(f"Needing a newer ccgr-data: {', '.join(summary.passed_over)}")
    if summary.gaps:
        lines.append(f"Gaps that --skip-bad accepted, in the whole store: {summary.gaps:,}")
    console.print("\n".join(lines), soft_wrap=True)
    shades = _ASCII_SHADES if console.options.ascii_only else _SHADES
    for table in (_modalities(summary), _views(summary), _coverage(summary, shades)):
        console.print("", table)


def print_catalog() -> None:
    covariates = _table(
        "Walks",
        ["walk", "folder", "group", "meaning"],
        ([n, walk(n).folder, c.group, c.meaning] for c in COVARIATES for n in c.walks),
    )
    views = _table(
        "Views (angle 0 shows the back)",
        ["view", "folder", "layer", "pitch", "angle"],
        ([v.name, v.folder, v.layer, v.pitch, v.angle] for v in VIEWS),
    )
    _console().print(covariates, "", views)


def _console() -> Console:
    # Markup is off so that a root's name is shown as it is.
    return Console(markup=False, highlight=False, emoji=False)


def _tally(counts: Mapping[str, int]) -> str:
    if set(present := {name: count for name, count in counts.items() if count}) == {"unknown"}:
        return "unknown (add them with ccgr ingest --demographics)"
    return ", ".join(f"{name}: {count:,}" for name, count in present.items())


def _sizes(counts: Mapping[str, int] | None) -> str:
    return "not recorded; ccgr verify finds them" if counts is None else describe_sizes(counts)


def _origin(derived: Description) -> str:
    values = f"{derived.dtype} {'pictures' if derived.picture else 'arrays'}"
    if not derived.function:
        return f"{values}, ingested from files"
    return f"{values}, made from {' and '.join(derived.inputs)} by {derived.function}"


def _modalities(summary: Summary) -> Table:
    return _table(
        "Modalities, with frames in a sequence",
        ["modality", "subjects", "sequences", "min", "median", "mean", "max", "stored", "codec"],
        (
            [
                *(name, held.subjects, held.sequences),
                *(held.frames.shortest, held.frames.median, held.frames.mean, held.frames.longest),
                *(decimal(held.stored_bytes), held.codec),
            ]
            for name, held in summary.modalities.items()
        ),
    )


def _views(summary: Summary) -> Table:
    rows = []
    for layer, views in LAYERS.items():
        counts = {column_of(view): summary.views[view.name] for view in views}
        rows.append([str(layer), *map(counts.get, range(len(ANGLES)))])
    headings = ["layer", *(f"{angle:g}" for angle in ANGLES)]
    return _table("Sequences by layer and angle (layer 5 is overhead)", headings, rows)


def _coverage(summary: Summary, shades: str) -> Table:
    # Relative to the fullest cell: in CCGR-Mini each cell has about one subject in 33.
    fullest = max(map(max, summary.coverage.values()))

    def strip(counts: Sequence[int]) -> str:
        # Only a full cell gets the last shade, and only an empty one the first.
        marks = [shades[math.ceil(3 * n / fullest) + (n == fullest)] for n in counts]
        return " ".join("".join(marks[view.number] for view in views) for views in LAYERS.values())

    heading = " ".join(str(layer).ljust(len(views)) for layer, views in LAYERS.items())
    return _table(
        f"Coverage: subjects at each view, from {shades[0]} none to {shades[-1]} {fullest:,}",
        ["walk", "sequences", heading],
        ([name, sum(row), strip(row)] for name, row in summary.coverage.items() if any(row)),
    )


def _table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Columns that hold numbers are set to the right."""
    rows = list(rows)
    columns = (
        Column(
            heading,
            justify="left" if any(isinstance(row[at], str) for row in rows) else "right",
            overflow="fold",
        )
        for at, heading in enumerate(headings)
    )
    table = Table(
        *columns, title=title, title_justify="left", box=None, pad_edge=False, min_width=len(title)
    )
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _text(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:,}".removesuffix(".0")
    return "" if value is None else str(value)
