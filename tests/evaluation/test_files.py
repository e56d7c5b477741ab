"""Results name their run, and are never taken for current ones once it has changed."""

import csv
import json

import pyarrow.parquet as pq
import pytest
from PIL import Image

from ccgr_data import UsageError
from ccgr_data.evaluation import (
    Provenance,
    load_embeddings,
    load_report,
    save_embeddings,
    score_run,
)
from tests.evaluation.reference import make, write_run

EMBEDDINGS, KEYS = make()


def make_run(folder, **changes):
    fields = {"digest": "abc123", "step": 4, "run": str(folder), "recipe": {"steps": 4}} | changes
    origin = Provenance(model="m", modality="pose", **fields)
    save_embeddings(folder / "embeddings.npz", [EMBEDDINGS], KEYS, provenance=origin)
    write_run(folder)
    return score_run(folder)


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("ccgr_data.evaluation.report.report.can_draw", lambda: False)


def test_every_file_has_the_digest_and_step(tmp_path):
    make_run(tmp_path).save(tmp_path / "pdf", "pdf")
    for name in ("scores", "walk_pairs", "view_pairs"):
        rows = csv.DictReader((tmp_path / f"{name}.csv").read_text().splitlines())
        assert {(row["digest"], row["step"]) for row in rows} == {("abc123", "4")}
    assert json.loads((tmp_path / "scores.json").read_text())["provenance"]["digest"] == "abc123"
    assert pq.read_metadata(tmp_path / "probes.parquet").metadata[b"digest"] == b"abc123"
    with Image.open(tmp_path / "walk_pairs.png") as plot:
        assert plot.info["Description"] == "digest abc123, step 4"
    assert b"digest abc123, step 4" in (tmp_path / "pdf/walk_pairs.pdf").read_bytes()


@pytest.mark.parametrize(
    ("summary", "message"),
    [
        ({"step": 40}, "of step 4, and the run is now at step 40"),
        ({"digest": "other"}, "other code, settings or data"),
        ({"digest": "", "recipe": {"steps": 40}}, "steps were changed"),  # as before 0.3.0
    ],
)
def test_old_results_are_refused_or_named(summary, message, ccgr, tmp_path, no_plots):
    run, elsewhere = tmp_path / "run", tmp_path / "elsewhere"
    make_run(run).save(elsewhere)
    write_run(run, **summary)
    for load in (load_report, load_embeddings, score_run):
        with pytest.raises(UsageError, match=message):
            load(run)
    for code, *words in (
        (2, "evaluate", run),
        (2, "compare", run),
        (2, "show", run, "--out", tmp_path / "a.png"),
        (0, "evaluate", run / "embeddings.npz"),
        (0, "compare", elsewhere),
    ):
        result = ccgr(*words)
        assert (result.code, message in " ".join((result.out + result.err).split())) == (code, True)


def test_results_without_a_digest_stay_current(tmp_path, no_plots):
    report = make_run(tmp_path, digest=None)
    assert load_report(tmp_path) == report
    write_run(tmp_path, {"steps": 4}, digest="")
    assert load_report(tmp_path) == report
    (tmp_path / "run.json").write_text(json.dumps({"another": "tool's"}))
    assert load_report(tmp_path) == report


@pytest.mark.parametrize(
    "options", [{"views": "overhead"}, {"metric": "cosine"}, {"protocol": "easy"}]
)
def test_a_runs_own_report_comes_back_after_it_is_replaced(
    options, tmp_path, no_plots, monkeypatch
):
    own = make_run(tmp_path)
    load_embeddings(tmp_path).evaluate(**options).save(tmp_path)
    assert load_report(tmp_path) != own
    assert score_run(tmp_path) == own == load_report(tmp_path)
    monkeypatch.delattr("ccgr_data.evaluation.embeddings_file.evaluate")
    assert score_run(tmp_path) == own
    (tmp_path / "embeddings.npz").unlink()
    assert score_run(tmp_path) == own
