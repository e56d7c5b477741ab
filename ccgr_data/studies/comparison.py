"""Runs side by side: the paper's tables, other datasets, validation scores and settings."""

import json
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
from ccgr_data.evaluation.provenance import CCGR
from ccgr_data.evaluation.report import published
from ccgr_data.evaluation.report.files import describe_stamp, report_folder
from ccgr_data.evaluation.report.metrics import label_of
from ccgr_data.evaluation.report.tables import protocol_title, walk_groups
from ccgr_data.studies.entries import Entry, check_one_test_set, group_seeds
from ccgr_data.studies.runs import default_names, read_runs
from ccgr_data.studies.tables import Line, ScoreTable, Value, render, save_tables, show_tables

_TITLES = {5: "single covariates", 6: "mixed covariates", 7: "views"}
#: What the cross-dataset table shows of each probe set.
_MAIN_FIGURES = ("rank1", "rank1_hard", "rank1_easy", "map")
_SEEDS_NOTE = "± is the standard deviation over seeds."


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns."""

    entries: Sequence[Entry]
    tables: Sequence[ScoreTable]

    def show(self) -> None:
        """Print the tables."""
        show_tables(self.tables)

    def _repr_html_(self) -> str:
        return html_page(
            html_table(table.title, table.cells(str), len(table.labels), table.notes)
            for table in self.tables
        )

    def text(self, form: str) -> str:
        """The tables as "markdown", "latex" or "csv"."""
        return render(self.tables, form)

    def save(self, folder: AnyPath) -> list[Path]:
        """Write comparison.md, comparison.tex and comparison.csv. Returns their paths."""
        return save_tables(self.tables, user_path(folder) / "comparison")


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
    numbers = [int(choose("table", number, map(str, _TITLES))) for number in as_list(tables)]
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
    datasets = sorted({name for run in runs for name in run.results}, key=lambda n: (n != CCGR, n))
    for dataset in datasets:
        check_one_test_set(runs, dataset)

    entries = [entry.on(datasets[0] if datasets else CCGR) for entry in group_seeds(runs)]
    settings = _differing_settings(entries)
    about = {e.name: "; ".join(filter(None, [_stamps(e), settings[e.name]])) for e in entries}
    scored = {name: [e.on(name) for e in entries if e.on(name).results] for name in datasets}
    if numbers and CCGR not in scored:
        raise UsageError(
            " ".join(["Tables 5 to 7 need scores on CCGR, and no run has any.", *notes])
        )

    found = [_cross_dataset_table(entries, scored, about)] if datasets[1:] else []
    for own in scored.values():
        found += [*_dataset_tables(own, about), _other_figures_table(own, about)]
    found += [_breakdown(scored[CCGR], number, about) for number in numbers]
    found += [_validation_table(entries, about), _settings_table(entries, settings)]
    if unscored := [entry.name for entry in entries if not entry.runs[0].results]:
        notes.append(f"No test scores: {', '.join(unscored)}.")
    first, *others = (table for table in found if table.lines)
    return Comparison(entries, [first._replace(notes=[*notes, *first.notes]), *others])


def caveat_notes(caveats: Mapping[str, Iterable[str]], where: str = "") -> list[str]:
    """A sentence for each caveat of these rows. It names the rows unless it concerns them all."""
    names: dict[str, list[str]] = {}
    for name, own in caveats.items():
        for caveat in dict.fromkeys(own):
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


def _comparable(entries: Sequence[Entry]) -> bool:
    return all(report.comparable for entry in entries for report in entry.reports)


def _mean(values: Sequence[float], runs: str) -> Value:
    return Value(fmean(values), stdev(values) if values[1:] else None, runs=runs)


def _value(entry: Entry, figure: str, about: Mapping[str, str]) -> Value | None:
    values = [report.headline[figure] for report in entry.reports if figure in report.headline]
    return _mean(values, about[entry.name]) if values else None


def _labels(entry: Entry) -> list[str]:
    origin = entry.runs[0].provenance
    return [entry.name, f"{origin.model}, {origin.modality}" if origin else ""]


def _seeds_note(entries: Sequence[Entry]) -> list[str]:
    return [_SEEDS_NOTE] if any(entry.runs[1:] for entry in entries) else []


def _cross_dataset_table(
    entries: Sequence[Entry], scored: Mapping[str, Sequence[Entry]], about: Mapping[str, str]
) -> ScoreTable:
    columns, notes = {}, []
    for dataset, own in scored.items():
        title = "CCGR" if dataset == CCGR else dataset
        notes += _caveats(own, f" on {title}")
        for figure in own[0].headline:
            name, _, probe_set = figure.partition(" ")
            if name in _MAIN_FIGURES:
                label = probe_set if probe_set and name == "rank1" else label_of(figure)
                columns[f"{title} {label}"] = dataset, figure
    lines = [
        Line(
            _labels(e),
            [_value(e.on(dataset), figure, about) for dataset, figure in columns.values()],
        )
        for e in entries
    ]
    title = "Across datasets, in percent (rank-1 unless named)"
    return ScoreTable(title, ["run", "model"], list(columns), lines, notes + _seeds_note(entries))


def _dataset_tables(entries: Sequence[Entry], about: Mapping[str, str]) -> Iterator[ScoreTable]:
    """The headline figures on one dataset, their intervals, and the differences from the first."""
    first, protocol = entries[0], entries[0].reports[0].protocol
    is_ccgr, caveats = first.dataset == CCGR, _caveats(entries)
    figures = [f for f in first.headline if " " not in f or f.startswith("rank1 ")]
    columns, where = list(map(label_of, figures)), "" if is_ccgr else f" on {protocol}"

    lines = [Line(_labels(e), [_value(e, figure, about) for figure in figures]) for e in entries]
    notes = caveats + _seeds_note(entries)
    if is_ccgr and _comparable(entries):
        paper = published.MINI if protocol == "retrieval" else published.FULL
        lines += _published_lines(paper, figures)
        notes += paper.notes
    yield ScoreTable(
        f"{protocol_title(protocol)}, in percent", ["run", "model"], columns, lines, notes
    )

    lines = [
        Line(
            [e.name],
            [Value(e.headline[f], None, e.interval(f), runs=about[e.name]) for f in figures],
        )
        for e in entries
    ]
    yield ScoreTable(f"95% intervals over subjects{where}", ["run"], columns, lines, caveats)

    lines, notes = [], list(caveats)
    for entry in entries[1:]:
        points, intervals, shared = entry.differences(first)
        values = [Value(points[f], None, intervals[f], "+.1f", about[entry.name]) for f in figures]
        lines.append(Line([entry.name], values))
        if shared is not None:
            notes.append(f"{entry.name} is compared on the {shared:,} probes that both rows have.")
    title = f"Difference from {first.name}{where}, with paired 95% intervals"
    yield ScoreTable(title, ["run"], columns, lines, notes)


def _other_figures_table(entries: Sequence[Entry], about: Mapping[str, str]) -> ScoreTable:
    """All but rank-1 of a dataset with probe sets, which would be too many columns in one row."""
    pairs = [figure.split(" ", 1) for figure in entries[0].headline if " " in figure]
    probe_sets = list(dict.fromkeys(probe_set for _, probe_set in pairs))
    lines = [
        Line([label_of(name), e.name], [_value(e, f"{name} {one}", about) for one in probe_sets])
        for name in dict.fromkeys(name for name, _ in pairs if name != "rank1")
        for e in entries
    ]
    title = f"Other figures on {entries[0].dataset}, in percent"
    return ScoreTable(title, ["figure", "run"], probe_sets, lines, _caveats(entries))


def _published_lines(paper: published.Results, figures: Sequence[str]) -> Iterator[Line]:
    for source, rows in paper.by_source.items():
        for model, row in rows.items():
            values = {f: Value(v, style="") for f, v in zip(paper.figures, row, strict=True) if v}
            yield Line([f"published ({source})", ", ".join(model)], list(map(values.get, figures)))


def _validation_table(entries: Sequence[Entry], about: Mapping[str, str]) -> ScoreTable:
    lines = []
    for entry in entries:
        if best := [run.validation for run in entry.runs if run.validation]:
            figures = [one.rank1 for one in best], [one.map for one in best]
            steps = " / ".join(f"{one.step:,}" for one in best)
            lines.append(Line([entry.name, steps], [_mean(f, about[entry.name]) for f in figures]))
    title = "Validation on held-out training subjects, in percent"
    return ScoreTable(title, ["run", "best step"], ["rank-1", "mAP"], lines, _seeds_note(entries))


def _settings_table(entries: Sequence[Entry], settings: Mapping[str, str]) -> ScoreTable:
    rows = [[entry.name, _stamps(entry), settings[entry.name]] for entry in entries]
    lines = [Line(row, []) for row in rows] if any(any(row[1:]) for row in rows) else []
    return ScoreTable("Runs", ["run", "made from", "settings that differ"], [], lines)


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


def _breakdown(entries: Sequence[Entry], number: int, about: Mapping[str, str]) -> ScoreTable:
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
    sources = [about[entry.name] for entry in entries]
    if grid and _comparable(entries):
        runs += [
            [{name: row[i] for name, row in paper.items()}] for i in range(len(published.MODELS))
        ]
        columns += [f"{model} (published)" for model in published.MODELS]
        sources += [""] * len(published.MODELS)
        notes = [published.PARSING_NOTE, *[published.MISPRINT_NOTE] * (number == 6)]

    def line(group: str, label: str, names: Sequence[str]) -> Line:
        means = [[fmean(run[name] for name in names) for run in seeds] for seeds in runs]
        return Line([group, label], list(map(_mean, means, sources)))

    lines = []
    for group, members in groups.items():
        names = [name for name in members if all(name in run for seeds in runs for run in seeds)]
        lines += [line(group, name, [name]) for name in names]
        if len(names) > 1:
            lines.append(line(group, "average", names))
    title = f"Table {number}: {_TITLES[number]}, rank-1{against if grid else ''}"
    return ScoreTable(title, ["group", "probe"], columns, lines, [*_caveats(entries), *notes])
