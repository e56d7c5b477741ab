import numpy as np
import pytest
from PIL import Image

from ccgr_data import CCGR, evaluate
from ccgr_data.evaluation import Protocol, Provenance, load_embeddings, save_embeddings
from ccgr_data.evaluation.report.failures import worst_probes
from tests.evaluation import reference
from tests.evaluation.reference import make


def test_retrievals_worst_probes_have_the_highest_ranks(tmp_path):
    embeddings, keys = make()
    report = evaluate(embeddings, keys, gallery=keys[::3])
    rows = {row["key"]: row for row in report.per_probe.to_pylist() if row["walk"] == "BG"}
    failures = worst_probes(report, tmp_path, {"covariates": "BG"}, 1000)
    ranks = sorted((row["rank"] for row in rows.values() if row["rank"] > 1), reverse=True)
    assert [rows[failure.probe]["rank"] for failure in failures] == ranks != []
    assert all(f.wrong == rows[f.probe]["nearest"] and f.true[:4] == f.probe[:4] for f in failures)


@pytest.mark.parametrize("protocol", ["easy", "hard"])
def test_a_grids_worst_probes_stand_beside_their_nearest_in_other_views(protocol, tmp_path):
    embeddings, keys = make(fill=1)
    save_embeddings(tmp_path / "embeddings.npz", [embeddings], keys)
    report, matrix = evaluate(embeddings, keys, protocol), reference.distances(embeddings)
    share = {row["key"]: row[f"rank1_{protocol}"] for row in report.per_probe.to_pylist()}
    failures = worst_probes(report, tmp_path, {}, 10)
    assert [share[f.probe] for f in failures] == sorted(s for s in share.values() if s is not None)[
        :10
    ]
    for probe, wrong, true, _ in failures:
        subject, walk, view = probe.split("/")
        order = [keys[row].split("/") for row in np.argsort(matrix[keys.index(probe)])]
        order = [n for n in order if n[1] == ("BG" if walk == "NM1" else "NM1") and n[2] != view]
        assert true.split("/") == next(names for names in order if names[0] == subject)
        assert wrong.split("/") == next(names for names in order if names[0] != subject)


def test_a_cross_view_probe_stands_beside_its_matches_in_its_worst_view(tmp_path, monkeypatch):
    monkeypatch.setattr("ccgr_data.evaluation.retrieval.block_rows", lambda values: 7)
    embeddings, keys = make(fill=1)
    protocol = Protocol(name="lab", gallery="NM*", probes={"one": "BG", "both": "BG*"})
    report, matrix = evaluate(embeddings, keys, protocol), reference.distances(embeddings)
    share = {row["key"]: row["rank1"] for row in report.per_probe.to_pylist()}
    failures = worst_probes(report, tmp_path, {}, 1000)
    assert [share[f.probe] for f in failures] == sorted(s for s in share.values() if s < 100) != []
    for probe, wrong, true, _ in failures:
        order = [keys[row] for row in np.argsort(matrix[keys.index(probe)]) if "NM" in keys[row]]
        views = set(reference.VIEWS) - {probe.split("/")[2]}
        subjects = {view: [key[:4] for key in order if key.endswith(view)] for view in views}
        ranks = {view: found.index(probe[:4]) for view, found in subjects.items()}
        in_view = [key for key in order if key.split("/")[2] == true.split("/")[2]]
        assert (wrong, true) == (in_view[0], in_view[max(ranks.values())]) and true[:4] == probe[:4]
    chosen = worst_probes(report, tmp_path, {"conditions": "BG-*", "views": "overhead"}, 1000)
    assert set(chosen) == {f for f in failures if f.probe.endswith("BG-TC/overhead")} != set()


def test_the_command_draws_from_the_store_that_was_embedded(ccgr, root, tmp_path):
    ds = CCGR(root, split="all")
    keys, out = ds.table["key"].to_pylist(), str(tmp_path / "worst.png")

    def score(**options):
        embeddings = np.random.default_rng(0).normal(size=(len(keys), 4))
        options = {"gallery": keys[::2], "synthetic": ds.synthetic} | options
        save_embeddings(tmp_path / "embeddings.npz", [embeddings], keys, **options)
        load_embeddings(tmp_path).evaluate().save(tmp_path)

    score(provenance=Provenance(model="m", modality="silhouette", root=str(root)))
    assert "the 2 worst probes" in ccgr("show", str(tmp_path), "--out", out, "--limit", "2").err
    with Image.open(out) as picture:
        first = np.array(picture)
    score()
    assert ccgr("show", str(tmp_path), "--out", out, "--limit", "2", "--root", str(root)).code == 0
    with Image.open(out) as picture:
        assert np.array_equal(first, picture)
    score(synthetic=not ds.synthetic)
    result = ccgr("show", str(tmp_path), "--out", out, "--root", str(root))
    assert result.code == 2 and "only one is synthetic" in result.err
