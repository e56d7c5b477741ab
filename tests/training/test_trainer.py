from functools import partial

import pytest
import torch

from ccgr_data import UsageError
from ccgr_data.training.trainer import Trainer
from ccgr_data.training.weights import build_model
from tests import processes
from tests.training import two_ranks
from tests.training.helpers import random_batch, tiny

CPU = torch.device("cpu")


def test_two_ranks_give_the_loss_and_gradients_of_one_process(tmp_path):
    processes.ranks(2, "-m", "tests.training.two_ranks", tmp_path, "cpu")
    two_ranks.check(tmp_path, "cpu")


def test_a_batch_that_the_ranks_cannot_share_evenly_is_refused(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(UsageError, match=r"2 x 2 .* 3 ranks"):
        Trainer(tiny(), 2, CPU)


def test_first_weights_depend_on_the_seed_alone():
    state = torch.get_rng_state()
    first, again, other = (build_model(tiny(seed=seed), 2).head.weight for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_steps_are_those_of_plain_sgd_with_a_schedule():
    recipe = tiny(steps=3, drops=[2])
    trainer = Trainer(recipe, 2, CPU)
    copies = [weight.detach().clone() for weight in trainer.model.parameters()]
    plain = torch.optim.SGD(copies, 0.1, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.MultiStepLR(plain, [2])
    for _ in range(3):
        trainer.step(random_batch(recipe, [4] * 4))
        for copy, weight in zip(copies, trainer.model.parameters(), strict=True):
            copy.grad = weight.grad
        plain.step()
        schedule.step()
    torch.testing.assert_close(list(trainer.model.parameters()), copies)


def test_missing_joints_leave_the_loss_finite():
    recipe = tiny("gaitgraph")
    batch = random_batch(recipe, [4] * 4)
    batch["pose"][0, 1] = torch.nan
    assert Trainer(recipe, 2, CPU).step(batch)["loss"].isfinite()


def test_a_uint8_batch_trains_as_the_floats_do():
    batch = random_batch(tiny(), [4, 2, 3, 4])
    stored = (batch["silhouette"] * 255).byte()
    first, second = (
        Trainer(tiny(), 2, "cpu").step(batch | {"silhouette": clips})
        for clips in (stored, stored / 255)
    )
    assert first == second


def test_training_goes_on_where_compiling_fails(monkeypatch, capsys):
    def no_compiler(graph, inputs):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=no_compiler))
    recipe = tiny("geinet")
    batch = random_batch(recipe, [4] * 4)
    assert Trainer(recipe, 2, CPU, compiled=True).step(batch) == Trainer(recipe, 2, CPU).step(batch)
    assert "Compiling failed" in capsys.readouterr().err
