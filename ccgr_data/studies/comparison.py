"""Runs side by side: the paper's tables, other datasets, validation scores and settings."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ccgr_data._runtime.files import AnyPath, atomic_write, user_path
from ccgr_data._runtime.names import choose
from ccgr_data._runtime.tables import Cell, Table, Value, csv_text, html_page, show
from ccgr_data.errors import UsageError
from ccgr_data.evaluation.protocols import is_ccgr
from ccgr_data.evaluation.report.files import describe_stamp, report_folder
from ccgr_data.evaluation.report.report import dataset_title
from ccgr_data.evaluation.report.scores import LABELS, Measure
from ccgr_data.evaluation.report.tables import (
    MAIN_FIGURES,
    Column,
    mean_of,
    paper_table,
    published_rows,
)
from ccgr_data.evaluation.report.views import GridReport
from ccgr_data.selection import as_list
from ccgr_data.studies.entries import Entry, check_one_test_set, group_seeds
from ccgr_data.studies.runs import default_names, read_runs

_ENDINGS = {"markdown": ".md", "latex": ".tex", "csv": ".csv"}
_CSV_HEADER = ("table", "row", "column", "percent", "deviation", "low", "high", "notes", "runs")


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns."""

    entries: Sequence[Entry]
    tables: Sequence[Table]

    def show(self) -> None:
        """Print the tables."""
        show(*self.tables)

    def _repr_html_(self) -> str:
        return html_page(self.tables)

    def text(self, form: str) -> str:
        """The tables as "markdown", "latex" or "csv"."""
        if (form := choose("format", form, _ENDINGS)) == "csv":
            return csv_text([_CSV_HEADER, *(row for one in self.tables for row in _csv_rows(one))])
        return "\n".join(map(Table.markdown if form == "markdown" else Table.latex, self.tables))

    def save(self, folder: AnyPath, name: str = "comparison") -> list[Path]:
        """Write comparison.md, comparison.tex and comparison.csv. Returns their paths."""
        paths = {form: user_path(folder) / (name + ending) for form, ending in _ENDINGS.items()}
        for form, path in paths.items():
            with atomic_write(path) as file:
                file.write(self.text(form).encode())
        return list(paths.values())


def compare(
    folders: Iterable[AnyPath],
    *,
    names: Iterable[str] | None = None,
    tables: Iterable[int | str] = (),
) -> Comparison:
    """Compare runs or saved reports. On each dataset they need one test set and one protocol.

        print(compare(["runs/a", "runs/b"], tables=[5, 6, 7]).text("latex"))

    Runs that differ only in seed share a row. Differences are from the first row. `names` are by
    default the folders', and `tables` adds the paper's Tables 5, 6 or 7.
    """
    paths = [report_folder(folder) for folder in as_list(folders)]
    numbers = [int(choose("table", number, "567")) for number in as_list(tables)]
    labels = default_names(paths) if names is None else list(map(str, as_list(names)))
    if not paths or not len(paths) == len(labels) == len(set(labels)):
        raise UsageError(
            "A comparison needs at least one folder, each given once and with a name of its own; "
            f"got {len(paths)} folder(s) and the names {labels}."
        )
    runs = read_runs(paths, labels)
    notes = [note for run in runs for note in run.notes]
    if not any(run.results or run.validation for run in runs):
        remedy = "Repeat the training command without --no-score, or train with --validate."
        raise UsageError(" ".join(["No run has current scores to compare.", *notes, remedy]))
    datasets = list(dict.fromkeys(name for run in runs for name in run.results))
    for dataset in datasets:
        check_one_test_set(runs, dataset)
    if numbers and not any(map(is_ccgr, datasets)):
        raise UsageError(
            " ".join(["Tables 5 to 7 need scores on CCGR, and no run has any.", *notes])
        )

    entries = group_seeds(runs, datasets[0] if datasets else "")
    settings = _differing_settings(entries)
    about = {entry.name: (_stamps(entry), settings[entry.name]) for entry in entries}
    entries = [replace(e, source="; ".join(filter(None, about[e.name]))) for e in entries]
    scored = [[e.on(name) for e in entries if e.on(name).results] for name in datasets]

    found = [_cross_dataset_table(entries, scored)] if datasets[1:] else []
    for rows in scored:
        found += [_headline_table(rows), *_interval_tables(rows), _other_figures_table(rows)]
        found += [_paper_table(number, rows) for number in numbers if is_ccgr(rows[0].dataset)]
    described = [(name, *texts) for name, texts in about.items() if any(map(any, about.values()))]
    found += [
        _validation_table(entries),
        Table("Runs", ["run", "made from", "settings that differ"], described),
    ]
    if unscored := [entry.name for entry in entries if not entry.runs[0].results]:
        notes.append(f"No test scores: {', '.join(unscored)}.")
    first, *others = (table for table in found if table.rows)
    return Comparison(entries, [first._replace(notes=[*notes, *first.notes]), *others])


def caveat_notes(caveats: Mapping[str, Iterable[str]], where: str = "") -> list[str]:
    """A sentence for each caveat of these rows. It names the rows unless it concerns them all."""
    names: dict[str, list[str]] = {}
    for name, reasons in caveats.items():
        for caveat in dict.fromkeys(reasons):
            names.setdefault(caveat, []).append(name)
    return [
        f"Not comparable with the paper's{where}"
        + ("" if len(rows) == len(caveats) else f" ({', '.join(rows)})")
        + f": {caveat}."
        for caveat, rows in names.items()
    ]


def _caveats(entries: Sequence[Entry], where: str = "") -> list[str]:
    caveats = {e.name: [c for report in e.reports for c in report.caveats] for e in entries}
    return caveat_notes(caveats, where)


def _seeds_note(entries: Sequence[Entry]) -> list[str]:
    has_seeds = any(entry.runs[1:] for entry in entries)
    return ["± is the standard deviation over seeds."] if has_seeds else []


def _model(entry: Entry) -> str:
    origin = entry.runs[0].provenance
    return f"{origin.model}, {origin.modality}" if origin else ""


def _trained_on(entry: Entry) -> str:
    if not (origin := entry.runs[0].provenance) or not origin.training_dataset:
        return ""
    return dataset_title(origin.training_dataset) + " (synthetic)" * origin.synthetic_training


def _title(entries: Sequence[Entry]) -> str:
    return entries[0].reports[0].benchmark_title


def _first_measures(entries: Sequence[Entry]) -> list[Measure]:
    """Of named probe sets only rank-1, since the rest would be too many columns for one row."""
    return [m for m in entries[0].reports[0].measures if m.figure == "rank1" or not m.probe_set]


def _cross_dataset_table(entries: Sequence[Entry], scored: Sequence[Sequence[Entry]]) -> Table:
    headings, columns, notes = ["run", "model", "trained on"], [], []
    for rows in scored:
        notes += _caveats(rows, f" on {_title(rows)}")
        for measure in (m for m in _first_measures(rows) if m.figure in MAIN_FIGURES):
            headings.append(f"{_title(rows)} {measure.probe_set or measure.label}")
            columns.append((rows[0].dataset, str(measure)))
    lines = [
        (e.name, _model(e), _trained_on(e), *(e.on(name).value(figure) for name, figure in columns))
        for e in entries
    ]
    title = "Across datasets, in percent (rank-1 unless named)"
    return Table(title, headings, lines, notes + _seeds_note(entries))


def _headline_table(entries: Sequence[Entry]) -> Table:
    """The headline figures on one dataset and, if all can be compared with them, the published."""
    report, measures, notes = entries[0].reports[0], _first_measures(entries), _caveats(entries)
    sources, home = () if notes else report.published, dataset_title(report.dataset)
    headings = ["run", "model", "trained on", *(measure.label for measure in measures)]
    lines: list[Sequence[Cell]] = [
        (e.name, _model(e), _trained_on(e), *(e.value(str(m)) for m in measures)) for e in entries
    ]
    for source, model, cells in published_rows(sources, measures):
        lines.append((f"published ({source})", model, home, *cells))
    origins = [entry.runs[0].provenance for entry in entries]
    if {origin and origin.training_dataset for origin in origins} <= {None, report.dataset}:
        headings, lines = headings[:2] + headings[3:], [(*row[:2], *row[3:]) for row in lines]
    notes += [*_seeds_note(entries), *(source.note for source in sources if source.note)]
    return Table(f"{report.heading}, in percent", headings, lines, notes)


def _interval_tables(entries: Sequence[Entry]) -> Iterator[Table]:
    """Each row's intervals, and its differences from the first row."""
    first, measures, notes = entries[0], _first_measures(entries), _caveats(entries)
    figures, headings = list(map(str, measures)), ["run", *(measure.label for measure in measures)]

    def with_interval(entry: Entry, figure: str) -> Cell:
        value = entry.value(figure)
        return value and value._replace(deviation=None, interval=entry.interval(figure))

    lines = [(e.name, *(with_interval(e, figure) for figure in figures)) for e in entries]
    yield Table(f"95% intervals over subjects on {_title(entries)}", headings, lines, [*notes])

    lines = []
    for e in entries[1:]:
        points, intervals, shared = e.differences(first)
        lines.append(
            (e.name, *(Value(points[f], None, intervals[f], "+.1f", e.source) for f in figures))
        )
        if shared is not None:
            notes.append(f"{e.name} is compared on the {shared:,} probes that both rows have.")
    title = f"Difference from {first.name} on {_title(entries)}, with paired 95% intervals"
    yield Table(title, headings, lines, notes)


def _other_figures_table(entries: Sequence[Entry]) -> Table:
    others = [m for m in entries[0].reports[0].measures if m not in _first_measures(entries)]
    probe_sets = list(dict.fromkeys(measure.probe_set for measure in others))
    lines = [
        (LABELS[figure], e.name, *(e.value(str(Measure(figure, name))) for name in probe_sets))
        for figure in dict.fromkeys(measure.figure for measure in others)
        for e in entries
    ]
    title = f"Other figures on {_title(entries)}, in percent"
    return Table(title, ["figure", "run", *probe_sets], lines, _caveats(entries))


def _paper_table(number: int, entries: Sequence[Entry]) -> Table:
    columns = [Column(e.name, [report.scores for report in e.reports], e.source) for e in entries]
    is_retrieval, caveats = not isinstance(entries[0].reports[0], GridReport), _caveats(entries)
    table = paper_table(number, columns, is_retrieval, comparable=not caveats)
    return table._replace(
        title=f"{table.title}, on {_title(entries)}", notes=caveats or table.notes
    )


def _validation_table(entries: Sequence[Entry]) -> Table:
    lines = []
    for entry in entries:
        if best := [run.validation for run in entry.runs if run.validation]:
            figures = [one.rank1 for one in best], [one.map for one in best]
            steps = " / ".join(f"{one.step:,}" for one in best)
            lines.append((entry.name, steps, *(mean_of(one, entry.source) for one in figures)))
    title = "Validation on held-out training subjects, in percent"
    return Table(title, ["run", "best step", "rank-1", "mAP"], lines, _seeds_note(entries))


def _stamps(entry: Entry) -> str:
    stamps = (describe_stamp(run.provenance.stamp()) for run in entry.runs if run.provenance)
    return "; ".join(dict.fromkeys(filter(None, stamps)))


def _differing_settings(entries: Sequence[Entry]) -> dict[str, str]:
    """For each row, its value of each setting that is not the same in all rows."""
    rows = {entry.name: dict(entry.runs[0].settings) for entry in entries}
    for entry in entries:
        if entry.runs[1:]:
            rows[entry.name]["seed"] = sorted((run.settings["seed"] for run in entry.runs), key=str)
    differing = []
    for name in dict.fromkeys(name for row in rows.values() for name in row):
        # A run that is not scored on a dataset has no metric there, which is no difference.
        is_scoring = name.rpartition(".")[2] in ("metric", "flatten")
        values = [row.get(name) for row in rows.values() if name in row or not is_scoring]
        if any(value != values[0] for value in values):
            differing.append(name)

    def text(value: object) -> str:
        return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)

    return {
        entry: ", ".join(f"{name}={text(row[name])}" for name in differing if name in row)
        for entry, row in rows.items()
    }


def _csv_rows(table: Table) -> Iterator[Sequence[object]]:
    """A row for each figure."""
    for row in table.rows:
        name = ", ".join(cell for cell in row if cell and isinstance(cell, str))
        for heading, cell in zip(table.headings, row, strict=True):
            if isinstance(cell, Value):
                numbers = cell.percent, cell.deviation, *(cell.interval or (None, None))
                yield table.title, name, heading, *numbers, " ".join(table.notes), cell.source
