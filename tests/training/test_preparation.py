"""Every way of embedding prepares frames as the run did, or refuses."""

import copy
import pickle
import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Subset

from ccgr_data import CCGR, DataError, UsageError
from ccgr_data.derive import derive
from ccgr_data.evaluation import load_embeddings
from ccgr_data.ingest import ingest
from ccgr_data.interop import SequenceFolder
from ccgr_data.training import (
    Recipe,
    Settings,
    embed,
    embed_model,
    embed_sequence,
    load_model,
    train,
)
from tests import trees
from tests.training import mine
from tests.training.helpers import make_store, tiny

UNSCORED = Settings(score=False)
TRAINING_KEYS = [f"000{subject}/{walk}/L1-000" for subject in (1, 2) for walk in ("NM1", "BG")]
FITTED = {"modality": "rgb", "rgb_size": (16, 16), "rgb_fit": "frame"}
#: The forms in which a store's selection reaches `embed_model`.
FORMS = [lambda ds: ds, CCGR.indexed, lambda ds: Subset(ds.indexed(), range(len(ds)))]


def darken(sample):
    return sample | {"silhouette": sample["silhouette"] // 2}


def mirror(sample):
    return sample | {"silhouette": sample["silhouette"].flip(-1)}


@pytest.fixture(scope="module")
def rgb_run(walkers, tmp_path_factory):
    recipe = Recipe.paper(mine.Colours, batch=(2, 2), steps=1, **FITTED)
    train(recipe, out := tmp_path_factory.mktemp("rgb"), walkers)
    return out


@pytest.fixture(scope="module")
def dark_run(walkers, tmp_path_factory):
    out = tmp_path_factory.mktemp("dark")
    train(tiny(steps=1), out, walkers, settings=Settings(test_transform=darken))
    return out


@pytest.fixture(scope="module")
def masks(tmp_path_factory):
    """A folder with one walk's silhouettes."""
    frames = np.zeros((3, 64, 64), np.uint8)
    frames[:, :, 25:40] = 255
    (walk := tmp_path_factory.mktemp("masks") / "anna/nm/090").mkdir(parents=True)
    (walk / "090.pkl").write_bytes(pickle.dumps(frames))
    return walk.parents[2]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"modality": "silhouette"}, "trained on rgb, which the dataset does not load"),
        ({"rgb_size": None, "rgb_fit": "stretch"}, r"rgb_size=\(16, 16\), rgb_fit='frame', but"),
        ({"rgb_size": (16, 8)}, r"has rgb_size=\(16, 8\)"),
        ({"rgb_fit": "stretch"}, "has rgb_size=.*rgb_fit='stretch'"),
    ],
)
def test_a_dataset_that_makes_other_frames_is_refused(
    rgb_run, walkers, tmp_path, form, changes, message
):
    model = copy.deepcopy(load_model(rgb_run, mine.Colours))
    with pytest.raises(UsageError, match=message):
        embed_model(
            model, form(CCGR(walkers, split="test", **FITTED | changes)), tmp_path / "a.npz"
        )


def test_rgb_is_fitted_as_the_run_was(rgb_run, walkers, tmp_path):
    expected, model = load_embeddings(rgb_run).embeddings, load_model(rgb_run, mine.Colours)
    more = CCGR(walkers, split="test", **FITTED | {"modality": ["pose", "rgb"]})
    for form in FORMS:
        embed_model(model, form(more), tmp_path / "a.npz")
        assert load_embeddings(tmp_path / "a.npz").embeddings == pytest.approx(expected)

    raw = CCGR(walkers, modality="rgb", split="test")[0]
    (tmp_path / "other/a/b/c").mkdir(parents=True)
    (tmp_path / "other/a/b/c/rgb.pkl").write_bytes(pickle.dumps(raw["rgb"].numpy()))
    embed_model(model, SequenceFolder(tmp_path / "other"), tmp_path / "a.npz")
    assert load_embeddings(tmp_path / "a.npz").embeddings[0] == pytest.approx(expected[0])
    assert embed_sequence(model, raw["rgb"]).numpy() == pytest.approx(expected[0])
    with pytest.raises(DataError, match="frames of 3 x 16 x 16 once cut, but those of 0601/"):
        embed_model(model, [raw], tmp_path / "a.npz")


def test_a_runs_test_transform_is_never_left_out(ccgr, dark_run, walkers, masks, tmp_path):
    model, ds, out = load_model(dark_run), CCGR(walkers, split="test"), tmp_path / "a.npz"
    for data in (*(form(ds) for form in FORMS), list(ds), SequenceFolder(masks)):
        with pytest.raises(UsageError, match="test_transform darken"):
            embed_model(model, data, out)
    with pytest.raises(UsageError, match="test_transform darken"):
        embed_sequence(model, masks / "anna/nm/090")
    assert "test_transform darken" in ccgr("embed", dark_run, "--out", out).err

    expected = load_embeddings(dark_run)
    for call in (
        lambda: embed_model(model, CCGR(walkers, split="test", transform=darken), out),
        lambda: embed_model(model, list(ds), out, transform=darken),
        lambda: ccgr("embed", dark_run, f"--test-transform={__name__}:darken", "--out", out),
    ):
        out.unlink(missing_ok=True)
        call()
        assert load_embeddings(out).embeddings == pytest.approx(expected.embeddings)
        assert load_embeddings(out).provenance.test_transform is None

    embed(dark_run, out, SequenceFolder(masks), settings=Settings(test_transform=darken))
    one = embed_sequence(model, masks / "anna/nm/090", transform=darken)
    assert one.numpy() == pytest.approx(load_embeddings(out).embeddings[0])


def test_a_deliberate_change_is_a_caveat_and_not_out_of_date(ccgr, dark_run, walkers, tmp_path):
    clips, out = CCGR(walkers, split="test", transform=darken, frames=2), tmp_path / "a.npz"
    calls = {
        "mirror": lambda: embed(dark_run, out, settings=Settings(test_transform=mirror)),
        "no_transform": lambda: embed(dark_run, out, code_changed=True),
        "Frames": lambda: embed_model(load_model(dark_run), clips, out),
    }
    for name, call in calls.items():
        call()
        result = ccgr("evaluate", out)
        assert name in result.out and "not the latest" not in result.err


def test_a_parsing_run_refuses_silhouettes(ccgr, masks, tmp_path):
    for key in TRAINING_KEYS:
        trees.put(tmp_path / "tree", key, "parsing", np.full((2, 64, 64), 65, np.uint8))
    ingest([tmp_path / "tree"], root := tmp_path / "store")
    train(tiny(modality="parsing", steps=1), tmp_path / "run", root, settings=UNSCORED)
    result = ccgr("embed", tmp_path / "run", "--folder", masks, "--out", tmp_path / "a.npz")
    assert result.code and "looks like silhouettes" in " ".join(result.err.split())
    with pytest.raises(DataError, match="looks like silhouettes"):
        embed_sequence(load_model(tmp_path / "run"), masks / "anna/nm/090")


def test_a_derived_modality_must_come_from_the_same_function(walkers, tmp_path):
    def negative(sample):
        return 255 - sample["silhouette"]

    stores = [shutil.copytree(walkers, tmp_path / name) for name in ("a", "same", "other")]
    functions = [negative, negative, lambda sample: sample["silhouette"] // 2]
    for store, function in zip(stores, functions, strict=True):
        derive(store, "mine", function, inputs="silhouette", picture=True)
    run, out = tmp_path / "run", tmp_path / "a.npz"
    train(tiny(modality="mine", steps=1), run, stores[0], settings=UNSCORED)
    assert embed(run, out, stores[1]) == 30
    with pytest.raises(UsageError, match="made by another function"):
        embed(run, out, stores[2])
    with pytest.raises(UsageError, match="made by another function"):
        embed_model(load_model(run), CCGR(stores[2], modality="mine", split="test"), out)


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Linear(44, 2)

    def forward(self, clips):
        return self.rows(clips.mean((1, 2)))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_loaded_model_is_still_a_plain_module(walkers, tmp_path):
    train(Recipe.paper(Scriptable, batch=(2, 2), steps=1), tmp_path, walkers, settings=UNSCORED)
    model, clips = load_model(tmp_path, Scriptable), torch.rand(2, 3, 64, 44)
    for other in (pickle.loads(pickle.dumps(model)), torch.jit.script(model)):
        assert torch.equal(other(clips), model(clips))


def test_only_synthetic_test_data_makes_a_report_synthetic(walkers, tmp_path):
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/SYNTHETIC.txt").touch()
    root = make_store(tmp_path, TRAINING_KEYS)
    train(tiny(steps=1), tmp_path / "run", root, settings=UNSCORED)
    embed(tmp_path / "run", tmp_path / "embed.npz", walkers)
    embed_model(load_model(tmp_path / "run"), CCGR(walkers, split="test"), tmp_path / "model.npz")
    for name in ("embed.npz", "model.npz"):
        report = load_embeddings(tmp_path / name).evaluate()
        assert not report.synthetic and report.provenance.synthetic_training
