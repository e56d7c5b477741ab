"""Runs side by side, in the paper's tables."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data._runtime.html import html_page, html_table
from ccgr_data.catalog import COVARIATES, VIEWS
from ccgr_data.catalog.names import choose
from ccgr_data.catalog.selection import as_list
from ccgr_data.errors import UsageError
from ccgr_data.evaluation import load_report, published
from ccgr_data.evaluation.probes import LABELS
from ccgr_data.evaluation.saved import report_folder
from ccgr_data.evaluation.tables import walk_groups
from ccgr_data.studies.entries import Entry, check_one_test_set, gather_seeds
from ccgr_data.studies.sheets import Line, Sheet, Value, render, save_sheets, show_sheets

_TITLES = {5: "single covariates", 6: "mixed covariates", 7: "views"}


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns."""

    entries: Sequence[Entry]
    sheets: Sequence[Sheet]

    def show(self) -> None:
        """Print the tables."""
        show_sheets(self.sheets)

    def _repr_html_(self) -> str:
        return html_page(
            html_table(sheet.title, sheet.cells(str), len(sheet.labels), sheet.notes)
            for sheet in self.sheets
        )

    def text(self, form: str) -> str:
        """The tables as "markdown", "latex" or "csv"."""
        return render(self.sheets, form)

    def save(self, folder: AnyPath) -> list[Path]:
        """Write comparison.md, comparison.tex and comparison.csv. Returns their paths."""
        return save_sheets(self.sheets, user_path(folder) / "comparison")


def compare(
    folders: Iterable[AnyPath],
    *,
    names: Iterable[str] | None = None,
    tables: Iterable[int | str] = (),
) -> Comparison:
    """Compare runs or saved reports that share a test set and a protocol.

        print(compare(["runs/a", "runs/b"], tables=[5, 6, 7]).text("latex"))

    Runs that differ only in seed share a row. Differences are from the first row. `names` are by
    default the folders', and `tables` adds the paper's Tables 5, 6 or 7.
    """
    paths = [report_folder(folder) for folder in as_list(folders)]
    numbers = [int(choose("table", number, map(str, _TITLES))) for number in as_list(tables)]
    labels = _default_names(paths) if names is None else list(map(str, as_list(names)))
    if not paths or not len(paths) == len(labels) == len(set(labels)):
        raise UsageError(
            "A comparison needs at least one folder, each given once and with a name of its own; "
            f"got {len(paths)} folder(s) and the names {labels}."
        )
    reports = dict(zip(labels, map(load_report, paths), strict=True))
    check_one_test_set(reports)
    entries = gather_seeds(reports)
    found = [*_headline_sheets(entries), *(_breakdown(entries, number) for number in numbers)]
    caveats = list(_caveats(entries))
    return Comparison(entries, [s._replace(notes=[*caveats, *s.notes]) for s in found if s.lines])


def _default_names(paths: Sequence[Path]) -> list[str]:
    """Each path from the folder that they share."""
    whole = [path.resolve() for path in paths]
    shared = os.path.commonpath([path.parent for path in whole] or [Path()])
    return [path.relative_to(shared).as_posix() for path in whole]


def _caveats(entries: Sequence[Entry]) -> Iterator[str]:
    names: dict[str, list[str]] = {}
    for entry in entries:
        for caveat in dict.fromkeys(c for report in entry.reports for c in report.caveats):
            names.setdefault(caveat, []).append(entry.name)
    for caveat, concerned in names.items():
        who = "" if len(concerned) == len(entries) else f" ({', '.join(concerned)})"
        yield f"Not comparable with the paper's{who}: {caveat}."


def _comparable(entries: Sequence[Entry]) -> bool:
    return all(report.comparable for entry in entries for report in entry.reports)


def _headline_sheets(entries: Sequence[Entry]) -> Iterator[Sheet]:
    first, protocol = entries[0], entries[0].reports[0].protocol
    figures, columns = list(first.headline), [LABELS[figure] for figure in first.headline]
    lines, notes = [], []
    for entry in entries:
        origin = entry.reports[0].provenance
        labels = [entry.name, f"{origin.model}, {origin.modality}" if origin else ""]
        lines.append(
            Line(labels, [Value(entry.headline[f], entry.deviations.get(f)) for f in figures])
        )
    if any(entry.deviations for entry in entries):
        notes.append("± is the standard deviation over seeds.")
    if _comparable(entries):
        paper = published.MINI if protocol == "retrieval" else published.FULL
        for model, row in paper.rows.items():
            values = {f: Value(v, style="") for f, v in zip(paper.figures, row, strict=True)}
            lines.append(Line(["published", ", ".join(model)], list(map(values.get, figures))))
        notes += paper.notes
    title = f"{protocol.capitalize()} protocol, in percent"
    yield Sheet(title, ["run", "model"], columns, lines, notes)

    lines = [
        Line([e.name], [Value(e.headline[f], interval=e.interval(f)) for f in figures])
        for e in entries
    ]
    yield Sheet("95% intervals over subjects", ["run"], columns, lines)

    def difference(entry: Entry, figure: str) -> Value:
        points = entry.headline[figure] - first.headline[figure]
        return Value(points, interval=entry.interval(figure, first), style="+.1f")

    lines = [Line([e.name], [difference(e, figure) for figure in figures]) for e in entries[1:]]
    yield Sheet(f"Difference from {first.name}, with paired 95% intervals", ["run"], columns, lines)


def _breakdown(entries: Sequence[Entry], number: int) -> Sheet:
    """Table 5, 6 or 7: a line for each walk or view, and the average of each group of them."""
    grid = entries[0].reports[0].protocol != "retrieval"
    if number == 7:
        field, paper, against = "by_view", published.BY_VIEW, " of NM2 against NM1"
        groups = {f"L{v.layer}": [w.name for w in VIEWS if w.layer == v.layer] for v in VIEWS}
    else:
        field, paper = "by_probe" if grid else "by_covariate", published.BY_PROBE
        groups, against = walk_groups(mixed=number == 6), " against NM1"
        if not grid:
            covariate_of = {walk: c.name for c in COVARIATES for walk in c.walks}
            groups = {g: [*dict.fromkeys(covariate_of[w] for w in ws)] for g, ws in groups.items()}
    runs: list[list[Mapping[str, float]]] = [
        [getattr(r, field) for r in e.reports] for e in entries
    ]
    columns, notes = [entry.name for entry in entries], []
    if grid and _comparable(entries):
        runs += [
            [{name: row[i] for name, row in paper.items()}] for i in range(len(published.MODELS))
        ]
        columns += [f"{model} (published)" for model in published.MODELS]
        notes = [published.PARSING_NOTE, *[published.MISPRINT_NOTE] * (number == 6)]

    def line(group: str, label: str, names: Sequence[str]) -> Line:
        means = [[fmean(run[name] for name in names) for run in seeds] for seeds in runs]
        return Line([group, label], [Value(fmean(m), stdev(m) if m[1:] else None) for m in means])

    lines = []
    for group, members in groups.items():
        names = [name for name in members if all(name in run for seeds in runs for run in seeds)]
        lines += [line(group, name, [name]) for name in names]
        if len(names) > 1:
            lines.append(line(group, "average", names))
    title = f"Table {number}: {_TITLES[number]}, rank-1{against if grid else ''}"
    return Sheet(title, ["group", "probe"], columns, lines, notes)
