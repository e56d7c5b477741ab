import json

import numpy as np
import pytest
import torch
from torch import nn

from ccgr_data import CCGR
from ccgr_data.evaluation import load_embeddings
from ccgr_data.training import (
    Output,
    Recipe,
    Settings,
    embed,
    embed_model,
    load_model,
    read_log,
    train,
)
from ccgr_data.training.models import MODELS
from ccgr_data.training.trainer import Trainer
from ccgr_data.training.weights import build_model
from tests import processes
from tests.training import mine, zoo
from tests.training.helpers import TINY, make_store, random_batch, tiny

pytestmark = pytest.mark.cuda
GPU = torch.device("cuda")
LENGTHS = [9, 2, 6, 7]


def largest_error(found, expected):
    errors, lengths = (
        np.linalg.norm(x.reshape(len(x), -1), axis=1) for x in (found - expected, expected)
    )
    return (errors / lengths).max()


def embedded(model, ds, folder, **options):
    embed_model(model, ds, folder / "embedded.npz", **options)
    return load_embeddings(folder / "embedded.npz").embeddings


@pytest.mark.parametrize("name", MODELS)
def test_float32_embeds_as_the_cpu_does_and_float16_to_within_its_tolerance(
    name, walkers, tmp_path
):
    recipe = tiny(name, width=1 / 8)
    model, ds = build_model(recipe, 2), CCGR(walkers, modality=recipe.modality, subjects=[1])
    cpu = embedded(model, ds, tmp_path, device="cpu")
    exact, half = (embedded(model, ds, tmp_path, precision=p) for p in ("float32", "float16"))
    assert largest_error(exact, cpu) < 2e-5  # with TF32 it is twenty times that
    # CSTL picks one frame for each part, and rounding can decide a near tie between two.
    assert largest_error(half, cpu) < 2e-3 or (name == "cstl" and np.median(abs(half - cpu)) < 1e-4)
    assert next(model.parameters()).is_cpu


@pytest.mark.parametrize("offset", [0, 100])
def test_a_model_that_float16_would_spoil_is_embedded_in_float32(offset, walkers, tmp_path):
    class Offset(MODELS["gaitbase"]):
        def encode(self, frames, timeline):
            embeddings = super().encode(frames, timeline).embeddings
            return Output(embeddings + offset - offset)

    zoo.seed_all(0)
    model, ds = Offset(2, 1 / 16), CCGR(walkers, subjects=[1])
    cpu = embedded(model, ds, tmp_path, device="cpu")
    error = largest_error(embedded(model, ds, tmp_path), cpu)
    assert error < 1e-4 if offset else 1e-4 < error < 2e-3


def test_a_step_in_float32_uses_no_tf32():
    class Convolving(zoo.WithNorm):
        def make_middle(self):
            return nn.Conv1d(6, 6, 1)

    recipe, gradients = zoo.recipe_for(Convolving, mini=False), []
    for device in ("cpu", "cuda"):
        trainer = Trainer(recipe, 2, device, precision="float32")
        trainer.step(random_batch(recipe, LENGTHS, device))
        gradients.append(trainer.model.stem.weight.grad.cpu())
    assert (gradients[0] - gradients[1]).norm() < 1e-5 * gradients[0].norm()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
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
    assert any(isinstance(m, nn.BatchNorm2d) for m in load_model(tmp_path / "run").modules())


@pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, "float16") for name in MODELS), ("gaitgl", "bfloat16"), ("gaitbase", "bfloat16")],
)
def test_steps_learn_and_never_wait_for_the_gpu(name, precision):
    recipe = tiny(name, width=1 / 8, augment=True, optimizer="adam", rate=1e-3, drops=[])
    trainer = Trainer(recipe, 2, GPU, precision=precision, recompute=name == "gaitgl")
    batch = random_batch(recipe, [4, 2, 3, 4], GPU)
    batch[recipe.modality][:2, :, :8] /= 4
    losses = [trainer.step(batch)["loss"]]
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses += [trainer.step(batch)["loss"] for _ in range(20)]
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
    "network",
    [
        zoo.WeightNorm,
        zoo.SpectralNorm,
        zoo.LoRA,
        zoo.BFloat16,
        zoo.Complex,
        zoo.Lazy,
        zoo.SparseWeight,
        zoo.SparseLookup,
    ],
)
def test_awkward_models_train_and_embed_with_the_defaults(network, walkers, tmp_path):
    assert train(zoo.recipe_for(network), tmp_path, walkers).sequences == 30


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_train_and_score(walkers, tmp_path):
    options = [*TINY, "--device=cuda", "--steps=2", "--accumulate=2", "--recompute", "--json"]
    printed, _ = processes.ranks(
        2, "-m", "ccgr_data", "train", walkers, *options, "--out", tmp_path
    )
    assert json.loads(printed)["sequences"] == 30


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
