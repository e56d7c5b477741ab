import pytest
import torch

from ccgr_data import CCGR
from ccgr_data.evaluation import load_embeddings
from ccgr_data.training import Settings, embed, load_model, train
from tests.training.helpers import make_store, tiny

CPU = Settings(device="cpu", score=False)


@pytest.fixture(scope="module")
def run(walkers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(tiny(steps=2), folder, walkers, settings=CPU)
    return folder


@pytest.mark.parametrize("lengths", [(1, 9, 4), (725, 3, 3, 3)])
@torch.no_grad()
def test_each_row_is_its_own_sequence_cut_at_720_frames(run, tmp_path, lengths):
    keys = [f"{601 + n:04d}/NM1/L1-000" for n in range(4 if 725 in lengths else 40)]
    root = make_store(tmp_path, keys, lengths)
    assert embed(run, tmp_path / "out.npz", root, settings=CPU) == len(keys)
    saved, model = load_embeddings(tmp_path / "out.npz"), load_model(run)
    assert saved.keys == keys
    assert not (saved.synthetic or saved.flatten)
    for row, sample in zip(saved.embeddings, CCGR(root, split="test", crop=True), strict=True):
        alone = model(sample["silhouette"][None, :720] / 255).embeddings[0]
        torch.testing.assert_close(torch.tensor(row), alone)


def test_the_command_narrows_the_test_set_for_ccgr_evaluate(ccgr, run, tmp_path):
    out = tmp_path / "new folder" / "nm.npz"
    assert "Wrote 12 embeddings" in ccgr("embed", run, "--covariates=NM", "--out", out).err
    assert "on 12 sequences of 3 subjects" in ccgr("evaluate", out).out


def test_the_command_explains_a_wrong_run_or_file(ccgr, run, tmp_path):
    missing = ccgr("embed", tmp_path, "--out", tmp_path / "a.npz")
    assert (missing.code, "There is no checkpoint" in missing.err) == (2, True)
    onto_itself = ccgr("embed", run, "--out", run / "checkpoint.pt")
    assert (onto_itself.code, "ends in .npz" in onto_itself.err) == (2, True)
