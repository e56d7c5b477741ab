"""Embedding folders, map-style datasets and single walks."""

import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from ccgr_data import transforms
from ccgr_data.evaluation import load_embeddings
from ccgr_data.interop import SequenceFolder
from ccgr_data.training import (
    Settings,
    embed,
    embed_model,
    embed_sequence,
    export,
    load_model,
    train,
)
from ccgr_data.training.models import DeepGaitV2
from tests import processes
from tests.training.helpers import tiny

KEYS = [f"{s}/{c}/{v}" for s in ("001", "002") for c in ("nm-01", "nm-05") for v in ("000", "090")]
UNSCORED = Settings(device="cpu", score=False)


def raw_masks(key):
    random = np.random.default_rng(KEYS.index(key))
    masks = np.zeros((3, 120, 160), np.uint8)
    for mask, left in zip(masks, random.integers(20, 100, 3), strict=True):
        mask[20:100, left : left + 30] = 255 * (random.random((80, 30)) < 0.8)
    return masks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("CASIA")
    for key in KEYS:
        (root / key).mkdir(parents=True)
        for number, mask in enumerate(raw_masks(key)):
            Image.fromarray(mask).save(root / key / f"{number + 9}.png")
    return root


@pytest.fixture(scope="module")
def run(walkers, tmp_path_factory):
    train(tiny(steps=2), out := tmp_path_factory.mktemp("run"), walkers, settings=UNSCORED)
    return out


@torch.no_grad()
def by_hand(model, key):
    return model(transforms.crop(transforms.align(raw_masks(key)))[None] / 255).embeddings[0]


def test_every_way_in_gives_the_embeddings_of_aligned_and_cut_masks(ccgr, run, folder, tmp_path):
    model = load_model(run)
    expected = torch.stack([by_hand(model, key) for key in KEYS])
    samples = [{"key": key, "silhouette": transforms.align(raw_masks(key))} for key in KEYS]
    export(run, tmp_path / "theirs.pt")

    assert ccgr("embed", run, "--folder", folder, "--out", tmp_path / "command.npz").code == 0
    embed(tmp_path / "theirs.pt", tmp_path / "opengait.npz", SequenceFolder(folder))
    embed_model(model, SequenceFolder(folder), tmp_path / "folder.npz")
    embed_model(model, samples, tmp_path / "list.npz")
    processes.ranks(
        2, "-m", "ccgr_data", "embed", run, "--folder", folder, "--out", tmp_path / "ranks.npz"
    )
    for name in ("command", "opengait", "folder", "list", "ranks"):
        saved = load_embeddings(tmp_path / f"{name}.npz")
        rows = saved.embeddings[[saved.keys.index(key) for key in KEYS]]
        torch.testing.assert_close(torch.tensor(rows), expected, msg=name)
    for walk in (raw_masks(KEYS[0]), list(raw_masks(KEYS[0]) > 0), folder / KEYS[0]):
        torch.testing.assert_close(embed_sequence(model, walk), expected[0])


@pytest.mark.parametrize("depths", [(1, 1, 1, 1), (1, 4, 4, 1), (2, 1, 3, 1)])
def test_opengaits_deepgaitv2_is_imported_at_its_own_depth(depths, tmp_path):
    model = DeepGaitV2(3, 1 / 16, depths)
    torch.save({"model": model.opengait_weights(), "iteration": 1}, tmp_path / "theirs.pt")
    imported = load_model(tmp_path / "theirs.pt")
    assert (imported.depths, len(imported.blocks)) == (depths, sum(depths))
    torch.testing.assert_close(imported.state_dict(), model.state_dict())


def test_ccgrs_subjects_are_not_taken_for_another_datasets(ccgr, run, folder, tmp_path):
    ccgr("embed", run, "--folder", folder, "--out", tmp_path / "a.npz")
    assert load_embeddings(tmp_path / "a.npz").provenance.trained_on[0] == "ccgr:0001"
    report = json.loads(ccgr("evaluate", tmp_path / "a.npz", "--protocol=casia-b", "--json").out)
    assert not report.get("seen_subjects")


def test_masks_are_aligned_or_not_as_asked(ccgr, run, tmp_path):
    masks = np.zeros((2, 64, 64), np.uint8)
    masks[:, 20:50, 10:22] = 255
    (tmp_path / "small/a/b/c").mkdir(parents=True)
    (tmp_path / "small/a/b/c/c.pkl").write_bytes(pickle.dumps(masks))
    model, out = load_model(run), tmp_path / "a.npz"
    for flag, frames in {"--align": transforms.align(masks), "--no-align": masks}.items():
        ccgr("embed", run, "--folder", tmp_path / "small", flag, "--out", out)
        expected = model(transforms.crop(torch.as_tensor(frames))[None] / 255).embeddings[0]
        torch.testing.assert_close(torch.tensor(load_embeddings(out).embeddings[0]), expected)
        torch.testing.assert_close(embed_sequence(model, masks, align=flag == "--align"), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--no-align"], "--align needs --folder"), (["--folder=.", "--root=."], "not both")],
)
def test_options_that_do_not_go_together_are_refused(ccgr, run, tmp_path, options, message):
    result = ccgr("embed", run, *options, "--out", tmp_path / "a.npz")
    assert (result.code, message in result.err) == (2, True)
