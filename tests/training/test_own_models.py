import json
import sys
from pathlib import Path

import pytest
import torch

from ccgr_data import CCGR, UsageError, transforms
from ccgr_data.evaluation import load_embeddings
from ccgr_data.training import Recipe, Settings, load_model, read_log, train
from tests import processes
from tests.training import mine

FILE = Path(mine.__file__)
SMALL = ["--batch=2x2", "--frames=2-4", "--steps=4", "--log-every=1", "--augment", "--device=cpu"]
TWO_MODALITIES = [f"--model={FILE}:Mine", "--model-arg=size=6", "--modality=pose,silhouette"]
COLOURS = [f"--model={FILE}:Colours", "--rgb-size=8x4"]


@pytest.mark.parametrize("model", [TWO_MODALITIES, COLOURS], ids=["two modalities", "rgb"])
def test_two_ranks_train_and_score_a_users_file_as_one_does(ccgr, walkers, tmp_path, model):
    command = ["train", walkers, *SMALL, *model, "--frames=3", "--json", "--out"]
    one = ccgr(*command, tmp_path / "one")
    two, _ = processes.ranks(2, "-m", "ccgr_data", *command, tmp_path / "two")
    assert json.loads(one.out)["sequences"] == json.loads(two)["sequences"] == 30
    if model is COLOURS:
        assert json.loads(two)["metric"] == "cosine"
        assert read_log(tmp_path / "two")[0].keys() > {"triplet", "centre"}
    weights = (torch.load(tmp_path / n / "checkpoint.pt")["model"] for n in ("one", "two"))
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-6)


@torch.no_grad()
def test_each_embedding_is_that_of_its_sequence_alone(walkers, tmp_path):
    recipe = Recipe.paper(mine.Mine, modality=["silhouette", "pose"], batch=(2, 2), steps=1)
    with torch.enable_grad():
        train(recipe, tmp_path, walkers, settings=Settings(device="cpu"))
    model, saved = load_model(tmp_path, mine.Mine), load_embeddings(tmp_path / "embeddings.npz")
    ds = CCGR(walkers, modality=["silhouette", "pose"], split="test", crop=True)
    for row, sample in zip(saved.embeddings, ds, strict=True):
        length = len(sample["silhouette"])  # the poses have one frame more
        moments = ((torch.arange(length) + 0.5) * (length + 1) / length).long()
        poses = transforms.normalize_pose(sample["pose"][moments])
        clips = {"silhouette": sample["silhouette"][None] / 255, "pose": poses[None]}
        expected = model(clips, {"pose": torch.tensor([length])}).embeddings[0]
        torch.testing.assert_close(torch.tensor(row), expected)


def test_opening_a_run_imports_nothing_and_asks_for_the_model(ccgr, walkers, tmp_path):
    assert ccgr("train", walkers, *SMALL, *TWO_MODALITIES, "--out", tmp_path).code == 0
    del sys.modules["mine"]
    result = ccgr("embed", tmp_path, "--out", tmp_path / "a.npz")
    assert (result.code, "--model FILE.py:Mine" in result.err) == (2, True)
    assert "mine" not in sys.modules
    assert ccgr("embed", tmp_path, "--out", tmp_path / "a.npz", TWO_MODALITIES[0]).code == 0
    assert load_embeddings(tmp_path / "a.npz").embeddings.shape == (30, 6)
    with pytest.raises(UsageError, match="Cannot build Colours"):
        load_model(tmp_path, mine.Colours)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model=absent.py:Mine"], "There is no file"),
        (["--model=absent:Mine"], "Cannot import 'absent'"),
        ([f"--model={FILE}:Yours"], "defines no 'Yours'"),
        ([f"--model={FILE}"], "its file and class as mine.py:Mine"),
        ([*TWO_MODALITIES, "--model-arg=depth=3"], "Cannot build Mine(classes, size)"),
        ([*TWO_MODALITIES, "--model-arg=3"], "written like size=6"),
        ([f"--model={FILE}:Frames"], "must return embeddings (N, C) or (N, C, parts)"),
    ],
)
def test_mistakes_are_explained(ccgr, walkers, tmp_path, options, message):
    result = ccgr("train", walkers, *SMALL, *options, "--out", tmp_path)
    assert (result.code, message in result.err) == (2, True), result.err
