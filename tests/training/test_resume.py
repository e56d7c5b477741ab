"""Longer runs, runs from a checkpoint, validation and the history of checkpoints."""

import shutil

import pytest
import torch

from ccgr_data import CCGR, UsageError
from ccgr_data.evaluation import load_embeddings
from ccgr_data.training import Settings, Trainer, embedding, load_model, read_log, train, validation
from ccgr_data.training.run.checkpoint import load_checkpoint
from tests import processes
from tests.training.helpers import TINY, make_store, tiny

UNSCORED = Settings(device="cpu", score=False)
# So low that a step changes no weight by more than rounding.
STILL = {"steps": 1, "rate": 1e-12}


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    """Six subjects to train or validate on, and two to test."""
    cells = [f"{walk}/{view}" for walk in ("NM1", "BG") for view in ("L1-000", "L1-090")]
    keys = [f"{subject:04d}/{cell}" for subject in (1, 2, 3, 4, 5, 10, 601, 602) for cell in cells]
    return make_store(tmp_path_factory.mktemp("crowd"), keys)


def test_a_run_takes_more_steps_and_says_what_that_does_to_its_rate(ccgr, walkers, tmp_path):
    command = ["train", walkers, *TINY, "--log-every=1", "--out", tmp_path]
    ccgr(*command, "--steps=12")
    result = ccgr(*command, "--steps=24")
    assert "drops at 10,14,17 instead of 5,7,8, so the next step's rate is 0.01, not" in result.err
    assert [line["step"] for line in read_log(tmp_path)] == list(range(1, 25))
    assert read_log(tmp_path)[12]["rate"] == pytest.approx(0.01)
    assert load_checkpoint(tmp_path / "checkpoints/step-000012.pt").state["step"] == 12
    assert load_embeddings(tmp_path / "embeddings.npz").provenance.step == 24
    assert "steps was 24, now 12" in ccgr(*command, "--steps=12").err


def test_repeating_a_finished_run_does_no_work_until_the_test_set_changes(
    crowd, tmp_path, monkeypatch
):
    shutil.copytree(crowd.parent, tmp_path / "data")
    root, run = tmp_path / "data/store", tmp_path / "run"
    report = train(tiny(steps=1), run, root)
    times = {path: path.stat().st_mtime_ns for path in run.glob("[a-z]*")}
    with monkeypatch.context() as patch:
        patch.delattr(Trainer, "step")
        patch.delattr(embedding, "embed_samples")
        assert train(tiny(steps=1), run, root).to_dict() == report.to_dict()
    assert times == {path: path.stat().st_mtime_ns for path in run.glob("[a-z]*")}
    make_store(tmp_path / "data", ["0603/BG/L1-000"])
    assert train(tiny(steps=1), run, root).sequences == report.sequences + 1


@pytest.mark.parametrize("subjects", [[1, 2, 3], [1, 2, 4], [4, 5]])
def test_init_keeps_the_classifier_only_for_the_same_subjects(crowd, tmp_path, subjects):
    first, second = tmp_path / "first", tmp_path / "second"
    train(tiny(steps=2), first, crowd, filters={"subjects": [1, 2, 3]}, settings=UNSCORED)
    options = {"filters": {"subjects": subjects}, "init": first, "settings": UNSCORED}
    train(tiny(seed=1, **STILL), second, crowd, **options)
    old, new = load_model(first), load_model(second)
    torch.testing.assert_close(new.head.weight, old.head.weight)
    kept = torch.allclose(*(model.neck.classifier.weight[..., :2] for model in (old, new)))
    assert kept == (subjects == [1, 2, 3])
    assert set(load_checkpoint(second).seen.real) == {f"ccgr:000{s}" for s in (1, 2, 3, *subjects)}

    moved = {"init": first.rename(tmp_path / "moved")}
    train(tiny(seed=1, **STILL), second, crowd, **options | moved)
    train(tiny(seed=1, **STILL | {"steps": 2}), second, crowd, **options)
    assert load_checkpoint(second).state["step"] == 2


def test_init_from_another_network_names_the_first_misfit(crowd, tmp_path):
    train(tiny(steps=1), tmp_path / "first", crowd, settings=UNSCORED)
    with pytest.raises(UsageError, match=r"does not fit GaitBase. size mismatch for stem.0.weight"):
        train(tiny(width=1 / 8), tmp_path / "second", crowd, init=tmp_path / "first")


def test_validation_keeps_the_best_checkpoint_and_sees_only_its_own_subjects(
    ccgr, crowd, tmp_path, monkeypatch
):
    trained, validated, step, validate = set(), set(), Trainer.step, validation.validate

    def noting_step(trainer, batch):
        trained.update(batch["subject"].tolist())
        return step(trainer, batch)

    def noting_validate(model, ds, *others):
        validated.update(ds.subjects)
        return validate(model, ds, *others)

    monkeypatch.setattr(Trainer, "step", noting_step)
    monkeypatch.setattr(validation, "validate", noting_validate)
    options = ["--steps=12", "--validate=3", "--validate-every=2", "--keep-every=2"]
    assert ccgr("train", crowd, *TINY, *options, "--out", tmp_path).code == 0
    assert len(validated) == 3 and trained == set(CCGR(crowd).subjects) - validated

    scores = {line["step"]: line["validation_map"] for line in read_log(tmp_path)}
    best = max(scores, key=lambda step: (scores[step], step))
    assert list(scores) == [2, 4, 6, 8, 10, 12] and len(set(scores.values())) > 1
    ccgr("embed", tmp_path / f"checkpoints/step-{best:06d}.pt", "--out", tmp_path / "kept.npz")
    scored, kept = (load_embeddings(tmp_path / f"{name}.npz") for name in ("embeddings", "kept"))
    assert scored.provenance.step == best and (scored.embeddings == kept.embeddings).all()


def test_validating_does_not_change_what_is_learnt(crowd, tmp_path):
    for every in (1, 100):
        settings = Settings(device="cpu", log_every=1, validate_every=every, score=False)
        train(tiny(steps=4), tmp_path / str(every), crowd, validate=2, settings=settings)
    often, once = ([line["loss"] for line in read_log(tmp_path / n)] for n in ("1", "100"))
    assert often == once


def test_the_recipe_alone_decides_when_to_validate(crowd, tmp_path):
    train(tiny("geinet", steps=250), tmp_path, crowd, validate=2, settings=UNSCORED)
    validated = [line["step"] for line in read_log(tmp_path) if "validation_map" in line]
    assert validated == [100, 200, 250]
    run = load_checkpoint(tmp_path).run.replace(recipe={"steps": 80_000})
    assert [s for s in range(1, 9000) if validation.is_due(run, s)] == [4000, 8000]


def test_two_ranks_validate_as_one_does(ccgr, crowd, tmp_path):
    command = ["train", crowd, *TINY, "--model=gaitset", "--steps=2", "--validate=3", "--no-score"]
    processes.ranks(2, "-m", "ccgr_data", *command, "--out", tmp_path / "two")
    ccgr(*command, "--out", tmp_path / "one")
    one, two = (read_log(tmp_path / name)[-1]["validation_map"] for name in ("one", "two"))
    assert one == pytest.approx(two)


def test_validation_never_takes_subjects_of_the_test_split_or_that_init_has_seen(crowd, tmp_path):
    first, options = tmp_path / "first", {"filters": {"split": "all"}, "settings": UNSCORED}
    train(tiny(steps=1), first, crowd, filters={"subjects": "1-4"}, settings=UNSCORED)
    train(tiny(steps=1), tmp_path / "on", crowd, init=first, validate=2, **options)
    assert load_checkpoint(tmp_path / "on").run.validation_subjects == ("ccgr:0005", "ccgr:0010")
    with pytest.raises(UsageError, match=r"got 3, and the selection has 2 .* not seen"):
        train(tiny(steps=1), tmp_path / "more", crowd, init=first, validate=3, **options)
