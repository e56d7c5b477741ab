import csv
import re
from statistics import fmean, stdev

import numpy as np
import pytest

from ccgr_data import UsageError, evaluate
from ccgr_data.evaluation import Provenance
from ccgr_data.studies import compare
from tests.evaluation.reference import make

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
    assert entries[0].deviations["rank1_hard"] == stdev(figures) > 0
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
    assert sum(same.interval("rank1_hard", first)) == 0
    assert np.ptp(near.interval("rank1_hard", first)) < (high - low) / 3
    low, high = worse.interval("rank1_hard", first)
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
    whole = {"caveat": None}
    folders = [run("a", update=whole), run("b", update=whole | {"test_set": "lacks a few"})]
    text = compare(folders, tables=[5, 6, 7]).text(form)
    assert all(word in text for word in ("CSTL", "42.5", "later corrections", "64.9", "32.0"))
    assert "46.53" in compare([run("mini", update=whole, one_probe=True)]).text(form)

    text = compare([folders[0], run("leak", update=whole, trained_on=(601,))]).text(form)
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
