import numpy as np
import pytest
import torch

from ccgr_data import CCGR
from ccgr_data.evaluation import load_embeddings
from ccgr_data.training import Recipe, Settings, embed, embed_model, load_model, read_log, train
from ccgr_data.training.models import MODELS
from ccgr_data.training.trainer import Trainer
from ccgr_data.training.weights import build_model
from tests import processes
from tests.training import mine, two_ranks, zoo
from tests.training.helpers import make_store, random_batch, random_clips, tiny

pytestmark = pytest.mark.cuda
GPU = torch.device("cuda")
LENGTHS = [9, 2, 6, 7]


@pytest.fixture(autouse=True)
def _exact_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_embeddings_are_the_cpus(name):
    model = build_model(tiny(name), 2).eval()
    clips, lengths = random_clips(name, LENGTHS)
    expected = model(clips, lengths).embeddings
    found = model.to(GPU)(clips.to(GPU), lengths).embeddings.cpu()
    assert (found - expected).norm() < 1e-4 * expected.norm()


def largest_error(found, expected):
    errors, lengths = (
        np.linalg.norm(x.reshape(len(x), -1), axis=1) for x in (found - expected, expected)
    )
    return (errors / lengths).max()


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("name", MODELS)
def test_a_file_from_the_gpu_is_within_the_tolerance_of_float32(name, precision, walkers, tmp_path):
    recipe = tiny(name, width=1 / 4)
    model, ds = build_model(recipe, 2), CCGR(walkers, modality=recipe.modality, split="all")
    embed_model(model, ds, tmp_path / "cuda.npz", device="cuda", precision=precision)
    embed_model(model, ds, tmp_path / "cpu.npz", device="cpu")
    gpu, cpu = (
        load_embeddings(tmp_path / f"{device}.npz").embeddings for device in ("cuda", "cpu")
    )
    # CSTL picks one frame for each part, and rounding can decide a near tie between two.
    assert largest_error(gpu, cpu) < 2e-3 or (name == "cstl" and np.median(abs(gpu - cpu)) < 1e-4)
    assert next(model.parameters()).is_cpu


@pytest.mark.parametrize("compiled", [False, True])
def test_a_users_model_trains_and_is_scored(walkers, tmp_path, compiled):
    options = {"modality": ["silhouette", "pose"], "batch": (2, 2), "frames": (3, 5)}
    recipe = Recipe.paper(mine.Mine, steps=4, augment=True, **options)
    assert train(recipe, tmp_path, walkers, settings=Settings(compile=compiled)).sequences == 30


def test_validating_in_half_precision_leaves_the_model_to_train_on(tmp_path):
    keys = [f"{s:04d}/{walk}/L1-000" for s in range(1, 5) for walk in ("NM1", "BG", "CL")]
    settings = Settings(validate_every=1, score=False, precision="float16")
    train(
        tiny("deepgaitv2", steps=3),
        tmp_path / "run",
        make_store(tmp_path, keys),
        validate=2,
        settings=settings,
    )
    assert ["validation_map" in line for line in read_log(tmp_path / "run")] == [True] * 3
    assert any(isinstance(m, torch.nn.BatchNorm2d) for m in load_model(tmp_path / "run").modules())


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", MODELS)
def test_steps_learn_and_never_wait_for_the_gpu(name, precision):
    recipe = tiny(name, width=1 / 8, augment=True, optimizer="adam", rate=1e-3, drops=[])
    trainer = Trainer(recipe, 2, GPU, precision=precision)
    batch = random_batch(recipe, [4, 2, 3, 4], GPU)
    batch[recipe.modality][:2, :, :8] /= 4
    losses = [trainer.step(batch)["loss"]]
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses += [trainer.step(batch)["loss"] for _ in range(40)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert min(losses[-5:]) < losses[0]


def test_an_overflow_in_the_first_step_leaves_no_trace():
    recipe = tiny()
    trainer = Trainer(recipe, 2, GPU)
    trainer.load_state_dict(
        {**(state := trainer.state_dict()), "scaler": {**state["scaler"], "scale": 2.0**60}}
    )
    trainer.step(random_batch(recipe, LENGTHS, GPU))
    assert trainer.state_dict()["scaler"]["scale"] == 2.0**59
    assert not any(kept["momentum_buffer"].any() for kept in trainer.optimizer.state.values())


def test_a_compiled_model_has_the_eager_loss_for_any_lengths():
    recipe = tiny(rate=1e-6)
    eager, compiled = (
        Trainer(recipe, 2, GPU, precision="float32", compiled=flag) for flag in (False, True)
    )
    for lengths in ([40, 9, 30, 7], [40, 39, 40, 38]):
        batch = random_batch(recipe, lengths, GPU)
        torch.testing.assert_close(compiled.step(batch), eager.step(batch), rtol=1e-2, atol=0)
    assert compiled.model.state_dict().keys() == eager.model.state_dict().keys()


def test_compiling_really_compiles():
    class Noting(zoo.Base):
        def mix(self, frames):
            return frames + (0 if torch.compiler.is_compiling() else torch.nan)

    recipe = zoo.recipe_for(Noting, mini=False)
    batch = random_batch(recipe, [3] * 4, GPU)
    assert Trainer(recipe, 2, GPU, compiled=True).step(batch)["loss"].isfinite()
    assert Trainer(recipe, 2, GPU).step(batch)["loss"].isnan()


@pytest.mark.parametrize(
    "network", [zoo.WeightNorm, zoo.SpectralNorm, zoo.LoRA, zoo.BFloat16, zoo.Complex, zoo.Lazy]
)
def test_awkward_models_train_and_embed_with_the_defaults(network, walkers, tmp_path):
    assert train(zoo.recipe_for(network), tmp_path, walkers).sequences == 30


def test_synchronised_batchnorm_makes_two_ranks_equal_one_process(tmp_path):
    processes.ranks(2, "-m", "tests.training.two_ranks", tmp_path, "cuda")
    two_ranks.check(tmp_path, "cuda")


def test_a_run_moves_between_the_gpu_and_the_cpu(walkers, tmp_path):
    recipe = tiny(steps=4, frames=(3, 6), augment=True)
    report = train(recipe, tmp_path, walkers, settings=Settings(log_every=2))
    assert report.sequences == len(CCGR(walkers, split="test"))
    assert all(0 <= line["data_wait"] < 1 for line in read_log(tmp_path))
    embed(tmp_path, tmp_path / "cpu.npz", settings=Settings(device="cpu"))
    gpu, cpu = (load_embeddings(tmp_path / f"{name}.npz") for name in ("embeddings", "cpu"))
    assert largest_error(gpu.embeddings, cpu.embeddings) < 2e-3
    again = train(recipe, tmp_path, walkers, settings=Settings(device="cpu"))
    assert again.sequences == report.sequences
