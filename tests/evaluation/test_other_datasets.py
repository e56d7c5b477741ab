import json
import re
from itertools import product
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest

from ccgr_data import DataError, UsageError, evaluate
from ccgr_data.evaluation import Protocol, Provenance, load_embeddings, load_report, save_embeddings
from tests import processes
from tests.evaluation import reference
from tests.evaluation.reference import DEVICES, KINDS, check, make

DATA = Path(__file__).parent / "data"
LAB = Protocol(name="lab", gallery="NM*", probes={"one": "BG", "all": "*"}, reid=True)
CASIA = load_embeddings(DATA / "casia-b.npz")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["casia-b", "sustech1k", "ccpg", "gait3d"])
def test_matches_what_opengait_prints(name, device, tmp_path):
    path = DATA / f"{name}.expected.json"
    expected = json.loads(path.read_text())
    partition = path if expected.pop("PROBE_SET", None) else None
    report = load_embeddings(DATA / f"{name}.npz").evaluate(
        name, partition=partition, device=device
    )
    check(report, expected, tolerance=0.02)
    assert "subjects" in report.caveat and report.intervals.keys() == report.headline.keys()
    report.save(tmp_path)
    assert load_report(tmp_path) == report and "<table>" in report._repr_html_()


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_cross_view_and_reid_agree_with_brute_force(kind, cached, monkeypatch):
    if not cached:
        monkeypatch.setattr("ccgr_data.evaluation.retrieval.CACHE_BYTES", 0)
        monkeypatch.setattr("ccgr_data.evaluation.retrieval.block_rows", lambda values: 11)
    embeddings, keys = make(kind=kind, fill=0.6)
    matrix, (subjects, walks, views) = (
        reference.distances(embeddings),
        np.array([k.split("/") for k in keys]).T,
    )
    gallery, report = np.isin(walks, ["NM1", "NM2"]), evaluate(embeddings, keys, LAB)
    for name, probes in (("one", walks == "BG"), ("all", walks != "")):
        for k, found in ((1, report.rank1), (5, report.rank5)):
            pairs = [
                fmean(
                    reference.ranking(matrix[p], subjects, p, gallery & (views == other))[:k].any()
                    for p in np.flatnonzero(probes & (views == view))
                )
                for view, other in product(reference.VIEWS, repeat=2)
                if view != other
            ]
            assert found[name] == pytest.approx(100 * fmean(pairs))
        orders = [
            reference.ranking(
                matrix[p], subjects, p, gallery & ((subjects != subjects[p]) | (views != views[p]))
            )
            for p in np.flatnonzero(probes)
        ]
        inp = fmean(o.sum() / (1 + np.flatnonzero(o)[-1]) for o in orders if o.any())
        assert report.reid_minp[name] == pytest.approx(100 * inp)


def test_only_test_subjects_are_scored_and_the_whole_set_has_no_caveat(tmp_path):
    cells = sorted({key[4:] for key in CASIA.keys})
    keys = [f"{subject:03d}/{cell}" for subject in range(70, 125) for cell in cells]
    embeddings = [[int(key[:3])] for key in keys]
    report = evaluate(embeddings, keys, "CASIA-B")
    assert (report.subjects, report.left_out, report.caveat) == (50, 5, None)
    assert set(report.headline.values()) == {100}

    path = tmp_path / "partition.json"
    path.write_text(json.dumps({"TEST_SET": ["070", "075", "076"]}), "utf-8-sig")
    report = evaluate(embeddings, keys, "casia-b", partition=path)
    assert report.caveat == "1 of the 3 subjects are not test subjects"
    path.write_text(json.dumps({"TEST_SET": [75, 76]}))
    with pytest.raises(UsageError, match="leading zeros"):
        evaluate(embeddings, keys, "casia-b", partition=path)


def test_missing_conditions_and_views_are_caveats():
    rows = [n for n, key in enumerate(CASIA.keys) if not re.search("cl-|/180", key)]
    report = evaluate(CASIA.embeddings[rows], np.array(CASIA.keys)[rows], "casia-b")
    assert list(report.rank1) == ["NM", "BG"]
    assert all(words in report.caveat for words in ("cl-01, cl-02", "CL is not", "10 views"))


@pytest.mark.parametrize(
    ("protocol", "options", "message"),
    [
        ("ccpg", {}, r"10 condition\(s\) fit nothing.*bg-01, bg-02"),
        ("gait3d", {}, "PROBE_SET.*--partition"),
        ("gait3d", {"probes": ["a/b/c"]}, "None of the listed probes"),
        ("casia-b", {"covariates": "BG"}, "does not take covariates"),
        ("casia-b", {"probes": CASIA.keys}, "chooses its probes"),
        ("casia", {}, "Nearest: casia-b"),
        ("absent.json", {}, "Cannot read the protocol"),
        (Protocol(name="x", gallery="none", probes={"all": "*"}), {}, "nothing to score"),
    ],
)
def test_wrong_use_is_named(protocol, options, message):
    with pytest.raises(UsageError, match=message):
        CASIA.evaluate(protocol, **options)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "../up"}, "`name`"),
        ({"name": "Hard"}, "one of CCGR's"),
        ({"probe": {}}, "`probe`"),
        ({"gallery": {"A": "x"}, "probes": {"B": "y"}}, "one for each probe set"),
    ],
)
def test_a_faulty_protocol_is_named(fields, message):
    with pytest.raises(UsageError, match=message):
        Protocol(**{"name": "mine"} | fields)


def test_the_command_takes_free_keys_and_a_protocol_file(ccgr, tmp_path):
    origin = Provenance(model="m", modality="silhouette", dataset="CASIA-B", trained_on=(75, 76))
    path, protocol = tmp_path / "a.npz", tmp_path / "mine.json"
    for keys, options, message in (
        (CASIA.keys, {}, "not a CCGR sequence.*Provenance"),
        (["a/b", *CASIA.keys[1:]], {"provenance": origin}, "subject/condition/view"),
        ([CASIA.keys[1], *CASIA.keys[1:]], {"provenance": origin}, "repeated"),
    ):
        with pytest.raises(DataError, match=message):
            save_embeddings(path, [CASIA.embeddings], keys, **options)
    save_embeddings(path, [CASIA.embeddings], CASIA.keys, provenance=origin)
    result = ccgr("evaluate", path)
    assert result.code == 2 and "casia-b, ccpg" in result.err

    fields = {"gallery": "nm-0[1-4]", "probes": {"coat": "cl-*"}, "ignore": ["bg*", "nm-0[56]"]}
    protocol.write_text(json.dumps(fields), "utf-16")
    found = json.loads(ccgr("evaluate", path, "--protocol", protocol, "--json").out)
    assert found["rank1"] == {"coat": pytest.approx(CASIA.evaluate("casia-b").rank1["CL"])}
    assert (found["protocol"], found["caveats"]) == ("mine", [])


def test_the_manuals_fusion_adds_the_runs_scaled_distances():
    page = (processes.REPOSITORY / "docs/other-datasets.md").read_text("utf-8")
    names = {"np": np}
    exec(re.search(r"^def fuse.*?\n\n\n", page, re.S | re.M)[0], names)
    (a, keys), (b, _) = make(shape=(4, 2), fill=1), make(shape=(7,), fill=1)
    runs = (
        SimpleNamespace(embeddings=a, keys=keys),
        SimpleNamespace(embeddings=1e3 * b[::-1], keys=keys[::-1]),
    )
    fused, order = names["fuse"](*runs)
    rows = [keys.index(key) for key in order]
    own = np.stack([reference.distances(x[rows]).ravel() for x in (a, b)], 1)
    weights, residual, *_ = np.linalg.lstsq(own, reference.distances(fused).ravel(), rcond=None)
    first, second = weights * own.mean(0)
    assert residual < 1e-6 and 0.8 < first / second < 1.25
