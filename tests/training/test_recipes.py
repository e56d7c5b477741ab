from pathlib import Path

import pytest
import torch

from ccgr_data import UsageError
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
    assert (own.steps, own.for_store(mini=True).steps) == (240_000, 80_000)
    assert (like.slack, like.optimizer, like.logit_scale) == (10, "adam", 1)


def test_dependent_values_follow_a_change_unless_given():
    assert Recipe.paper(steps=240).drops == (100, 140, 170)
    assert Recipe.paper(steps=240, drops=[7]).drops == (7,)
    assert Recipe.paper(steps=1).drops == ()
    assert Recipe.paper(optimizer="adam").rate == 1e-4
    assert Recipe.paper(optimizer="adam", rate=0.5).rate == 0.5
    assert Recipe.paper("gaitgraph", optimizer="adam").rate == 0.01
    assert Recipe.paper("gaitpart", ordered=False).slack == 0


def test_the_rate_drops_tenfold():
    recipe = Recipe.paper(steps=240)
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
    assert rate_factor(Recipe.paper(schedule="constant"), 200_000) == 1
