import json
import pickle
from pathlib import Path

import pytest
import torch

from ccgr_data import UsageError
from ccgr_data.datasets import DATASETS
from ccgr_data.training.models.registry import BUILT_IN
from ccgr_data.training.optim import rate_factor
from ccgr_data.training.recipe import Recipe

SGD = ("sgd", 0.1, 5e-4, 240_000, (100_000, 140_000, 170_000))
MINI_SGD = ("sgd", 0.1, 5e-4, 80_000, (30_000, 55_000, 65_000))
ADAM = ("adam", 1e-4, 0, 320_000, (200_000,))
MINI_ADAM = ("adam", 1e-4, 0, 80_000, (50_000,))


@pytest.mark.parametrize(
    ("model", "clip", "full", "mini"),
    [
        ("GaitBase", ((20, 40), False, 0), SGD, MINI_SGD),
        ("DeepGaitV2", ((30, 30), True, 4), SGD, MINI_SGD),
        ("GaitSet", ((30, 30), False, 0), ADAM, MINI_SGD),
        ("GaitPart", ((30, 30), True, 10), ADAM, MINI_SGD),
        ("GaitGL", ((30, 30), True, 0), ADAM, MINI_SGD),
        ("GEINet", ((30, 30), False, 0), ADAM, MINI_ADAM),
        ("CSTL", ((30, 30), True, 0), ADAM, MINI_ADAM),
    ],
)
def test_defaults_are_the_authors(model, clip, full, mini):
    for is_mini, expected in ((False, full), (True, mini)):
        recipe = Recipe.paper(model, mini=is_mini)
        assert (recipe.frames, recipe.ordered, recipe.slack) == clip
        assert (recipe.optimizer, recipe.rate, recipe.decay, recipe.steps, recipe.drops) == expected
        assert recipe.batch == (8, 16)
        assert recipe.augment == (is_mini and model in ("GaitBase", "DeepGaitV2"))


def test_a_model_of_ones_own_gets_ordered_frames_and_unscaled_logits():
    own, like = Recipe.paper(torch.nn.Linear), Recipe.paper(torch.nn.Linear, like="gaitpart")
    assert (own.ordered, own.optimizer, own.logit_scale) == (True, "sgd", 1)
    assert [own.for_store(mini=mini).steps for mini in (False, True)] == [240_000, 80_000]
    assert (like.slack, like.for_dataset("ccgr").optimizer, like.logit_scale) == (10, "adam", 1)


SHALLOW, DEEP = (1, 1, 1, 1), (1, 4, 4, 1)


@pytest.mark.parametrize(
    ("model", "dataset", "batch", "frames", "depths", "augmentation", "thousands"),
    [
        ("gaitbase", "casia-b", (8, 16), (30, 30), None, "erase", (20, 40, 50, 60)),
        ("gaitbase", "ccpg", (8, 16), (30, 30), None, False, (20, 40, 50, 60)),
        ("gaitbase", "gait3d", (32, 4), (10, 50), None, "warp", (20, 40, 50, 60)),
        ("gaitbase", "ou-mvlp", (32, 8), (30, 30), None, False, (60, 80, 100, 120)),
        ("gaitbase", "grew", (32, 4), (20, 40), None, "warp", (80, 120, 150, 180)),
        ("deepgaitv2", "casia-b", (8, 16), (30, 30), SHALLOW, "warp", (20, 40, 50, 60)),
        ("deepgaitv2", "ccpg", (8, 16), (30, 30), SHALLOW, "warp", (20, 40, 50, 60)),
        ("deepgaitv2", "sustech1k", (8, 8), (10, 10), SHALLOW, "warp", (20, 30, 40, 50)),
        ("deepgaitv2", "gait3d", (32, 4), (30, 30), DEEP, "warp", (20, 40, 50, 60)),
        ("deepgaitv2", "ou-mvlp", (32, 8), (30, 30), SHALLOW, "warp", (60, 80, 100, 120)),
        ("deepgaitv2", "grew", (32, 4), (30, 30), DEEP, "warp", (80, 120, 150, 180)),
    ],
)
def test_other_datasets_have_opengaits_recipes(
    model, dataset, batch, frames, depths, augmentation, thousands
):
    recipe = Recipe.paper(model, dataset=dataset)
    assert recipe == Recipe.paper(model).for_dataset(dataset)
    assert (recipe.batch, recipe.frames, recipe.model_args.get("depths")) == (batch, frames, depths)
    assert (recipe.augment and recipe.augmentation) == augmentation
    assert (*recipe.drops, recipe.steps) == tuple(1000 * steps for steps in thousands)
    assert (recipe.ordered, recipe.slack) == ((True, 4) if depths else (False, 0))
    assert (recipe.optimizer, recipe.rate, recipe.decay, recipe.warmup) == ("sgd", 0.1, 5e-4, 0)
    assert (recipe.margin, recipe.logit_scale) == (0.2, 16)


@pytest.mark.parametrize(
    ("model", "dataset", "expected", "source"),
    [
        ("gaitset", "gait3d", ("sgd", (32, 4), 60_000, 3), "and the schedule of Gait3D"),
        ("gaitbase", "sustech1k", ("sgd", (8, 8), 50_000, 3), "and the schedule of SUSTech1K"),
        ("geinet", "grew", ("adam", (32, 4), 180_000, 3), "and the schedule of GREW"),
        ("gaitgraph", "ou-mvlp", ("adam", (32, 8), 120_000, 0), "and the schedule of OU-MVLP"),
        (torch.nn.Linear, "ccpg", ("sgd", (8, 16), 60_000, 3), "and the schedule of CCPG"),
        ("biggergait", "ccpg", ("sgd", (8, 4), 30_000, 2), "it declares its own batch"),
        (
            "gaitset",
            "our lab",
            ("sgd", (8, 16), 80_000, 3),
            "Mini, since none is known for our lab",
        ),
    ],
)
def test_other_models_take_the_datasets_batch_and_schedule(model, dataset, expected, source):
    recipe = Recipe.paper(model, dataset=dataset)
    assert (recipe.optimizer, recipe.batch, recipe.steps, len(recipe.drops)) == expected
    assert source in recipe.source


def test_a_borrowed_recipe_leaves_out_the_baselines_arguments():
    recipe = Recipe.paper(torch.nn.Linear, like="deepgaitv2", dataset="sustech1k")
    assert (recipe.frames, recipe.model_args) == ((10, 10), {})


@pytest.mark.parametrize("model", [*BUILT_IN, torch.nn.Linear])
def test_a_recipe_never_shows_a_value_that_its_run_will_not_use(model):
    recipe = Recipe.paper(model, seed=3)
    shown = recipe.model_dump()
    assert shown["seed"] == 3 and json.loads(recipe.model_dump_json()).keys() == shown.keys()
    for dataset in (*DATASETS, "our lab"):
        used = recipe.for_dataset(dataset)
        assert shown == {name: getattr(used, name) for name in shown}
    for name in Recipe.model_fields.keys() - dict(recipe).keys():
        assert f" {name}=" not in repr(recipe)
        with pytest.raises(UsageError, match=f"{name} depends on the dataset"):
            getattr(recipe, name)


def test_a_recipe_keeps_the_dataset_that_it_was_given_and_survives_pickling():
    assert Recipe.paper(dataset="GREW").for_dataset("ccpg").steps == 180_000
    assert pickle.loads(pickle.dumps(Recipe.paper())).for_dataset("ccpg").steps == 60_000


def test_only_erasing_adds_to_the_values_that_a_runs_digest_covers():
    assert "augmentation" not in Recipe.paper(mini=True).model_dump()
    erasing = Recipe.paper(mini=False, augmentation="erase")
    assert erasing.augment and Recipe(**erasing.model_dump()).augmentation == "erase"
    assert "augmentation" not in erasing.model_copy(update={"augment": False}).model_dump()


def test_dependent_values_follow_a_change_unless_given():
    assert Recipe.paper(steps=240, mini=False).drops == (100, 140, 170)
    assert Recipe.paper(steps=240, drops=[7]).drops == (7,)
    assert Recipe.paper(steps=1).drops == ()
    assert Recipe.paper(optimizer="adam").rate == 1e-4
    assert Recipe.paper(optimizer="adam", rate=0.5).rate == 0.5
    assert Recipe.paper("gaitgraph", optimizer="adam").rate == 0.01
    assert Recipe.paper("gaitpart", ordered=False).slack == 0


def test_the_rate_drops_tenfold():
    recipe = Recipe.paper(steps=240, mini=False)
    rates = [recipe.rate * rate_factor(recipe, step) for step in (0, 99, 100, 140, 239)]
    assert rates == pytest.approx([0.1, 0.1, 0.01, 0.001, 0.0001])


def test_one_cycle_follows_torchs():
    recipe = Recipe.paper("gaitgraph", steps=1000)
    optimizer = torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=1000)
    for step in range(999):
        assert recipe.rate * rate_factor(recipe, step) == pytest.approx(
            schedule.get_last_lr()[0], abs=1e-4
        )
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "gaitbse"}, "Choose from: gaitbase"),
        ({"modality": "pose"}, "gaitbase takes silhouette or parsing; got pose"),
        ({"model": "gaitgraph", "modality": "parsing"}, "gaitgraph takes pose"),
        ({"modality": "rgb"}, "got rgb"),
        ({"modality": ["sil", "par"]}, "got silhouette,parsing"),
        ({"model": torch.nn.Linear(1, 1)}, "Give the class Linear and not an instance"),
        ({"model": dict}, "an nn.Module class"),
        ({"like": "mine"}, "Unknown model for like"),
        ({"model_args": {"layer": torch.nn.ReLU()}}, "numbers, text, None.* got a ReLU"),
        ({"model_args": {"sizes": [{1: Path("a")}]}}, "numbers, text, None.* got a .*Path"),
        ({"lr": 1, "rate": 2}, "lr is another spelling of rate"),
        ({"schedule": "cosine", "milestones": [5]}, "The cosine schedule has no drops"),
        ({"frames": (40, 20)}, "fewest to most"),
        ({"batch": (1, 16)}, "batch: .*2; got 1"),
        ({"dataset": "ccpg", "mini": True}, "Give only one"),
        ({"augmentation": "blur"}, "augmentation: .*got 'blur'"),
        ({"augmentation": "erase", "augment": False}, "augment is off"),
        ({"model": "deepgaitv2", "model_args": 4}, "model_args: "),
        ({"steps": 0}, "steps: .*got 0"),
        ({"rate": float("inf")}, "rate: "),
        ({"widht": 0.5}, "widht: "),
    ],
)
def test_a_bad_recipe_names_its_fault(changes, message):
    with pytest.raises(UsageError, match=message):
        Recipe.paper(**changes)


def test_pytorchs_spellings_are_accepted():
    recipe = Recipe.paper(optimizer="adam", lr=0.5, weight_decay=0.25, milestones=[3])
    assert (recipe.rate, recipe.decay, recipe.drops) == (0.5, 0.25, (3,))


@pytest.mark.parametrize("mini", [False, True])
def test_a_copys_changes_hold_on_either_store(mini):
    copy = Recipe.paper(torch.nn.Linear).model_copy(update={"seed": 7, "rate": 0.001})
    chosen = copy.for_store(mini=mini)
    assert (chosen.seed, chosen.rate, chosen.steps) == (7, 0.001, 80_000 if mini else 240_000)
    with pytest.raises(UsageError, match="sede"):
        copy.model_copy(update={"sede": 7})


def test_warmup_and_cosine_follow_torchs():
    recipe = Recipe.paper(steps=50, schedule="cosine", warmup=10)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
    assert [rate_factor(recipe, step) for step in (0, 4, 9)] == pytest.approx([0.1, 0.5, 1])
    for step in range(10, 50):
        assert rate_factor(recipe, step) == pytest.approx(cosine.get_last_lr()[0])
        optimizer.step()
        cosine.step()
    assert rate_factor(Recipe.paper(schedule="constant", mini=False), 200_000) == 1
