"""OpenGait's checkpoints. The tables in opengait/ list their keys and shapes, and the arrays are
what the authors' networks give for the made-up weights below: the first 8 channels of each part."""

import csv
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from ccgr_data import UsageError
from ccgr_data.evaluation import load_embeddings
from ccgr_data.training import Settings, export, load_model, train
from ccgr_data.training.run.checkpoint import load_checkpoint
from tests import trees
from tests.training.helpers import make_store, tiny

DATA = Path(__file__).with_name("opengait")
UNSCORED = Settings(device="cpu", score=False)


def made_up_weights(model, seed=0):
    random, weights = np.random.default_rng(seed), {}
    for row in csv.DictReader((DATA / f"{model}.csv").read_text().splitlines()):
        key, shape = row["key"], [int(size) for size in row["shape"].split("x") if size]
        values = 2 * random.random(shape) - 1
        if len(shape) > 1:
            values *= math.sqrt(3 / shape[1] if "fc_bin" in key else 6 / math.prod(shape[1:]))
        else:
            values = values / 4 + key.endswith(("weight", "running_var")) + 6 * (key == "HPP.p")
        weights[key] = torch.tensor(values).to(getattr(torch, row["dtype"]))
    return weights


def save(weights, path):
    torch.save({"model": weights, "optimizer": {}, "scheduler": {}, "iteration": 1000}, path)
    return path


@pytest.mark.parametrize("model", ["gaitbase", "deepgaitv2", "gaitset", "gaitpart", "gaitgl"])
@torch.no_grad()
def test_their_weights_give_their_embeddings_and_are_exported_as_they_came(model, tmp_path):
    weights, expected = made_up_weights(model), np.load(DATA / f"{model}.npy")
    path = save(weights, tmp_path / "theirs.pt")
    clips = torch.from_numpy(np.random.default_rng(0).random((2, 12, 64, 44)).round()).float()
    found = load_model(path)(clips).embeddings[:, :8].numpy()
    assert np.abs(found - expected).max() < 1e-5 * np.abs(expected).max()

    export(path, tmp_path / "again.pt")
    again = torch.load(tmp_path / "again.pt")
    assert (again["iteration"], next(iter(again["model"]))) == (1000, next(iter(weights)))
    torch.testing.assert_close(again["model"], weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop("gl_block2.0.conv.weight"), "gaitset: it lacks gl_block2.0.conv.weight"),
        (lambda w: w.update(extra=torch.ones(1)), "it has extra, which the model lacks"),
        (
            lambda w: w.update({"gl_block3.2.conv.weight": torch.ones(2)}),
            r"its gl_block3.2.* \(2,\)",
        ),
    ],
)
def test_a_file_that_does_not_fit_is_named_with_its_first_misfit(tmp_path, change, message):
    change(weights := made_up_weights("gaitset"))
    with pytest.raises(UsageError, match=f"theirs.pt does not fit .*{message}"):
        load_model(save(weights, tmp_path / "theirs.pt"))


def test_an_unknown_network_is_named_by_its_first_key(tmp_path):
    with pytest.raises(UsageError, match=r"none of gaitbase, .* first key is swin\.weight"):
        load_model(save({"swin.weight": torch.ones(1)}, tmp_path / "theirs.pt"))


def test_a_run_goes_out_and_comes_back(ccgr, tmp_path):
    cells = ("NM1/L1-000", "BG/L1-090")
    root = make_store(tmp_path, [f"{s:04d}/{cell}" for s in (2, 3, 10, 601, 602) for cell in cells])
    run, theirs, out = tmp_path / "run", tmp_path / "theirs.pt", tmp_path / "a.npz"
    train(tiny(steps=2), run, root)
    assert ccgr("export", run, "--out", theirs).code == 0
    assert "is no earlier export" in ccgr("export", run, "--out", run / "checkpoint.pt").err
    ours = load_model(run).neck.classifier.weight
    assert torch.equal(torch.load(theirs)["model"]["BNNecks.fc_bin"], ours[..., [2, 0, 1]])

    assert ccgr("embed", theirs, "--root", root, "--out", out).code == 0
    assert (
        load_embeddings(out).embeddings == load_embeddings(run / "embeddings.npz").embeddings
    ).all()
    assert load_embeddings(out).provenance.trained_on is None

    train(tiny(steps=1, rate=1e-12, seed=1), tmp_path / "on", root, init=theirs, settings=UNSCORED)
    started = load_model(tmp_path / "on")
    torch.testing.assert_close(started.head.weight, load_model(run).head.weight)
    # As many subjects need not be the same ones.
    assert not set(started.neck.classifier.weight.flatten().tolist()) & set(ours.flatten().tolist())
    assert not load_checkpoint(tmp_path / "on").run.seen.complete

    trees.put(tmp_path / "tree", "0601/BG/L1-090", "parsing", np.zeros((2, 64, 64), np.uint8))
    make_store(tmp_path, [])
    assert "Name one with --modality" in ccgr("embed", theirs, "--root", root, "--out", out).err


def test_a_model_that_opengait_lacks_is_not_exported(walkers, tmp_path):
    train(tiny("geinet", steps=1), tmp_path, walkers, settings=UNSCORED)
    with pytest.raises(UsageError, match=r"known for gaitbase, .*; got geinet"):
        export(tmp_path, tmp_path / "theirs.pt")
