import csv
import json
import re
from statistics import fmean

import numpy as np
import pytest
from PIL import Image

from ccgr_data import catalog, evaluate
from ccgr_data.catalog import paper, probes
from ccgr_data.catalog.keys import CELLS
from ccgr_data.datasets.ccgr import CCGR
from ccgr_data.evaluation import Provenance
from tests.evaluation.reference import make

TEST = np.array([subject.id for subject in catalog.SUBJECTS if subject.split == "test"])
WHOLE_MINI = {"caveat": None, "dataset": "ccgr-mini", "benchmark": "ccgr-mini"}


@pytest.fixture(scope="module")
def report():
    return evaluate(*make())


def shown(report, capsys):
    report.show()
    return re.sub(r" +", " ", capsys.readouterr().out)


def test_a_subset_is_never_shown_beside_the_paper(report, capsys):
    text = shown(report, capsys)
    assert all(f"Table {number}" in text for number in (5, 6, 7))
    assert f"average {fmean([report.by_probe['NM1'], report.by_probe['NM2']]):.1f}" in text
    assert f"overhead {report.by_view['overhead']:.1f}" in text
    assert "not comparable with the paper's: a subset with 9 of the 399" in text
    assert "GaitBase" not in text


def test_the_full_test_set_is_shown_beside_the_paper_unless_synthetic(report, capsys):
    text = shown(report.model_copy(update={"caveat": None}), capsys)
    assert f"BG {report.by_probe['BG']:.1f} 64.9 75.4 86.1" in text
    assert (
        "GaitBase, parsing CCGR's authors 48.1 62.0 67.7 79.6" in text
        and "not comparable" not in text
    )

    assert f"overhead {report.by_view['overhead']:.1f} 2.0 8.4 32.0" in text
    assert all(word in text for word in ("GEINet", "CSTL", "GaitGraph2", "corrections"))

    text = shown(report.model_copy(update={"caveat": None, "synthetic": True}), capsys)
    assert "the test data is synthetic" in text and "GaitBase" not in text

    mini = evaluate(*make(), one_probe=True).model_copy(update=WHOLE_MINI)
    assert "DeepGaitV2, parsing CCGR's authors 50.43 46.53 24.43" in shown(mini, capsys)


@pytest.mark.parametrize("others", [{"caveat": None}, {"synthetic": True}])
@pytest.mark.parametrize("one_probe", [False, True])
def test_every_form_says_that_the_model_trained_on_the_subjects(
    others, one_probe, tmp_path, capsys
):
    provenance = Provenance(model="m", modality="pose", trained_on=(1, 601, 602))
    report = evaluate(*make(), one_probe=one_probe, provenance=provenance).model_copy(update=others)
    leak = "the model trained on 2 of the 9 subjects"
    assert not report.comparable and report.caveats[0] == leak
    assert len(report.caveats) == (3 if report.synthetic else 1)
    assert all(caveat in str(report) for caveat in report.caveats)
    assert leak in shown(report, capsys)
    texts = [path for path in report.save(tmp_path) if path.suffix in (".csv", ".json")]
    assert all(leak in path.read_text() for path in texts)
    assert json.loads((tmp_path / "scores.json").read_text())["comparable"] is False


@pytest.mark.parametrize(("trained_on", "seen"), [(None, None), ((), 0), ((1, 600), 0)])
def test_other_training_subjects_are_no_caveat(trained_on, seen):
    provenance = Provenance(model="m", modality="pose", trained_on=trained_on)
    report = evaluate(*make(), provenance=provenance).model_copy(update={"caveat": None})
    assert report.comparable and report.seen_subjects == seen


def test_what_counts_as_the_full_test_set():
    everything = (TEST[:, None] * CELLS + np.arange(CELLS)).ravel()
    full = everything[np.random.default_rng(0).random(len(everything)) < 0.91]
    assert probes.grid_caveat(full) is None
    assert "398 of the 399" in probes.grid_caveat(full[full // CELLS != 700])
    assert "cells" in probes.grid_caveat(full[full % CELLS != 5])
    assert "only" in probes.grid_caveat(full[::2])
    assert "training split" in probes.grid_caveat(np.append(full, CELLS))

    mini = np.sort(np.random.default_rng(0).choice(full, 19_700, replace=False))
    assert probes.mini_caveat(mini, 795) is None
    assert "Mini's has 795" in probes.mini_caveat(mini, 400)
    assert "more than" in probes.mini_caveat(full, 795)
    assert "32 of 33 views" in probes.mini_caveat(mini[mini % 33 != 4], 795)
    assert "only" in probes.mini_caveat(mini[np.arange(len(mini)) % 10 < 7], 795)


def test_the_published_tables_agree_with_each_other():
    assert list(paper.BY_PROBE) == [walk.name for walk in catalog.WALKS]
    assert list(paper.BY_VIEW) == [view.name for view in catalog.VIEWS]
    views = np.mean(list(paper.BY_VIEW.values()), 0)
    assert views == pytest.approx(paper.BY_PROBE["NM2"], abs=0.3)
    easy = fmean(row[1] for walk, row in paper.BY_PROBE.items() if walk != "NM1")
    assert easy == pytest.approx(CCGR.published[0].rows["DeepGaitV2", "silhouette"][1], abs=0.1)


def test_save_writes_csv_and_pictures(report, tmp_path):
    assert sorted(report.save(tmp_path)) == sorted(tmp_path.iterdir())
    rows = list(csv.reader((tmp_path / "scores.csv").read_text().splitlines()))
    assert ["by_probe", "BG", str(report.by_probe["BG"]), "", "", report.caveat] in rows
    lines = (tmp_path / "walk_pairs.csv").read_text().splitlines()
    assert {row["probe"]: float(row["NM1"]) for row in csv.DictReader(lines)} == report.by_probe
    for name in ("walk_pairs.png", "view_pairs.png"):
        with Image.open(tmp_path / name) as picture:
            assert picture.format == "PNG"


def test_save_without_matplotlib_writes_the_rest(report, tmp_path, monkeypatch):
    monkeypatch.setattr("ccgr_data.evaluation.report.report.can_draw", lambda: False)
    assert {path.suffix for path in report.save(tmp_path)} == {".json", ".csv", ".parquet"}
