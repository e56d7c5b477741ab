from contextlib import ExitStack

import pytest
import torch

from ccgr_data import CCGR, GaitDataset, UsageError
from ccgr_data._runtime.devices import without_tf32
from ccgr_data.ingest import ingest
from ccgr_data.training import Recipe
from ccgr_data.training.parallel import SyncBatchNorm, synchronise_batch_norms
from ccgr_data.training.trainer import Trainer
from ccgr_data.training.weights import build_model
from tests import trees
from tests.training import zoo
from tests.training.helpers import make_store, random_batch, tiny

CPU = torch.device("cpu")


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


def test_another_dataset_brings_its_recipe_and_its_subjects(tmp_path):
    trees.write_named_tree(tmp_path / "tree", ["001", "002", "003"], ["nm-01", "bg-01"], ["090"])
    ingest([tmp_path / "tree"], tmp_path / "store", dataset="casia-b")
    ds = GaitDataset(tmp_path / "store", frames=3)
    trainer = Trainer(tiny(mini=None), ds, CPU)
    assert trainer.recipe.steps == Recipe.paper(dataset="casia-b").steps != tiny().steps
    assert trainer.model.neck.classifier.weight.shape[2] == 3
    assert trainer.step(next(iter(ds.identity_batches(2, 2))))["loss"].isfinite()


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


class RecomputedSpectralNorm(zoo.SpectralNorm):
    """Its buffers move in each pass, and decide the output."""

    def recomputed_layers(self):
        return [self.middle]


@pytest.mark.parametrize("model", ["gaitbase", "deepgaitv2", "gaitgl", RecomputedSpectralNorm])
def test_recomputing_leaves_the_weights_and_statistics_of_plain_steps(model):
    recipe = tiny(model, width=1 / 16 if isinstance(model, str) else 1)
    states, passes = [], []
    for recompute in (False, True):
        trainer = Trainer(recipe, 2, CPU, recompute=recompute)
        inner = next(trainer.model.recomputed_layers()[0].children())
        inner.register_forward_pre_hook(lambda *_, recompute=recompute: passes.append(recompute))
        for _ in range(2):
            trainer.step(random_batch(recipe, [4, 2, 3, 4]))
        states.append(trainer.model.state_dict())
    assert passes == [False] * 2 + [True] * 4
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_recomputing_is_refused_where_it_would_do_nothing():
    with pytest.raises(UsageError, match=r"GEINet names no layers .* recomputed_layers\(\)"):
        Trainer(tiny("geinet"), 2, CPU, recompute=True)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
@pytest.mark.parametrize("precisions", [("tf32", "tf32"), ("ieee", "tf32")])
def test_a_users_tf32_settings_come_back(precisions):
    kinds = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)
    with ExitStack() as undo:
        for kind, precision in zip(kinds, precisions, strict=True):
            undo.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
            kind.fp32_precision = precision
        with without_tf32():
            assert [kind.fp32_precision for kind in kinds] == ["ieee", "ieee"]
        assert tuple(kind.fp32_precision for kind in kinds) == precisions
