import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from ccgr_data import CCGR, UsageError, transforms
from ccgr_data.evaluation import load_embeddings
from ccgr_data.training import Declaration, Recipe, Settings, embed, embed_model, load_model, train
from tests import processes, trees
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
    for key in keys:  # only the second overflows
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


class Autocast(Mean):
    """Its embedding says which autocast it ran under."""

    def forward(self, clips, lengths):
        dtype = (
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
        )
        signature = torch.full((len(clips), 1), torch.finfo(dtype).eps)
        return torch.cat([signature, super().forward(clips, lengths).float()], 1)


def test_a_model_embeds_in_the_precision_asked_for_or_else_as_it_trained(walkers, tmp_path):
    def autocast_of(name):
        return load_embeddings(tmp_path / name).embeddings[0, 0]

    recipe = Recipe.paper(Autocast, batch=(2, 2), frames=2, steps=1)
    train(recipe, tmp_path, walkers, settings=Settings(device="cpu", precision="bfloat16"))
    embed(tmp_path, tmp_path / "default.npz", model=Autocast, settings=CPU)
    assert autocast_of("embeddings.npz") == autocast_of("default.npz") == 2**-7
    for precision, eps in {"float16": 2**-10, "bfloat16": 2**-7, None: 2**-23}.items():
        ds = CCGR(walkers, split="test")
        embed_model(Autocast(), ds, tmp_path / "a.npz", device="cpu", precision=precision)
        assert autocast_of("a.npz") == eps


def test_only_a_model_that_declares_it_is_folded_and_never_in_place(run, walkers, tmp_path):
    model, ds = load_model(run), CCGR(walkers, split="test", views="L1-000", covariates="BG")
    layers = list(model.modules())
    for precision in ("float32", "bfloat16"):
        embed_model(model, ds, tmp_path / f"{precision}.npz", device="cpu", precision=precision)
    exact, folded = (
        load_embeddings(tmp_path / f"{n}.npz").embeddings for n in ("float32", "bfloat16")
    )
    assert 0 < np.linalg.norm(folded - exact) < 0.03 * np.linalg.norm(exact)
    assert list(model.modules()) == layers


class Coarse(Mean):
    """Its embedding is a small difference of large numbers, which float16 loses."""

    declaration = Declaration(fold_norms=True)

    def fold_norms(self):
        pass

    def forward(self, clips, lengths):
        return (super().forward(clips, lengths) + 1000) - 1000


def test_a_folded_model_that_float16_does_not_suit_embeds_in_float32(walkers, tmp_path, capsys):
    model, ds = Coarse(), CCGR(walkers, split="test")
    embed_model(model, ds, tmp_path / "a.npz", precision="float16")
    assert "so it is embedded in float32" in " ".join(capsys.readouterr().err.split())
    exact = alone(model, ds).numpy()
    assert load_embeddings(tmp_path / "a.npz").embeddings == pytest.approx(exact, abs=2e-4)


class Flipping(Mean):
    declaration = Declaration(metric="cosine")

    def test_embeddings(self, clips, lengths):
        return self(clips, lengths) + self(clips.flip(-1), lengths)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(model, backend="eager"),
        nn.DataParallel,
        lambda model: torch.optim.swa_utils.AveragedModel(nn.DataParallel(model)),
    ],
)
def test_a_wrapped_model_embeds_as_the_bare_one(wrap, walkers, tmp_path):
    model, ds = Flipping(), CCGR(walkers, split="test")
    for name, given in (("bare", model), ("wrapped", wrap(model))):
        embed_model(given, ds, tmp_path / f"{name}.npz", device="cpu")
    bare, wrapped = (load_embeddings(tmp_path / f"{name}.npz") for name in ("bare", "wrapped"))
    assert (wrapped.metric, wrapped.provenance.model) == ("cosine", "Flipping")
    assert (wrapped.embeddings == bare.embeddings).all()


def test_embed_model_restores_each_layers_mode_through_train(walkers, tmp_path):
    calls = []

    class Noting(Mean):
        def train(self, mode=True):
            calls.append(mode)
            return super().train(mode)

    model = Noting()
    model.layers[1].eval()
    embed_model(model, CCGR(walkers, split="test"), tmp_path / "a.npz")
    assert calls == [False, True]
    assert [layer.training for layer in model.modules()] == [True, True, True, False]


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


def test_a_users_fp32_precision_flag_is_left_alone(run, walkers, tmp_path, request):
    if not hasattr(torch.backends.cudnn, "conv"):
        pytest.skip("this torch has no fp32_precision flags")
    flags = torch.backends.cudnn.conv
    request.addfinalizer(partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    flags.fp32_precision = "ieee"
    settings, filters = Settings(device="cpu", precision="float16"), {"subjects": 601}
    assert embed(run, tmp_path / "a.npz", filters=filters, settings=settings) == 10
    assert torch.backends.cudnn.conv.fp32_precision == "ieee"
