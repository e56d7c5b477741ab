import csv
import re
import shutil
import subprocess
from dataclasses import replace
from statistics import fmean, stdev

import numpy as np
import pyarrow as pa
import pytest

from ccgr_data import UsageError, evaluate
from ccgr_data._runtime.latex import _SYMBOLS
from ccgr_data.catalog import VIEWS
from ccgr_data.datasets import DATASETS
from ccgr_data.evaluation import Protocol, Provenance, save_embeddings
from ccgr_data.studies import compare
from tests import processes
from tests.evaluation.reference import make, write_run
from tests.evaluation.test_other_datasets import perfect, whole
from tests.evaluation.test_report import WHOLE_MINI

EMBEDDINGS, KEYS = make(subjects=20)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Saves a report of the embeddings with some noise, and returns its folder."""
    monkeypatch.setattr("ccgr_data.evaluation.report.report.can_draw", lambda: False)

    def run(
        name, seed=0, noise=0.3, trained_on=(), rate=0.1, step=9, validate=0, update=None, **options
    ):
        recipe = {"seed": seed, "rate": rate, "validate": validate}
        origin = Provenance(
            model="mine", modality="pose", step=step, trained_on=trained_on, recipe=recipe
        )
        noisy = EMBEDDINGS + noise * np.random.default_rng(seed).normal(size=EMBEDDINGS.shape)
        report = evaluate(noisy, KEYS, provenance=origin, **options)
        report.model_copy(update=update).save(tmp_path / name)
        return tmp_path / name

    return run


def test_only_runs_that_differ_in_seed_alone_share_a_row(run):
    folders = [run("a0"), run("b", 1, rate=0.2), run("a1", 1), run("a2", 2), run("again", 2)]
    folders.append(run("cosine", 3, metric="cosine"))
    entries = compare(folders).entries
    assert [entry.name for entry in entries] == ["a0 (3 seeds)", "b", "again", "cosine"]
    figures = [report.rank1_hard for report in entries[0].reports]
    assert entries[0].headline["rank1_hard"] == fmean(figures)
    assert entries[0].value("rank1_hard").deviation == stdev(figures) > 0
    assert f"| {fmean(figures):.1f} ± {stdev(figures):.1f} |" in compare(folders).text("markdown")


@pytest.mark.parametrize(("validate", "rows"), [(0, 2), (5, 1)])
def test_seeds_may_differ_in_the_step_that_validation_chose(run, validate, rows):
    folders = [run("a", 0, step=4, validate=validate), run("b", 1, step=9, validate=validate)]
    assert len(compare(folders).entries) == rows


def test_differences_are_paired(run):
    first, same, near, worse = compare(
        [run("a"), run("same"), run("near", noise=0.31), run("worse", noise=2)]
    ).entries
    low, high = first.interval("rank1_hard")
    assert (low, high) == pytest.approx(first.reports[0].intervals["rank1_hard"])
    assert sum(same.differences(first).intervals["rank1_hard"]) == 0
    assert np.ptp(near.differences(first).intervals["rank1_hard"]) < (high - low) / 3
    low, high = worse.differences(first).intervals["rank1_hard"]
    assert low < worse.headline["rank1_hard"] - first.headline["rank1_hard"] < high < 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": "easy"}, "one protocol"),
        ({"covariates": "BG"}, "one test set"),
        ({"synthetic": True}, "one test set"),
    ],
)
def test_other_test_sets_and_protocols_are_refused(run, options, message):
    with pytest.raises(UsageError, match=message):
        compare([run("a"), run("b", **options)])


def test_another_gallery_of_the_same_size_is_refused(run):
    with pytest.raises(UsageError, match="one test set"):
        compare([run("a", gallery=KEYS[:100]), run("b", gallery=KEYS[1:101])])


@pytest.mark.parametrize("form", ["markdown", "latex", "csv"])
def test_published_rows_appear_only_where_comparable(run, form):
    complete = {"caveat": None}
    folders = [run("a", update=complete), run("b", update=complete | {"test_set": "lacks a few"})]
    text = compare(folders, tables=[5, 6, 7]).text(form)
    assert all(word in text for word in ("CSTL", "42.5", "later corrections", "64.9", "32.0"))
    text = compare([run("mini", update=WHOLE_MINI, one_probe=True)]).text(form)
    assert "46.53" in text and re.search(r"Table 1.*BiggerGait \(grouped\), rgb.*87\.8", text)
    assert re.search(r"project page.*GaitMax, rgb.*83\.6", text)

    text = compare([folders[0], run("leak", update=complete, trained_on=(601,))]).text(form)
    assert "(leak): the model trained on 1 of the 20" in text and "CSTL" not in text


def test_tables_5_to_7_hold_the_reports_figures(run):
    for options, field in (({}, "by_probe"), ({"gallery": KEYS[::3]}, "by_covariate")):
        comparison = compare([run("a", **options)], tables=[5, 6, 7])
        [report] = comparison.entries[0].reports
        rows = csv.DictReader(comparison.text("csv").splitlines())
        found = {row["row"].split(", ")[-1]: float(row["percent"]) for row in rows}
        assert (getattr(report, field) | report.by_view).items() <= found.items()


def test_names_stay_text(run, capsys):
    name = "=[red]a|b_\\input{x}&%\n\x1b<b>"
    comparison = compare([run("a"), run("b")], names=["first", name])
    assert r"| =\[red\]a\|b\_\\input{x}\&%  \<b\> |" in comparison.text("markdown")
    latex = r"={[}red{]}a\textbar{}b\_\textbackslash{}input\{x\}\&\%  \textless{}b\textgreater{} &"
    assert latex in comparison.text("latex")
    cells = {cell for row in csv.reader(comparison.text("csv").splitlines()) for cell in row}
    assert any(cell.startswith("'=[red]") for cell in cells)
    assert not any(cell.startswith("=") for cell in cells)
    comparison.show()
    out = capsys.readouterr().out
    assert "[red]" in out and "\x1b" not in out


def test_the_command(run, ccgr, tmp_path):
    folders = [str(run("x/run")), str(run("y/run", noise=1) / "scores.json")]
    assert re.search(r"Difference from x/run.*y/run", ccgr("compare", *folders).out, re.S)
    result = ccgr("compare", *folders, "--format", "latex", "--tables", "5,7")
    [_, latex, _] = compare(folders, tables=[5, 7]).save(tmp_path)
    assert result.out == latex.read_text("utf-8") and "Table 7" in result.out
    for wrong in (["--format", "pdf"], ["--tables", "4"], ["--name", "a"], folders, ["absent"]):
        assert ccgr("compare", *folders, *wrong).code == 2


def trained(folder, seed=0, step=9, validation=None, scored=True, dataset="ccgr", **settings):
    """A run's folder. Returns the provenance of its results."""
    fields = {"digest": f"of-{folder.name}", "step": step, "validation": validation}
    record = write_run(folder, {"seed": seed, "code": "v1"} | settings, dataset=dataset, **fields)
    origin = record.provenance(synthetic=False, run=str(folder))
    if scored:
        evaluate(EMBEDDINGS, KEYS, provenance=origin).save(folder)
    return origin


def test_other_code_or_transforms_get_rows_that_show_the_difference(run, tmp_path):
    changes = {"a": {}, "a1": {}, "b": {"code": "v2"}, "c": {"transform": "flip", "args": {"n": 2}}}
    for seed, (name, settings) in enumerate(changes.items()):
        trained(tmp_path / name, seed, **settings)
    comparison = compare([tmp_path / name for name in changes])
    assert {row[0]: row[2] for row in comparison.tables[-1].rows} == {
        "a (2 seeds)": "seed=[0, 1], code=v1",
        "b": "seed=2, code=v2",
        "c": "seed=3, code=v1, transform=flip, args.n=2",
    }
    assert "digest of-b, step 9; seed=2, code=v2" in comparison.text("csv")


def test_a_sweep_is_compared_by_validation_alone(run, tmp_path):
    for name, seed, rate, rank1 in (("a", 0, 0.1, 40), ("a1", 1, 0.1, 50), ("b", 0, 0.2, 30)):
        best = {"step": rank1, "rank1": rank1, "map": 20}
        trained(tmp_path / name, seed, rank1, best, scored=False, rate=rate)
    text = compare([tmp_path / name for name in ("a", "a1", "b")]).text("markdown")
    assert "| a (2 seeds) | 40 / 50 | 45.0 ± 7.1 | 20.0 ± 0.0 |" in text and "rate=0.2" in text

    trained(tmp_path / "scored")
    text = compare([tmp_path / "b", tmp_path / "scored"]).text("markdown")
    assert "Hard protocol" in text and "No test scores: b." in text and "metric" not in text


def test_the_cross_dataset_table(run, ccgr, tmp_path):
    lab = Protocol(name="lab", gallery="NM1", probes={"NM": "NM2", "BG": "BG*"})
    (tmp_path / "lab.json").write_text(lab.model_dump_json())
    origins = {name: trained(tmp_path / name, code=name) for name in "abc"}
    for name, out in (("a", []), ("b", ["--out", tmp_path / "b-lab"])):
        origin = origins[name].model_copy(update={"dataset": "Lab"})
        save_embeddings(tmp_path / "lab.npz", [EMBEDDINGS], KEYS, provenance=origin)
        ccgr("evaluate", tmp_path / "lab.npz", "--protocol", tmp_path / "lab.json", *out)
    folders = [tmp_path / name for name in ("a", "b", "c", "b-lab")]
    table = compare(folders).tables[0]
    assert table.headings[3:] == ["CCGR rank-1 hard", "CCGR rank-1 easy", "lab NM", "lab BG"]
    expected = evaluate(EMBEDDINGS, KEYS, lab).rank1["BG"]
    found = {row[0]: row[-1] and row[-1].percent for row in table.rows}
    assert found == {"a": expected, "b": expected, "c": None}
    rank5 = evaluate(EMBEDDINGS, KEYS, lab).rank5
    assert f"| rank-5 | b | {rank5['NM']:.1f} | {rank5['BG']:.1f} |" in compare(folders).text(
        "markdown"
    )

    write_run(tmp_path / "a", digest="of-a", step=20)
    table = compare(folders).tables[0]
    assert not any(table.rows[0][3:]) and "a/lab are left out" in " ".join(table.notes)


def test_any_dataset_may_be_the_home_one_and_every_report_in_a_run_is_found(run, tmp_path):
    mini = replace(DATASETS["ccgr-mini"], partition=DATASETS["ccgr"].partition)
    keys = whole("casia-b")
    for name, home in (("a", "casia-b"), ("b", "ccgr-mini")):
        origin = trained(tmp_path / name, scored=False, dataset=home)
        reports = [
            perfect(keys, dataset=DATASETS["casia-b"], provenance=origin),
            evaluate(EMBEDDINGS, KEYS, dataset=mini, gallery=KEYS[::3], provenance=origin),
            perfect(keys[:330], dataset=DATASETS["casia-b*"], provenance=origin),
        ]
        for report in reports:
            report.save(
                tmp_path / name / ("" if report.dataset == home else f"x/{report.folder_name}")
            )
    trained(tmp_path / "a/inner")
    comparison = compare([tmp_path / "a", tmp_path / "b"], tables=[7])
    across, home = comparison.tables[:2]
    assert across.headings[2:6] == ["trained on", "CASIA-B NM", "CASIA-B BG", "CASIA-B CL"]
    assert {"CCGR-Mini rank-1", "CCGR-Mini mAP", "CASIA-B* CL"} < set(across.headings)
    assert [row[2] for row in across.rows] == ["CASIA-B", "CCGR-Mini"]
    assert all(all(row) for row in across.rows) and len(across.headings) == 11
    assert [row[2] for row in home.rows] == ["CASIA-B", "CCGR-Mini", "CASIA-B"]
    published = r"published (OpenGait's model zoo) & GaitBase, silhouette & CASIA-B & 97.6 & 94.0"
    assert published in comparison.text("latex")
    assert "Table 7: views, rank-1, on CCGR-Mini" in comparison.text("latex")


def test_sparse_retrieval_is_taken_for_mini_and_a_dense_grid_is_not():
    keys = [f"{601 + n}/{walk}/{VIEWS[n].name}" for n in range(9) for walk in ("BG", "CL")]
    assert perfect(keys, gallery=keys[::2]).benchmark_title == "CCGR-Mini"
    assert perfect(KEYS, gallery=KEYS[::2]).benchmark_title == "CCGR"


@pytest.mark.parametrize(
    ("contents", "is_refused"),
    [
        ([{"pose": "1"}, {"pose": "1"}, {}], False),
        ([{"pose": "1"}, {"silhouette": "2"}, {"pose": "1", "silhouette": "2"}], False),
        ([{"pose": "1"}, {"pose": "replaced"}], True),
        ([{"silhouette": "2"}, {"pose": "1"}, {"pose": "replaced", "silhouette": "2"}], True),
    ],
)
def test_other_contents_are_another_test_set(run, contents, is_refused):
    origins = [Provenance(model="m", modality=",".join(one), contents=one) for one in contents]
    folders = [run(str(n), update={"provenance": origin}) for n, origin in enumerate(origins)]
    if is_refused:
        with pytest.raises(UsageError, match=r"one test set.* different pose data of CCGR"):
            compare(folders)
    else:
        assert len(compare(folders).entries) == len(contents)


def test_seeds_that_compute_differently_get_rows_of_their_own(run):
    def seed(number, loss):
        fingerprint = {"loss": {"values": [loss], "tolerance": 1e-3}}
        origin = Provenance(
            model="m", modality="pose", recipe={"seed": number}, fingerprint=fingerprint
        )
        return run(str(number), update={"provenance": origin})

    entries = compare([seed(0, 1.0), seed(1, 1.0001), seed(2, 1.1)]).entries
    assert [entry.name for entry in entries] == ["0 (2 seeds)", "2"]


def test_two_protocols_of_one_name_are_not_compared(run):
    first, second = (
        Protocol(name="lab", gallery=g, probes={"all": "BG*"}, ignore=i)
        for g, i in (("NM1", "NM2"), ("NM2", "NM1"))
    )
    with pytest.raises(UsageError, match="one test set"):
        compare([run("a", protocol=first), run("b", protocol=second)])


def test_different_probes_are_paired_where_they_are_shared(run, tmp_path):
    gallery, report = KEYS[::3], evaluate(EMBEDDINGS, KEYS, gallery=KEYS[::3])
    misses = report.per_probe.filter(np.array(report.per_probe["rank"]) > 1)["key"].to_pylist()
    kept = ~np.isin(KEYS, misses[::2])
    fewer = evaluate(EMBEDDINGS[kept], np.array(KEYS)[kept], gallery=gallery)
    for name, one in (("all", report), ("fewer", fewer)):
        one.model_copy(update={"caveat": None}).save(tmp_path / name)
    comparison = compare([tmp_path / "all", tmp_path / "fewer"])
    first, second = comparison.entries
    points, intervals, shared = second.differences(first)
    assert fewer.rank1 > report.rank1 and set(points.values()) == {0}
    assert sum(intervals["rank1"]) == 0 and shared == fewer.probes
    assert f"on the {shared} probes that both" in comparison.text("markdown")


def test_no_runs_probes_stay_in_memory(run, tmp_path):
    report = evaluate(EMBEDDINGS, KEYS)
    large = pa.concat_tables([report.per_probe] * 100)
    report.model_copy(update={"per_probe": large}).save(tmp_path / "a")
    before = pa.total_allocated_bytes()
    comparison = compare([tmp_path / "a"] * 10, names=range(10))
    assert len(comparison.entries) == 10 and pa.total_allocated_bytes() - before < large.nbytes / 10


def test_comparing_needs_no_torch(run):
    code = "import sys; from ccgr_data.studies import compare; compare(sys.argv[1:])"
    code += "; from ccgr_data.evaluation import PROTOCOLS, Group, Provenance, Report, load_report"
    code += "; print('torch' in sys.modules)"
    assert processes.python("-c", code, run("a")) == "False\n"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_pdflatex_compiles_the_tables(run, tmp_path):
    names = ["\u03b1=0.1", "λ≤10⁻³", "Müller's señal ø", "".join(_SYMBOLS), "[a]*\\input{x}"]
    comparison = compare([run("a", update={"caveat": None})] * 5, names=names, tables=[7])
    assert comparison.text("latex").isascii() and r"$\alpha$=0.1" in comparison.text("latex")
    comparison.save(tmp_path)
    page = r"\documentclass{article}\begin{document}\input{comparison}\end{document}"
    (tmp_path / "page.tex").write_text(page)
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "page.tex"]
    result = subprocess.run(command, cwd=tmp_path, input="", capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:]


def test_a_script_that_pdflatex_lacks_names_the_engine(run):
    text = compare([run("a")], names=["步态"]).text("latex")
    assert text.startswith("% This table needs xelatex or lualatex, and a font that has: 步态\n")
