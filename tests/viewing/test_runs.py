"""`ccgr show RUN`: which store it draws from, and which scores it accepts."""

import json
import shutil

import numpy as np
import pytest

from ccgr_data import CCGR, GaitDataset
from ccgr_data.evaluation import (
    Provenance,
    load_embeddings,
    save_embeddings,
    score_run,
    scoring_options,
)
from ccgr_data.ingest import ingest
from ccgr_data.roots import recorded_root
from tests.evaluation.reference import write_run
from tests.trees import write_named_tree


@pytest.fixture
def run(root, tmp_path):
    """A scored run, whose store is `tmp_path / "old"`."""
    store, run = shutil.copytree(root, tmp_path / "old"), tmp_path / "run"
    keys = CCGR(store, split="all").table["key"].to_pylist()
    origin = Provenance(model="m", modality="silhouette", root=str(store), step=4, digest="a")
    embeddings = np.random.default_rng(0).normal(size=(len(keys), 4))
    run.mkdir()
    save_embeddings(
        run / "embeddings.npz", [embeddings], keys, gallery=keys[::2], provenance=origin
    )
    load_embeddings(run).evaluate().save(run)
    write_run(run, digest="a")
    return run


def test_a_moved_store_is_found_through_ccgr_root(run, ccgr, tmp_path, monkeypatch):
    command = ("show", run, "--limit", 1, "--out", tmp_path / "a.png")
    (tmp_path / "old").rename(tmp_path / "new")
    assert f"There is no store at {tmp_path / 'old'}." in ccgr(*command).err
    monkeypatch.setenv("CCGR_ROOT", str(tmp_path / "new"))
    result = ccgr(*command)
    assert result.code == 0 and f"Using {tmp_path / 'new'}" in result.err


def test_a_recorded_store_that_is_still_there_outranks_ccgr_root(root, uneven, monkeypatch):
    monkeypatch.setenv("CCGR_ROOT", uneven)
    assert recorded_root(str(root)) == str(root)
    assert recorded_root(str(root), "elsewhere") == "elsewhere"
    assert recorded_root(None) is None


def test_scores_of_an_earlier_step_are_refused(run, ccgr, tmp_path):
    write_run(run, digest="a", step=40)
    result = ccgr("show", run, "--out", tmp_path / "a.png")
    assert result.code == 2 and "the run is now at step 40" in result.err
    assert not (tmp_path / "a.png").exists()


@pytest.mark.parametrize("dataset", ["casia-b", "my lab"])
def test_the_failures_on_any_dataset_are_drawn(dataset, ccgr, root, tmp_path):
    subjects, store, run = ["075", "076", "077"], tmp_path / "store", tmp_path / "run"
    write_named_tree(tmp_path / "tree", subjects, ["nm-01", "bg-01", "cl-01"], ["000", "090"])
    (tmp_path / "split.json").write_text(json.dumps({"TEST_SET": subjects}))
    ingest(tmp_path / "tree", store, dataset=dataset, partition=tmp_path / "split.json")
    ds = GaitDataset(store, split="test")
    keys = ds.table["key"].to_pylist()
    origin = Provenance(model="m", modality="silhouette", dataset=dataset, root=str(store))
    options = scoring_options(ds.dataset, ds.filters) | {"synthetic": ds.synthetic}
    embeddings = np.random.default_rng(0).normal(size=(len(keys), 4))
    save_embeddings(run / "embeddings.npz", [embeddings], keys, provenance=origin, **options)
    score_run(run)
    command = ("show", run, "--out", tmp_path / "a.png", "--limit", 1)
    assert "Drew the 1 worst" in ccgr(*command, "--subjects", "075-077").err
    assert "is CCGR's" in ccgr(*command, "--containing", "BG").err
    assert "Name the store that was embedded" in ccgr(*command, "--root", root).err
    assert "Drew 3 " in ccgr("show", store, *command[2:4], "--conditions=bg-*", "--views=090").err
    assert "those of CCGR's paper" in ccgr("study", "figure9", store, "--out", tmp_path / "s").err
