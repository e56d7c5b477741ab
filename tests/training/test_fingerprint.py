"""A run knows a user's code by what it computes, however that code comes by its values."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from ccgr_data import UsageError
from ccgr_data.evaluation.run.secrets import public_arguments
from ccgr_data.studies import compare
from ccgr_data.training import Settings, train
from ccgr_data.training.run.checkpoint import load_checkpoint
from ccgr_data.training.run.code import checked, is_test_transform
from tests.training import zoo
from tests.training.helpers import edit

UNSCORED = Settings(device="cpu", score=False)
MINE = "--model=mine.py:Mine"
FILES = {
    "config.json": '{"rows": 32}',
    "config.py": 'ROWS, TOKEN = 32, "hush-hush"',
    "base.py": "from torch import nn\nclass Base(nn.Module):\n    first = 0",
    "mine.py": """
import importlib, json, os, pathlib, torch
import config

ROWS = json.loads(pathlib.Path("config.json").read_text())["rows"]

class Mine(importlib.import_module("base").Base):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(1, 4)
        self.head.load_state_dict(torch.load("pretrained.pt"))

    def forward(self, clips):
        rows = min(ROWS, config.ROWS, int(os.environ.get("ROWS", 32)))
        return self.head(clips[:, :, self.first : rows].mean((1, 2, 3))[:, None])
""",
}


@pytest.fixture
def job(ccgr, walkers, tmp_path, monkeypatch):
    """Trains in a project's folder, importing its files anew as another process would."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, text in FILES.items():
        Path(name).write_text(text)
    torch.save(nn.Linear(1, 4).state_dict(), "pretrained.pt")

    def run(*options):
        sys.modules.pop("mine", None)
        small = ["--batch=2x2", "--frames=3", "--steps=2", "--device=cpu"]
        return ccgr("train", walkers, MINE, *small, "--out=run", *options)

    return run


CHANGES = {
    "config.json": lambda patch: edit("config.json", "32", "16"),
    "the environment": lambda patch: patch.setenv("ROWS", "16"),
    "an assignment": lambda patch: patch.setattr(sys.modules["config"], "ROWS", 16),
    "a base class": lambda patch: edit("base.py", "= 0", "= 16"),
    "pretrained weights": lambda patch: torch.save(nn.Linear(1, 4).state_dict(), "pretrained.pt"),
}


@pytest.mark.parametrize("what", CHANGES)
def test_a_change_from_anywhere_is_noticed(ccgr, job, monkeypatch, what):
    assert job().code == job().code == 0
    CHANGES[what](monkeypatch)
    for result in (job(), job("--steps=4")):
        assert result.code == 2 and "was trained with other code: the model" in result.err
    # The checkpoint replaces pretrained weights, so it still embeds as it did.
    embedding = ccgr("embed", "run", MINE, "--out=a.npz", "--device=cpu")
    assert embedding.code == (0 if what == "pretrained weights" else 2)

    assert job("--seed=1", "--out=other").code == 0
    comparison = compare(["run", "other"])
    assert len(comparison.entries) == 2
    assert what == "a base class" or "code gives other results" in comparison.text("markdown")


def test_a_moved_project_goes_on_and_keeps_only_the_models_code(job, tmp_path, monkeypatch):
    edit("mine.py", "ROWS = json", "HERE = pathlib.Path(__file__).parent\nROWS = json")
    job("--no-score")
    monkeypatch.chdir(shutil.move(tmp_path / "project", tmp_path / "moved"))
    assert "Resuming after step 2" in job("--steps=4", "--no-score").err
    kept = {path.name: path.read_text() for path in Path("run/source").iterdir()}
    assert kept == {name: Path(name).read_text() for name in ("mine.py", "base.py")}


def configured(arguments):
    class Configured(zoo.Base):
        def mix(self, frames):
            return nn.functional.dropout(self.middle(frames), arguments["dropout"], self.training)

        def training_losses(self, output, labels):
            penalty = arguments["penalty"] * output.embeddings.square().mean()
            return {"usual": self.usual_loss(output, labels), "penalty": penalty}

        def configure_optimizer(self, recipe):
            optimizer = torch.optim.Adam(self.parameters(), eps=arguments["eps"])
            return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, arguments["period"])

    return Configured


@pytest.mark.parametrize(
    ("change", "noticed"),
    [
        ({"threads": 8}, None),
        ({"dropout": 0.5}, "loss"),
        ({"penalty": 2.0}, "loss"),
        ({"eps": 1e-7}, "optimizer"),
        ({"period": 3}, "optimizer"),
    ],
)
def test_only_the_arguments_that_matter_stop_a_run(walkers, tmp_path, change, noticed):
    arguments = {"threads": 2, "dropout": 0.1, "penalty": 1.0, "eps": 1e-8, "period": 2}
    recipe = zoo.recipe_for(configured(arguments))
    train(recipe, tmp_path, walkers, settings=UNSCORED)
    arguments |= change
    longer = partial(train, recipe.model_copy(update={"steps": 8}), tmp_path, walkers)
    if noticed:
        with pytest.raises(UsageError, match=f"the model gives another {noticed} for"):
            longer(settings=UNSCORED)
    for _ in range(2):
        longer(settings=UNSCORED, code_changed=bool(noticed))
    assert len(load_checkpoint(tmp_path).run.code_changes) == bool(noticed)


def test_a_branch_that_starts_at_zero_is_checked_with_the_trained_weights(walkers, tmp_path):
    class Gated(zoo.Base):
        activation = torch.relu

        def __init__(self, classes):
            super().__init__(classes)
            self.gate = nn.Parameter(torch.zeros(()))

        def mix(self, frames):
            return frames + 10 * self.gate * Gated.activation(self.middle(frames))

    train(zoo.recipe_for(Gated), tmp_path, walkers, settings=UNSCORED)
    Gated.activation = torch.cos
    with pytest.raises(UsageError, match="the model gives another embedding for"):
        train(zoo.recipe_for(Gated), tmp_path, walkers, settings=UNSCORED)


def test_code_that_does_not_repeat_is_allowed_its_noise(walkers, tmp_path):
    random = np.random.default_rng(0)  # which no run seeds

    class Noisy(zoo.Base):
        scale = 1

        def mix(self, frames):
            return self.middle(frames) * Noisy.scale * random.normal(1, 0.01)

    def dim(sample):
        return sample | {"silhouette": sample["silhouette"] // int(random.integers(1, 4))}

    settings = Settings(device="cpu", score=False, loader={"transform": dim})
    for steps in (1, 2, 3):
        train(zoo.recipe_for(Noisy, steps=steps), tmp_path, walkers, settings=settings)
    checked(load_checkpoint(tmp_path, Noisy))
    Noisy.scale = -1
    with pytest.raises(UsageError, match="gives another embedding"):
        checked(load_checkpoint(tmp_path, Noisy))


def test_rounding_is_allowed_and_a_model_that_needs_whole_batches_still_trains(
    walkers, tmp_path, capsys
):
    class Particular(zoo.Base):
        dtype = torch.float32

        def features(self, clips):
            return self.stem(clips.to(Particular.dtype).mean(3).float())

        def training_losses(self, output, labels):
            return output.embeddings.unflatten(0, (3, 2)).std(1).mean()

    recipe = zoo.recipe_for(Particular, batch=(3, 2))
    train(recipe, tmp_path, walkers, settings=UNSCORED)
    Particular.dtype = torch.float64
    train(recipe, tmp_path, walkers, settings=UNSCORED)
    assert load_checkpoint(tmp_path).run.fingerprint.keys() == {"embedding", "optimizer"}
    assert "The model gives no loss for a small trial input" in capsys.readouterr().err


@pytest.mark.cuda
def test_a_model_with_dropout_moves_between_devices(walkers, tmp_path):
    for steps, device in enumerate(("cuda", "cpu", "cuda"), 1):
        settings = Settings(device=device, score=False)
        train(zoo.recipe_for(zoo.Random, steps=steps), tmp_path, walkers, settings=settings)
    assert load_checkpoint(tmp_path).run.fingerprint.keys() == {"embedding", "loss", "optimizer"}


@pytest.mark.cuda
def test_a_model_that_runs_only_on_a_gpu_is_checked_there(walkers, tmp_path):
    class OnGPU(zoo.Base):
        scale = 1.0

        def mix(self, frames):
            return self.middle(frames * torch.full((6,), OnGPU.scale, device="cuda"))

    settings = Settings(device="cuda", score=False)
    for steps in (1, 2):
        train(zoo.recipe_for(OnGPU, steps=steps), tmp_path, walkers, settings=settings)
    OnGPU.scale = 2.0
    with pytest.raises(UsageError, match="the model gives another embedding and loss"):
        train(zoo.recipe_for(OnGPU, steps=2), tmp_path, walkers, settings=settings)


def test_a_test_transform_is_known_by_its_results(walkers, tmp_path):
    def cut(rows):
        return lambda sample: sample | {"silhouette": sample["silhouette"].roll(rows, 1)}

    settings = Settings(device="cpu", score=False, test_transform=cut(1))
    train(zoo.recipe_for(zoo.Base), tmp_path, walkers, settings=settings)
    run = load_checkpoint(tmp_path).run
    assert [is_test_transform(run, one) for one in (cut(1), cut(2), None)] == [True, False, False]


@pytest.mark.parametrize(
    "argument",
    [
        "token=hush-hush",
        "use_auth_token=hush-hush",
        "backbone=https://127.0.0.1/weights.pt?X-Amz-Signature=hush-hush",
        "backbone=s3://me:hush-hush@bucket/weights.pt",
        "options={'storage': [{'aws_secret_access_key': 'hush-hush'}]}",
        "login=hf_hushhushhushhushhushhush",
        "login=hush-of-the-environment",
    ],
)
def test_a_credential_in_model_args_is_refused_and_not_shown(job, monkeypatch, argument):
    monkeypatch.setenv("LAB_TOKEN", "hush-of-the-environment")
    result = job(f"--model-arg={argument}")
    assert result.code == 2 and "Read it in the model's constructor" in result.err
    assert "hush" not in result.err and not Path("run").exists()


def test_a_models_tokens_and_keys_are_no_credentials():
    arguments = {"cls_token": "learnable", "token": True, "tokenizer": "bert", "key": "teacher"}
    arguments |= {"backbone": "hf_hub:timm/vit_small", "url": "https://127.0.0.1/weights.pt"}
    assert public_arguments(arguments) == arguments


def test_the_recorded_command_has_no_signed_url(job, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["bin/ccgr", "train", "https://me:a@127.0.0.1/store?sig=b"])
    job("--no-score")
    [recorded] = json.loads(Path("run/run.json").read_text())["jobs"]
    assert recorded["command"] == "ccgr train https://127.0.0.1/store"
