"""The reports in data/reports were written by the releases that they are named after."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from ccgr_data import DataError, UsageError, evaluate
from ccgr_data.evaluation import Protocol, Provenance, load_embeddings, load_report
from ccgr_data.evaluation.report.upgrade import split_synthetic
from ccgr_data.studies import compare

DATA = Path(__file__).parent / "data" / "reports"
STORED = load_embeddings(DATA / "embeddings.npz")
LAB = Protocol(name="lab", gallery="NM1", probes={"NM": "NM2", "a bag": "BG"}, reid=True)
OPTIONS = {
    "hard": {},
    "retrieval": {"gallery": STORED.keys[::6]},
    "probe-sets": {"protocol": LAB},
    "listed-probes": {"protocol": "gait3d", "probes": STORED.keys[::6]},
}
FOLDERS = sorted(path.name for path in DATA.iterdir() if path.is_dir())


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("ccgr_data.evaluation.report.report.can_draw", lambda: False)


def rows(path, width):
    return [row[:width] for row in csv.reader(path.read_text().splitlines())]


@pytest.mark.parametrize("name", FOLDERS)
def test_an_old_report_opens_whole_and_saves_the_same_figures(name, tmp_path):
    report, written = (
        load_report(DATA / name),
        json.loads((DATA / name / "scores.json").read_text()),
    )
    origin, found = written.pop("provenance", None), report.to_dict()
    assert len(written.pop("caveats", report.caveats)) == len(report.caveats)
    assert {field: found[field] for field in written} == written
    assert (origin and origin["step"]) == (report.provenance and report.provenance.step)
    assert "<table>" in report._repr_html_()

    report.save(tmp_path)
    assert load_report(tmp_path) == report
    for path in (DATA / name).glob("*.csv"):
        assert sorted(rows(tmp_path / path.name, 3)) == sorted(rows(path, 3))


@pytest.mark.parametrize("name", FOLDERS)
def test_the_same_embeddings_score_as_they_did_and_can_be_compared(name, tmp_path):
    release, _, kind = name.partition("-")
    old = load_report(DATA / name)
    new = evaluate(STORED.embeddings, STORED.keys, synthetic=True, **OPTIONS[kind])
    assert {figure: new.headline[figure] for figure in old.headline} == pytest.approx(old.headline)
    assert (new.benchmark, new.rules) == (old.benchmark, old.rules) or release == "0.1.0"
    new.save(tmp_path)
    if release == "0.1.0":
        with pytest.raises(UsageError, match=r"0\.1\.0 did not save.*ccgr evaluate"):
            compare([tmp_path, DATA / name])
    else:
        first, second = compare([tmp_path, DATA / name]).entries
        points, _, shared = second.differences(first)
        assert shared is None and list(points.values()) == pytest.approx([0] * len(points))


def test_a_damaged_report_of_the_first_release_is_named(tmp_path):
    folder = shutil.copytree(DATA / "0.1.0-hard", tmp_path / "report")
    (folder / "walk_pairs.csv").write_text("probe,BG\nBG,fifty\n")
    with pytest.raises(DataError, match="damaged"):
        load_report(folder)


def test_a_folder_that_a_run_on_synthetic_data_embedded_is_no_longer_synthetic():
    origin = Provenance(model="m", modality="silhouette", digest="a", dataset="CASIA-B")
    found = split_synthetic(True, origin)
    assert (found["synthetic"], found["provenance"].synthetic_training) == (False, True)
    assert split_synthetic(True, origin.model_copy(update={"dataset": "ccgr"}))["synthetic"]
