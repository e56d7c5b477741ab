import copy

import numpy as np
import pytest
import torch
from torch import nn

from ccgr_data import CCGR, UsageError, transforms
from ccgr_data.evaluation import load_embeddings
from ccgr_data.training import Settings, embed, embed_model, load_model, train
from ccgr_data.training.inference import norms_folded
from ccgr_data.training.models import MODELS
from ccgr_data.training.weights import build_model
from tests import processes, trees
from tests.training.helpers import make_store, random_clips, tiny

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


class Mean(nn.Module):
    """Ignores `lengths`, so any padding would show."""

    def __init__(self, scale=1.0):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2))
        nn.init.constant_(self.layers[0].weight, scale)
        nn.init.constant_(self.layers[1].running_mean, -0.5)

    def forward(self, clips, lengths):
        return self.layers(3 * clips.mean(1, keepdim=True)[..., :2, :2]).flatten(1)


@torch.no_grad()
def alone(model, ds):
    clips = (transforms.crop(sample["silhouette"])[None] / 255 for sample in ds.indexed())
    return torch.cat([copy.deepcopy(model).eval()(clip, None) for clip in clips])


def test_embed_model_takes_any_module_and_leaves_it_as_it_was(walkers, tmp_path):
    model, ds = Mean(), CCGR(walkers, split="test", shuffle=True)
    layers = list(model.modules())
    assert embed_model(model, ds, tmp_path / "a.npz", precision="float16") == 30
    saved = load_embeddings(tmp_path / "a.npz")
    order = [saved.keys.index(key) for key in ds.table["key"].to_pylist()]
    assert saved.embeddings[order] == pytest.approx(alone(model, ds).numpy(), abs=4e-3)
    assert saved.provenance.trained_on is None
    assert model.training and list(model.modules()) == layers


def test_an_overflow_in_half_precision_never_reaches_the_file(tmp_path):
    keys = [f"{601 + n:04d}/NM1/L1-000" for n in range(40)]
    for key in keys:  # only the second overflows, and it is not among those that are tried first
        bright = np.full((2, 64, 64), 255 if key == keys[1] else 51, np.uint8)
        trees.put(tmp_path / "tree", key, "silhouette", bright)
    model, ds = Mean(3e4), CCGR(make_store(tmp_path, []), split="test")
    embed_model(model, ds, tmp_path / "a.npz", precision="float16")
    saved, exact = load_embeddings(tmp_path / "a.npz").embeddings, alone(model, ds).numpy()
    assert saved == pytest.approx(exact, rel=2e-3)
    assert (saved[1] == pytest.approx(exact[1], rel=1e-6)) and (saved[0] != exact[0]).all()
    with pytest.raises(UsageError, match="NaN or infinity for 0601/NM1/L1-000, even in float32"):
        embed_model(Mean(torch.inf), ds, tmp_path / "b.npz")
    assert not (tmp_path / "b.npz").exists()


def test_a_model_that_half_precision_does_not_suit_is_run_in_float32(walkers, tmp_path, capsys):
    model, ds = Mean(1e-7), CCGR(walkers, split="test")
    for zero in (model.layers[0].bias, model.layers[1].running_mean):
        nn.init.zeros_(zero)
    embed_model(model, ds, tmp_path / "a.npz", precision="float16")
    exact = alone(model, ds).numpy()
    assert load_embeddings(tmp_path / "a.npz").embeddings == pytest.approx(exact, rel=1e-5, abs=0)
    assert "Embedding in float32" in capsys.readouterr().err


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_folding_batchnorm_changes_no_embedding(name):
    model = build_model(tiny(name), 2).double()
    clips, lengths = random_clips(name, [5, 3])
    model(clips.double(), lengths)  # so that BatchNorm has statistics of its own
    expected, keys = model.eval()(clips.double(), lengths).embeddings, list(model.state_dict())
    with norms_folded(model):
        assert not any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
        torch.testing.assert_close(model(clips.double(), lengths).embeddings, expected)
    assert list(model.state_dict()) == keys


ON_EACH_RANK = """
import sys
from ccgr_data import CCGR
from ccgr_data.training import embed_model
from tests.training.test_embedding import Mean
embed_model(Mean(), CCGR(sys.argv[1], split="test", views="L1-000", shuffle=True), sys.argv[2])
"""


def test_ranks_embed_each_sequence_once_even_from_a_shuffled_dataset(walkers, tmp_path):
    processes.ranks(2, "-c", ON_EACH_RANK, walkers, tmp_path / "a.npz")
    keys = CCGR(walkers, split="test", views="L1-000").table["key"].to_pylist()
    assert len(keys) % 2 and sorted(load_embeddings(tmp_path / "a.npz").keys) == sorted(keys)
