"""`train` gives any model the weights that a plain PyTorch loop gives it."""

import shutil
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch

from ccgr_data import CCGR, transforms
from ccgr_data._runtime.ranks import current_rank, gather, process_group
from ccgr_data.evaluation import load_embeddings
from ccgr_data.training import Settings, Trainer, load_model, read_log, train, training_data
from ccgr_data.training.distributed import on_first_rank, share_buffers
from ccgr_data.training.run.checkpoint import load_checkpoint
from ccgr_data.training.run.folder import kept_checkpoint
from tests import processes
from tests.training import zoo
from tests.training.helpers import make_store

pytestmark = pytest.mark.filterwarnings("ignore:.*(weight_norm|quantization|requires_grad=True)")

SUBJECTS = [1, 2, 3]
ON_SEVERAL_RANKS = [network for network in zoo.ZOO if network is not zoo.SparseWeight]
EACH = pytest.mark.parametrize("network", zoo.ZOO, ids=lambda network: network.__name__)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    cells = ["NM1/L1-000", "NM1/L1-090", "BG/L1-000", "BG/L1-090"]
    keys = [f"{subject:04d}/{cell}" for subject in (1, 2, 3, 4, 5, 601, 602) for cell in cells]
    return make_store(tmp_path_factory.mktemp("zoo"), keys)


def run(network, root, out, *, validate=0, score=False, **changes):
    settings = Settings(device="cpu", score=score, keep_every=2, log_every=1, validate_every=1)
    options = {"validate": validate, "filters": {} if validate else {"subjects": SUBJECTS}}
    train(zoo.recipe_for(network, **changes), out, root, settings=settings, **options)


def resume(network, root, unbroken, out, **changes):
    def copy():
        out.mkdir()
        shutil.copy(kept_checkpoint(unbroken, 2), out / "checkpoint.pt")

    on_first_rank(copy)
    run(network, root, out, **changes)


def weights(folder):
    return load_checkpoint(folder / "checkpoint.pt").state["model"]


def assert_same(found, expected, tolerance=0.0):
    """Parts that are declared unsaved are not in `found`."""
    assert {key for key in expected.keys() - found.keys() if "stem" not in key} == set()
    for key, value in found.items():
        if isinstance(value, torch.Tensor):
            dense = (tensor.to_dense() for tensor in (value, expected[key]))
            torch.testing.assert_close(*dense, rtol=tolerance, atol=tolerance / 10, msg=key)


@EACH
def test_one_rank(network, store, tmp_path):
    model = zoo.plain_loop(network, store, SUBJECTS)
    zoo.seed_all(0)
    assert not torch.equal(model.classifier.weight, network(3).classifier.weight)
    # A plain loop keeps the sparse gradient's momentum sparse, which rounds differently.
    tolerance = 1e-5 if network is zoo.SparseLookup else 0

    run(network, store, tmp_path / "plain", score=True)
    assert_same(weights(tmp_path / "plain"), model.state_dict(), tolerance)
    resume(network, store, tmp_path / "plain", tmp_path / "resumed")
    assert_same(weights(tmp_path / "resumed"), weights(tmp_path / "plain"))

    run(network, store, tmp_path / "validated", validate=2)
    trained_on = load_checkpoint(tmp_path / "validated").run.subjects
    subjects = [name.removeprefix("ccgr:") for name in trained_on]
    expected = zoo.plain_loop(network, store, subjects).state_dict()
    assert_same(weights(tmp_path / "validated"), expected, tolerance)

    saved, reloaded = load_embeddings(tmp_path / "plain"), load_model(tmp_path / "plain", network)
    assert len(saved.keys) == 8
    if network not in (zoo.Random, zoo.Quantized):  # these two change with each call
        sample = CCGR(store, split="test")[0]
        clips = transforms.crop(sample["silhouette"])[None] / 255
        extra = [{"view_id": torch.tensor([sample["view_id"]])}] * issubclass(
            network, zoo.SparseLookup
        )
        with torch.no_grad():
            for each in (model.eval(), reloaded):
                expected = each(clips, *extra).embeddings[0]
                torch.testing.assert_close(torch.tensor(saved.embeddings[0]), expected)


def test_accumulating_and_clipping(store, tmp_path):
    changes = {"accumulate": 3, "clip_norm": 0.1}
    expected = zoo.plain_loop(zoo.Random, store, SUBJECTS, **changes).state_dict()
    run(zoo.Random, store, tmp_path / "unbroken", **changes)
    resume(zoo.Random, store, tmp_path / "unbroken", tmp_path / "resumed", **changes)
    for name in ("unbroken", "resumed"):
        assert_same(weights(tmp_path / name), expected)


def test_odd_terms_are_logged_without_harm(store, tmp_path):
    run(zoo.OddTerms, store, tmp_path / "odd")
    log = read_log(tmp_path / "odd")
    assert [(line["step"], "warm" in line) for line in log] == [(n, n < 3) for n in (1, 2, 3, 4)]
    assert log[2]["rate"] == zoo.RATE and log[2]["off"] == 0
    assert log[2]["loss"] == pytest.approx(log[2]["user_step"] + log[2]["user_rate"])
    run(zoo.OwnTotal, store, tmp_path / "total")
    line = read_log(tmp_path / "total")[0]
    assert line["loss"] == 2 * line["part"] and line["undefined"] is None and "accuracy" in line


def test_frozen_batchnorm_that_will_drift_is_named(store, tmp_path, capsys):
    run(zoo.ArrivesInEvalMode, store, tmp_path / "drifts")
    assert "running statistics will move: middle.1." in capsys.readouterr().err
    run(zoo.FreezesNormInTrain, store, tmp_path / "holds")
    assert "will move" not in capsys.readouterr().err


@pytest.fixture(scope="module")
def on_two_ranks(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    processes.ranks(2, "-m", "tests.training.test_plain_loop", store, folder)
    return folder


@pytest.mark.parametrize("network", ON_SEVERAL_RANKS, ids=lambda network: network.__name__)
def test_two_ranks(network, store, on_two_ranks):
    folder = on_two_ranks / network.__name__
    assert_same(weights(folder / "resumed"), weights(folder / "unbroken"))
    assert len(load_embeddings(folder / "unbroken").keys) == 8
    if network.same_on_two_ranks:
        expected = zoo.plain_loop(network, store, SUBJECTS).state_dict()
        assert_same(weights(folder / "unbroken"), expected, 1e-4)
    else:
        torch.testing.assert_close(*torch.load(folder / "replicas.pt"), rtol=0, atol=0)


def test_three_ranks_resume_exactly(store, tmp_path):
    processes.ranks(3, "-m", "tests.training.test_plain_loop", store, tmp_path, "MoreFields")
    found = weights(tmp_path / "MoreFields/unbroken")
    assert_same(weights(tmp_path / "MoreFields/resumed"), found)


def replicas_after_two_steps(network, root):
    ds = training_data(zoo.recipe_for(network), root)
    trainer = Trainer(zoo.recipe_for(network), ds, "cpu")
    for batch in islice(ds.identity_batches(2, 2), 2):
        trainer.step(batch)
    share_buffers(trainer.model)
    trainer.close()
    return gather(trainer.model.state_dict())


if __name__ == "__main__":
    root, out, *names = sys.argv[1:]
    with process_group():
        for network in [getattr(zoo, name) for name in names] or ON_SEVERAL_RANKS:
            folder = Path(out, network.__name__)
            run(network, root, folder / "unbroken", score=True)
            resume(network, root, folder / "unbroken", folder / "resumed")
            if not network.same_on_two_ranks:
                replicas = replicas_after_two_steps(network, root)
                if current_rank().rank == 0:
                    torch.save(replicas, folder / "replicas.pt")
