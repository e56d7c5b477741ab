"""`ccgr show RUN`: which store it draws from, and which scores it accepts."""

import shutil

import numpy as np
import pytest

from ccgr_data import CCGR
from ccgr_data.evaluation import Provenance, load_embeddings, save_embeddings
from ccgr_data.roots import recorded_root
from tests.evaluation.reference import write_run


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
