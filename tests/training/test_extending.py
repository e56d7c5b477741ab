"""What a paper's idea needs: batch fields, samplers, callbacks, unsaved parts, and a rehearsal."""

import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from ccgr_data import CCGR, UsageError, catalog
from ccgr_data.evaluation import load_embeddings
from ccgr_data.ingest import derive
from ccgr_data.training import (
    Declaration,
    Recipe,
    Settings,
    embed,
    embed_model,
    load_model,
    read_log,
    train,
)
from ccgr_data.training.run.checkpoint import load_checkpoint
from ccgr_data.training.run.folder import kept_checkpoint
from tests import processes
from tests.training import zoo
from tests.training.helpers import tiny

UNSCORED = Settings(device="cpu", score=False)


def test_batch_reaches_forward_augment_and_the_losses(walkers, tmp_path):
    def add_mark(sample):
        names = [view.name for view in catalog.VIEWS]
        return sample | {"mark": torch.tensor([names.index(sample["view"]), 7.0])}

    def check(batch, count):
        assert batch.keys() >= {"label", "covariate_id", "walk_id"} and len(batch["label"]) == count
        assert batch["mark"].tolist() == [[view, 7] for view in batch["view_id"].tolist()]

    class Conditioned(zoo.Base):
        def augment(self, clips, batch):
            check(batch, 4)
            return torch.cat([clips, clips.flip(-1)])

        def forward(self, clips, scale=2, *, batch):
            check(batch, 8 if self.training else len(clips))
            assert scale == 2
            return super().forward(clips)

        def training_losses(self, output, labels, recipe, batch):
            check(batch, 8)
            return self.usual_loss(output, labels)

    settings = Settings(device="cpu", loader={"transform": add_mark}, test_transform=add_mark)
    recipe = zoo.recipe_for(Conditioned, augment=True)
    assert train(recipe, tmp_path, walkers, settings=settings).sequences == 30


def test_a_margin_head_gets_labels_in_training_and_none_in_testing(walkers, tmp_path):
    class ArcFace(zoo.Base):
        def augment(self, x, batch, labels):
            assert labels is batch["label"]
            return torch.cat([x, x.flip(-1)])

        def forward(self, x, labels, batch, *more, **options):
            assert labels is (batch["label"] if self.training else None)
            assert not (more or options)
            return super().forward(x)

    assert train(zoo.recipe_for(ArcFace, augment=True), tmp_path, walkers).sequences == 30


@pytest.mark.parametrize("method", ["forward", "training_losses", "augment", "test_embeddings"])
def test_an_argument_with_an_unknown_name_is_refused(method, walkers, tmp_path):
    network = type("Unnamed", (zoo.Base,), {method: lambda self, first, targets: None})
    with pytest.raises(UsageError, match=r"needs 'targets', .* passed by name: .*labels"):
        train(zoo.recipe_for(network, augment=True), tmp_path, walkers)


def bags_and_coats(ds, step, rng):
    covariates = np.array(ds.table["covariate"].to_pylist())
    return rng.choice(
        np.flatnonzero(np.isin(covariates, ["BG", "CL"])), 5 + step % 2, replace=False
    )


def test_a_sampler_chooses_the_batches_and_resumes_on_any_number_of_ranks(ccgr, walkers, tmp_path):
    model, sampler = f"--model={zoo.__name__}:MoreFields", f"--sampler={__file__}:bags_and_coats"
    options = ["--frames=2-5", "--steps=4", "--lr=0.05", "--keep-every=2", "--no-score"]
    command = ["train", walkers, model, sampler, *options, "--device=cpu", "--out"]
    assert ccgr(*command, tmp_path / "one").code == 0
    (tmp_path / "two").mkdir()
    shutil.copy(kept_checkpoint(tmp_path / "one", 2), tmp_path / "two/checkpoint.pt")
    processes.ranks(2, "-m", "ccgr_data", *command, tmp_path / "two")
    one, two = (load_checkpoint(tmp_path / name).state["model"] for name in ("one", "two"))
    torch.testing.assert_close(one, two, rtol=1e-4, atol=1e-5)


def test_a_sampler_sees_each_batch_number_and_the_runs_own_data(walkers, tmp_path):
    class Noting(zoo.Base):
        def training_losses(self, output, labels, recipe, batch):
            return {"loss": self.usual_loss(output, labels), "subject": batch["subject"][0]}

    def sampler(ds, step, rng):
        return np.flatnonzero(ds.table["subject"].to_numpy() == 2 + step % 2)

    settings, filters = Settings(score=False, log_every=1), {"subjects": [2, 3]}
    train(
        zoo.recipe_for(Noting),
        tmp_path,
        walkers,
        filters=filters,
        sampler=sampler,
        settings=settings,
    )
    assert [line["subject"] for line in read_log(tmp_path)] == [2, 3, 2, 3]


def test_callbacks_get_each_line_of_the_log_and_may_add_to_it(walkers, tmp_path):
    calls = []

    def callback(step, values, model):
        calls.append((step, values["loss"], model.training))
        return {"norm": model.stem.weight.norm(), "loss": 0}

    settings = Settings(score=False, log_every=2)
    train(zoo.recipe_for(zoo.Base), tmp_path, walkers, callbacks=[callback], settings=settings)
    log = read_log(tmp_path)
    assert calls == [(line["step"], line["loss"], True) for line in log] and len(calls) == 2
    assert log[-1]["norm"] == pytest.approx(
        load_model(tmp_path, zoo.Base).stem.weight.norm().item()
    )


def test_an_unsaved_part_is_left_out_and_must_be_rebuilt_the_same(walkers, tmp_path):
    class Head(nn.Module):
        declaration = Declaration(unsaved=("backbone",))

        def __init__(self, file):
            super().__init__()
            self.backbone, self.head = nn.Linear(2816, 100, bias=False), nn.Linear(100, 4)
            self.backbone.weight = nn.Parameter(torch.load(file), requires_grad=False)

        def forward(self, clips):
            return self.head(self.backbone(clips.mean(1).flatten(1)))

    file, run = tmp_path / "backbone.pt", tmp_path / "run"
    torch.save(torch.full((100, 2816), 1e-3), file)
    train(Recipe.paper(Head, batch=(2, 2), steps=2, model_args={"file": str(file)}), run, walkers)
    assert (run / "checkpoint.pt").stat().st_size < file.stat().st_size / 50

    moved = shutil.move(file, tmp_path / "moved.pt")
    assert embed(run, tmp_path / "a.npz", model=Head, model_args={"file": str(moved)}) == 30
    torch.save(torch.full((100, 2816), 2e-3), file)
    with pytest.raises(UsageError, match="the backbone that Head builds now differs"):
        load_model(run, Head)


def test_model_args_arrive_unchanged_now_and_after_reloading(walkers, tmp_path):
    given = {"sizes": (1, [2.0, None]), "depths": {1: "a", (2, 3): True}}

    class Configured(zoo.Base):
        def __init__(self, classes, **arguments):
            super().__init__(classes)
            assert repr(arguments) == repr(given)
            arguments["depths"].clear()

    for steps in (1, 2):
        recipe = zoo.recipe_for(Configured, model_args=given, steps=steps, drops=[])
        train(recipe, tmp_path, walkers, settings=UNSCORED)
    assert load_model(tmp_path, Configured).stem.out_features == 6


def test_init_gives_a_lazy_classifier_the_new_number_of_subjects(walkers, tmp_path):
    class LazyClassifier(zoo.Base):
        def __init__(self, classes):
            super().__init__(classes)
            self.classifier = nn.LazyLinear(classes)

    recipe, first = zoo.recipe_for(LazyClassifier), tmp_path / "first"
    train(recipe, first, walkers, filters={"subjects": [1, 2]}, settings=UNSCORED)
    train(recipe, tmp_path / "second", walkers, init=first, settings=UNSCORED)
    assert load_model(tmp_path / "second", LazyClassifier).classifier.weight.shape == (3, 6)


class PlainTuple(zoo.Base):
    def forward(self, clips):
        return super().forward(clips)[::-1]


@dataclass
class Config:
    size: int = 1


class ObjectInState(zoo.Base):
    def get_extra_state(self):
        return Config()

    def set_extra_state(self, state):
        pass


class GrowsABuffer(zoo.Base):
    def mix(self, frames):
        self.register_buffer("late", torch.zeros(1))
        return frames


class UnsavedButTrained(zoo.Base):
    declaration = Declaration(unsaved=("stem",))


class UnknownMetric(zoo.Base):
    declaration = Declaration(metric="manhattan")


class NoPooling(zoo.Base):
    def test_embeddings(self, clips):
        return self.features(clips).flatten(1)


class IgnoresLengths(zoo.Base):
    declaration = Declaration(handles_padding=True)


class GathersNothingKnown(zoo.Base):
    declaration = Declaration(gathered=("features",))


class Plateau(zoo.Base):
    def configure_optimizer(self, recipe):
        optimizer = torch.optim.Adam(self.parameters())
        return optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)


class LossForEachSample(zoo.Base):
    def training_losses(self, output, labels):
        return {"sizes": output.embeddings.norm(dim=1)}


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (PlainTuple, r"or Output\(embeddings, logits\) .* it returned a tuple"),
        (ObjectInState, "NumPy arrays and plain values; got .*Config"),
        (GrowsABuffer, 'Unexpected key.* "late"'),
        (UnsavedButTrained, "stem is declared unsaved, but training has changed it"),
        (UnknownMetric, "Unknown metric 'manhattan'"),
        (NoPooling, "must have one shape"),
        (IgnoresLengths, "needs an argument named `lengths`"),
        (GathersNothingKnown, "declares 'features' gathered, but its output has no such field"),
        (Plateau, "ReduceLROnPlateau cannot be used"),
        (LossForEachSample, r"one number each; got \(4,\) for 'sizes'"),
    ],
)
def test_what_would_fail_at_the_end_fails_before_the_first_step(
    network, message, walkers, tmp_path
):
    with pytest.raises(UsageError, match=message):
        train(zoo.recipe_for(network, steps=10**6), tmp_path / "run", walkers)
    assert not (tmp_path / "run").exists()


def test_derived_modalities_train(walkers, tmp_path):
    class OnFeatures(zoo.Base):
        def features(self, clips):
            assert clips.dtype == torch.float16
            return self.stem(clips.float())

    root = shutil.copytree(walkers, tmp_path / "store")
    derive(
        root,
        "negative",
        lambda sample: 255 - sample["silhouette"],
        inputs="silhouette",
        picture=True,
    )
    derive(root, "rows", lambda sample: sample["silhouette"][..., 0].half() / 255, inputs="sil")
    recipes = [tiny(modality="negative", steps=1), zoo.recipe_for(OnFeatures, modality="rows")]
    for recipe in recipes:
        assert train(recipe, tmp_path / recipe.modality, root).sequences == 30
        # Another dataset has no store to derive in, so its samples bring the modality.
        model = load_model(tmp_path / recipe.modality, recipe.network())
        samples = list(CCGR(root, modality=["silhouette", recipe.modality], split="test"))
        embed_model(model, samples, tmp_path / "list.npz")
        expected = load_embeddings(tmp_path / recipe.modality).embeddings
        assert load_embeddings(tmp_path / "list.npz").embeddings == pytest.approx(expected)
    with pytest.raises(UsageError, match=r"derived picture of that form; rows is float16"):
        train(tiny(modality="rows"), tmp_path / "refused", root)


def test_a_run_says_how_many_sequences_are_resampled(ccgr, walkers, tmp_path):
    options = ["--model=tests.training.mine:Mine", "--modality=silhouette,pose", "--batch=2x2"]
    result = ccgr("train", walkers, *options, "--steps=1", "--no-score", "--out", tmp_path)
    assert f"In {len(CCGR(walkers))} sequences the modalities differ in length" in result.err
