import pytest
import torch

from ccgr_data import CCGR, UsageError
from ccgr_data.training.parallel import SyncBatchNorm, synchronise_batch_norms
from ccgr_data.training.trainer import Trainer
from ccgr_data.training.weights import build_model
from tests import processes
from tests.training import two_ranks
from tests.training.helpers import make_store, random_batch, tiny

CPU = torch.device("cpu")


def test_two_ranks_give_the_loss_and_gradients_of_one_process(tmp_path):
    processes.ranks(2, "-m", "tests.training.two_ranks", tmp_path, "cpu")
    two_ranks.check(tmp_path, "cpu")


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


def test_a_failure_to_compile_is_an_error(monkeypatch):
    def no_compiler(graph, inputs):
        raise RuntimeError("no C compiler")

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda call, **_: real(call, backend=no_compiler))
    trainer = Trainer(tiny("geinet"), 2, CPU, compiled=True)
    with pytest.raises(RuntimeError, match="no C compiler"):
        trainer.step(random_batch(tiny(), [4] * 4))


def test_the_dataset_decides_between_minis_recipe_and_the_full_sets(tmp_path):
    ds = CCGR(make_store(tmp_path, ["0001/BG/L1-000", "0002/BG/L1-000"], mini=True))
    assert Trainer(tiny(mini=None), ds, CPU).recipe.steps == 80_000
    with pytest.raises(UsageError, match=r"depends on the dataset.* Trainer\(recipe, ds"):
        Trainer(tiny(mini=None), 2, CPU)


def test_the_schedule_scales_the_own_rates_of_a_replaced_optimizer():
    recipe = tiny(steps=2, drops=[1])
    trainer = Trainer(recipe, 2, CPU)
    weights = [trainer.model.head.weight, trainer.model.neck.classifier.weight]
    groups = [{"params": [weights[0]]}, {"params": [weights[1]], "lr": 2.0}]
    trainer.optimizer = torch.optim.SGD(groups, 0.5)
    for rates in ([0.5, 2.0], [0.05, 0.2]):
        before = [weight.detach().clone() for weight in weights]
        trainer.step(random_batch(recipe, [4] * 4))
        for old, weight, rate in zip(before, weights, rates, strict=True):
            torch.testing.assert_close(weight, old - rate * weight.grad)


def test_only_plain_batchnorm_in_training_mode_is_synchronised():
    class WithActivation(torch.nn.BatchNorm2d):
        def forward(self, maps):
            return super().forward(maps).relu()

    plain, frozen = torch.nn.BatchNorm2d(2), torch.nn.BatchNorm2d(2).eval()
    model = torch.nn.Sequential(torch.nn.Sequential(plain), WithActivation(2), frozen)
    synchronise_batch_norms(model)
    kinds = [type(layer) for layer in (model[0][0], model[1], model[2])]
    assert kinds == [SyncBatchNorm, WithActivation, torch.nn.BatchNorm2d]
    assert model[0][0].weight is plain.weight
