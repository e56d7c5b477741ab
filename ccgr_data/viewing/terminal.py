"""Summaries and the catalog as text, on stdout."""

import math
from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.filesize import decimal

from ccgr_data._runtime.tables import Cell, Table, show
from ccgr_data.catalog import COVARIATES, VIEWS, walk
from ccgr_data.catalog.layers import ANGLES, LAYERS, column_of
from ccgr_data.modalities.derived import Description
from ccgr_data.store.format.frame_shapes import describe_sizes
from ccgr_data.viewing.summary import Summary, view_groups

_SHADES, _ASCII_SHADES = "·░▒▓█", ".-+*#"


def print_summary(summary: Summary, selection: str) -> None:
    origin = (
        f" (synthetic, not {summary.dataset.removesuffix('-Mini')} data)"
        if summary.synthetic
        else ""
    )
    dataset = "the full set" if summary.dataset == "CCGR" else summary.dataset
    people = {"Ages": summary.ages, "Genders": summary.genders}
    lines = [
        f"{summary.root}{origin}",
        f"Recipes and protocols: {dataset}",
        f"Selection: {selection or 'everything'}",
        f"{summary.sequences:,} sequences of {summary.subjects:,} subjects",
        *(
            f"  {name}: {split.sequences:,} of {split.subjects:,}"
            for name, split in summary.splits.items()
        ),
        *(f"{name}: {_tally(counts)}" for name, counts in people.items() if counts),
        "Frame sizes:",
        *(f"  {name}: {_sizes(held.frame_sizes)}" for name, held in summary.modalities.items()),
    ]
    if derived := {name: held.derived for name, held in summary.modalities.items() if held.derived}:
        lines += [
            "Derived modalities:",
            *(f"  {name}: {_origin(derived[name])}" for name in derived),
        ]
    if summary.passed_over:
        lines.append(f"Needing a newer ccgr-data: {', '.join(summary.passed_over)}")
    if summary.gaps:
        lines.append(f"Gaps that --skip-bad accepted, in the whole store: {summary.gaps:,}")
    shades = _ASCII_SHADES if Console().options.ascii_only else _SHADES
    tables = [_modalities(summary), *([_views(summary)] if summary.views else [])]
    show("\n".join(lines), *tables, *([_coverage(summary, shades)] if summary.coverage else []))


def print_catalog() -> None:
    covariates = Table(
        "Walks",
        ["walk", "folder", "group", "meaning"],
        [[n, walk(n).folder, c.group, c.meaning] for c in COVARIATES for n in c.walks],
    )
    views = Table(
        "Views (angle 0 shows the back)",
        ["view", "folder", "layer", "pitch", "angle"],
        [[v.name, v.folder, v.layer, v.pitch, v.angle] for v in VIEWS],
    )
    show(covariates, views)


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
    mixed = ", and by other code before it" if derived.mixed else ""
    return f"{values}, made from {' and '.join(derived.inputs)} by {derived.function}{mixed}"


def _modalities(summary: Summary) -> Table:
    return Table(
        "Modalities, with frames in a sequence",
        ["modality", "subjects", "sequences", "min", "median", "mean", "max", "stored", "codec"],
        [
            [
                *(name, held.subjects, held.sequences),
                *(held.frames.shortest, held.frames.median, held.frames.mean, held.frames.longest),
                *(decimal(held.stored_bytes), held.codec),
            ]
            for name, held in summary.modalities.items()
        ],
    )


def _views(summary: Summary) -> Table:
    if not summary.covariates:
        return Table("Sequences by view", ["view", "sequences"], list(summary.views.items()))
    rows: list[list[Cell]] = []
    for layer, views in LAYERS.items():
        counts = {column_of(view): summary.views[view.name] for view in views}
        rows.append([str(layer), *map(counts.get, range(len(ANGLES)))])
    headings = ["layer", *(f"{angle:g}" for angle in ANGLES)]
    return Table("Sequences by layer and angle (layer 5 is overhead)", headings, rows)


def _coverage(summary: Summary, shades: str) -> Table:
    # Relative to the fullest cell: in CCGR-Mini each cell has about one subject in 33.
    fullest, groups = max(map(max, summary.coverage.values())), view_groups(summary)

    def strip(counts: Sequence[int]) -> str:
        # Only a full cell gets the last shade, and only an empty one the first.
        marks = [shades[math.ceil(3 * n / fullest) + (n == fullest)] for n in counts]
        return " ".join("".join(marks[view] for view in views) for views in groups.values())

    heading = " ".join(layer.ljust(len(views)) for layer, views in groups.items())
    return Table(
        f"Coverage: subjects at each view, from {shades[0]} none to {shades[-1]} {fullest:,}",
        ["walk" if summary.covariates else "condition", "sequences", heading],
        [[name, sum(row), strip(row)] for name, row in summary.coverage.items() if any(row)],
    )
