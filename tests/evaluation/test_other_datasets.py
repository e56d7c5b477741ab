import csv
import json
import re
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest

from ccgr_data import DataError, UsageError, evaluate
from ccgr_data.datasets import DATASETS, Partition, dataset_named
from ccgr_data.evaluation import (
    Protocol,
    Provenance,
    check_scorable,
    load_embeddings,
    load_report,
    save_embeddings,
    score_run,
    scoring_options,
)
from tests import processes
from tests.evaluation import reference
from tests.evaluation.reference import DEVICES, KINDS, check, make

DATA = Path(__file__).parent / "data"
LAB = Protocol(name="lab", gallery="NM*", probes={"one": "BG", "all": "*"}, reid=True)
CASIA = load_embeddings(DATA / "casia-b.npz")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["casia-b", "sustech1k", "ccpg", "gait3d", "ou-mvlp", "grew"])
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
    assert report.caveat == "1 of the 3 subjects are outside the usual test set"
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
        (
            {"name": "../up"},
            r"`name` also names a folder, so it has .* letters, digits.*got '\.\./up'",
        ),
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


def whole(name):
    """Keys of every test subject in every cell of the fixture, and perfect embeddings."""
    cells = sorted({key.partition("/")[2] for key in load_embeddings(DATA / f"{name}.npz").keys})
    subjects = DATASETS[name].protocol.subjects
    subjects = [f"{n:04d}" for n in range(30)] if isinstance(subjects, int) else subjects
    return [f"{subject}/{cell}" for subject in subjects for cell in cells]


def perfect(keys, protocol=None, **options):
    return evaluate([[int(key.partition("/")[0])] for key in keys], keys, protocol, **options)


@pytest.mark.parametrize("name", ["casia-b", "ccpg", "sustech1k"])
def test_missing_walks_and_empty_views_are_caveats(name):
    keys, protocol = whole(name), DATASETS[name].protocol
    if name == "sustech1k":  # the fixture has fewer subjects
        protocol = protocol.model_copy(update={"subjects": None})
    elif name == "ccpg":  # and fewer cameras
        protocol = protocol.model_copy(update={"views": None, "sequences": len(keys)})
    assert perfect(keys, protocol).caveat is None
    kept = np.random.default_rng(0).random(len(keys))
    assert perfect(np.array(keys)[kept < 0.99], protocol).caveat is None
    caveat = perfect(np.array(keys)[kept < 0.7], protocol).caveat
    assert re.search(
        r"sequences, where the test set has about|[23]\d% of these subjects' walks", caveat
    )

    rows = perfect(keys, protocol).per_probe.to_pylist()
    probe_set, view = rows[-1]["probe_set"], rows[-1]["view"].partition("_")[0]
    gone = {
        r["key"] for r in rows if (r["probe_set"], r["view"].split("_")[0]) == (probe_set, view)
    }
    report = perfect([key for key in keys if key not in gone], protocol)
    assert f"{probe_set} has no probes in the view(s) {view}" in report.caveat
    assert not report.published


def test_a_gallery_without_a_view_is_a_caveat():
    keys = [key for key in whole("casia-b") if not re.search("nm-0[1-4]/090", key)]
    assert perfect(keys, "casia-b").caveat.count("has no gallery in the view(s) 090") == 3


def test_subjects_without_a_gallery_are_a_caveat():
    keys = [key for key in whole("sustech1k") if not re.match("000./00-nm", key)]
    assert "lacks the subjects of 33% of Bag probes" in perfect(keys, "sustech1k").caveat


def test_the_whole_test_set_stands_beside_the_published_scores(capsys):
    for name, figures in (("casia-b", "97.6 94.0 77.4"), ("casia-b*", "96.5 91.5 78.0")):
        perfect(whole("casia-b"), dataset=DATASETS[name]).show()
        text = re.sub(" +", " ", capsys.readouterr().out)
        assert f"GaitBase, silhouette OpenGait's model zoo {figures}" in text


def test_another_protocol_never_stands_beside_the_published_scores():
    keys, easier = whole("casia-b"), Protocol(name="casia-b", gallery="*", probes={"NM": "nm-05"})
    for options in (
        {"protocol": easier},
        {"dataset": replace(DATASETS["casia-b"], protocol=easier)},
    ):
        report = perfect(keys, **options)
        assert (report.benchmark, report.published) == ("casia-b+casia-b", ())


def test_every_published_figure_is_one_that_its_protocol_gives():
    for dataset in (one for one in DATASETS.values() if one.protocol):
        for source in dataset.published:
            assert {name for _, name in source.columns} <= {*(dataset.protocol.probes or [""])}
            assert {len(row) for row in source.rows.values()} == {len(source.columns)}


def test_sustech1k_counts_and_leaves_out_a_condition_that_fits_nothing():
    stored = load_embeddings(DATA / "sustech1k.npz")
    more = np.concatenate([stored.embeddings, stored.embeddings[:2]])
    report = evaluate(more, [*stored.keys, "0001/05-xx/000", "0002/05-xx/045"], "sustech1k")
    expected = stored.evaluate("sustech1k")
    assert (report.scores, report.caveat) == (expected.scores, expected.caveat)
    assert report.unmatched == 2 and "Left out 2 sequence(s)" in str(report)


def test_grew_is_a_labelled_stand_in_and_writes_its_submission(ccgr, tmp_path, monkeypatch):
    monkeypatch.setattr("ccgr_data.evaluation.retrieval.block_rows", lambda values: 17)
    stored, path = load_embeddings(DATA / "grew.npz"), tmp_path / "grew.npz"
    probes = stored.embeddings[:40] + np.random.default_rng(0).normal(size=(40, 8, 2))
    keys = [*stored.keys, *(f"probe/03/video{n:02d}" for n in range(40))]
    options = scoring_options(DATASETS["grew"], {"split": ["test"]})
    save_embeddings(path, [stored.embeddings, probes], keys, **options)
    report = load_embeddings(path).evaluate()
    assert report.headline == stored.evaluate("grew").headline and report.rank20 > report.rank10
    assert report.benchmark_title == "GREW (local stand-in)" and "stand-in" in report.caveat
    assert (report.subjects, report.left_out) == (300, 0)

    result = ccgr("evaluate", path, "--submission", tmp_path / "out.csv")
    assert "40 probes and 600 gallery sequences, where GREW has 12,000" in result.err
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["videoId", *(f"rank{k}" for k in range(1, 21))]
    nearest = reference.distances(load_embeddings(path).embeddings)[600:, :600].argsort(1)[:, :20]
    assert rows == [
        [f"video{n:02d}", *(str(int(keys[entry][:5])) for entry in row)]
        for n, row in enumerate(nearest)
    ]
    result = ccgr("evaluate", DATA / "grew.npz", "--submission", tmp_path / "none.csv")
    assert result.code == 2 and "got 0 probes" in result.err


EMBEDDINGS, KEYS = make(fill=1)
HYPHENATED = tuple(key.replace("/", "-") for key in KEYS[:40])


@pytest.mark.parametrize(
    ("fields", "protocol", "probes"),
    [
        ({"protocol": LAB}, "lab", 9 * 15),
        ({"partition": Partition(probes=HYPHENATED)}, "listed-probes", 40),
        ({"partition": Partition(gallery=HYPHENATED)}, "listed-probes", len(KEYS) - 40),
        ({"partition": Partition(test=("0601", "0602", "0603"))}, "one-probe", 3),
    ],
)
def test_a_users_dataset_is_scored_with_no_flags(fields, protocol, probes, tmp_path, monkeypatch):
    options = scoring_options(replace(dataset_named("my lab"), **fields), {"split": ["test"]})
    check_scorable(KEYS, **options)
    save_embeddings(tmp_path / "embeddings.npz", [EMBEDDINGS], KEYS, **options)
    report = score_run(tmp_path)
    assert (report.benchmark, report.protocol, report.probes) == ("my lab", protocol, probes)
    assert ("library's own protocol" in str(report)) == (protocol == "one-probe")
    assert (
        load_embeddings(tmp_path).evaluate(LAB.model_copy(update={"name": "b"})).benchmark
        == "my lab+b"
    )
    with pytest.raises(UsageError, match="of my lab, not of CCGR"):
        load_embeddings(tmp_path).evaluate("hard")
    monkeypatch.delattr("ccgr_data.evaluation.embeddings_file.evaluate")
    assert score_run(tmp_path) == report


@pytest.mark.parametrize(
    ("fields", "caveat"),
    [
        ({"trained_on": ["casia-b:075", "ccpg:076", 77]}, "the model trained on 1 of the"),
        ({"synthetic_training": True}, "the model trained on synthetic data"),
        ({"test_transform": "blur"}, "the test data went through blur"),
    ],
)
def test_what_the_provenance_says_is_a_caveat_on_any_dataset(fields, caveat):
    origin = Provenance(model="m", modality="silhouette", dataset="some folder", **fields)
    report = perfect(whole("casia-b")[:330], "casia-b", provenance=origin)
    assert report.caveats[0].startswith(caveat) and len(report.caveats) == 2
    assert not report.synthetic and "synthetic sequences" not in str(report)
