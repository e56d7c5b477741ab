"""A score always belongs to the code, recipe, data and step that it names."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from ccgr_data import CCGR, UsageError
from ccgr_data.evaluation import load_embeddings, load_report
from ccgr_data.ingest import ingest
from ccgr_data.studies import compare
from ccgr_data.training import Settings, embed, read_log, train
from ccgr_data.training.run.checkpoint import load_checkpoint
from ccgr_data.training.run.folder import kept_checkpoint
from tests import processes, trees
from tests.training import zoo
from tests.training.helpers import edit, make_store

CELLS = ["NM1/L1-000", "NM1/L1-090", "BG/L1-000", "BG/L1-090"]
KEYS = [f"{subject:04d}/{cell}" for subject in (1, 2, 3, 4, 601, 602) for cell in CELLS]
SMALL = ["--batch=2x2", "--frames=3", "--steps=4", "--device=cpu"]
RECIPE = zoo.recipe_for(zoo.Base)

MODEL = """
from torch import nn
from pooling import pool

class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, 4)

    def forward(self, clips):
        return self.head(pool(clips).mean(2))
"""
POOLING = "def pool(clips):\n    return clips.amax(1)\n"


@pytest.fixture
def store(tmp_path):
    return make_store(tmp_path / "data", KEYS)


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    (folder / "mine.py").write_text(MODEL)
    (folder / "pooling.py").write_text(POOLING)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return folder


def summary(run):
    return json.loads((Path(run) / "run.json").read_text())


def weights(run):
    return load_checkpoint(run / "checkpoint.pt").state["model"]


@pytest.mark.parametrize(
    ("file", "old", "new", "change"),
    [
        ("mine.py", "mean(2)", "amax(2)", "has changed in mine.py"),
        ("pooling.py", "amax", "amin", "gives another embedding"),
    ],
)
def test_edited_code_stops_the_run_and_is_named(ccgr, store, project, file, old, new, change):
    command = ["train", store, *SMALL, "--model=mine.py:Mine", "--out=run"]
    embedding = ["embed", "run", "--model=mine.py:Mine", "--out=a.npz"]
    assert ccgr(*command).code == 0
    first, before = summary("run"), np.array(load_embeddings("run").embeddings)

    edit(file, old, new)
    for result in (ccgr(*command), ccgr(*command, "--steps=8"), ccgr(*embedding)):
        assert result.code == 2 and f"the model {change}" in result.err
    assert ccgr(*embedding, "--model=run/source/mine.py:Mine").code == 0
    assert (load_embeddings("a.npz").embeddings == before).all()
    assert ccgr(*embedding, "--code-changed").code == 0
    assert load_embeddings("a.npz").provenance.digest != first["digest"] == summary("run")["digest"]

    assert ccgr(*command, "--code-changed").code == ccgr(*command).code == 0
    [(step, recorded)] = summary("run")["code_changes"]
    assert step == 4 and change in recorded
    assert load_report("run").provenance.digest == summary("run")["digest"] != first["digest"]
    assert (load_embeddings("run").embeddings != before).any()
    assert new in Path("run/source", file).read_text()
    assert old in Path("run/source-until-step-4", file).read_text()


def test_comments_formatting_and_a_new_file_name_do_not_count(ccgr, store, project):
    ccgr("train", store, *SMALL, "--model=mine.py:Mine", "--out=run")
    digest = summary("run")["digest"]
    edit(
        "mine.py",
        "    def forward(self, clips):",
        '    def forward(\n self, clips):\n        "Doc."',
    )
    edit("pooling.py", "clips.amax(1)", "(clips.amax( 1 ))  # over time")
    Path("mine.py").rename("renamed.py")
    result = ccgr("train", store, *SMALL, "--model=renamed.py:Mine", "--out=run")
    assert "already trained" in result.err and summary("run")["digest"] == digest


def test_only_runs_of_the_same_code_are_seeds_of_one_experiment(ccgr, store, project):
    Path("v2.py").write_text(MODEL.replace("mean(2)", "amax(2)"))
    for name, file, seed in (("a", "mine", 0), ("b", "mine", 1), ("c", "v2", 2)):
        ccgr("train", store, *SMALL, f"--model={file}.py:Mine", f"--seed={seed}", f"--out={name}")
    assert len(compare(["a", "b"]).entries) == 1
    assert len(compare(["a", "b", "c"]).entries) == 2


SCRIPT = """
import sys
from torch import nn
from ccgr_data import UsageError
from ccgr_data.training import Recipe, Settings, train
POWER, SECRET = 1, "hush-hush"

class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, 4)

    def forward(self, clips):
        return self.head(clips.mean((1, 3)) ** POWER)

if __name__ == "__main__":
    settings = Settings(device="cpu", loader={"storage_options": {"secret": SECRET}})
    for steps in (2, 3):
        recipe = Recipe.paper(Mine, batch=(2, 2), frames=3, steps=steps)
        train(recipe, "run", sys.argv[1], settings=settings)
    POWER = 2
    try:
        train(recipe, "run", sys.argv[1], settings=settings)
    except UsageError as error:
        print(error)
"""


def test_a_script_counts_by_what_its_model_refers_to(ccgr, store, project):
    Path("job.py").write_text(SCRIPT)
    out = processes.python("job.py", store, "--secret=hush-hush")
    assert "the model gives another embedding and loss" in out
    assert ccgr("embed", "run", "--model=job.py:Mine", "--out=a.npz").code == 0
    edit("job.py", "** POWER", "** POWER * 1")
    assert "changed in Mine" in ccgr("embed", "run", "--model=job.py:Mine", "--out=a.npz").err
    first, second = summary("run")["jobs"]
    assert first["command"] == "job.py"
    assert (second["first_step"], second["precision"], second["ranks"]) == (3, "float32", 1)
    assert first["versions"]["torch"] == torch.__version__ and first["device"] == "cpu"
    assert not any(b"hush" in path.read_bytes() for path in Path("run").rglob("*.*"))


def scaled(sample, factor):
    return sample | {"silhouette": sample["silhouette"] // factor}


def test_a_test_transform_is_part_of_the_score(store, tmp_path):
    run, found = tmp_path / "run", []
    for transform in (None, partial(scaled, factor=2), partial(scaled, factor=3)):
        settings = Settings(device="cpu", test_transform=transform)
        report = train(RECIPE, run, store, settings=settings)
        assert report.provenance.digest == summary(run)["digest"]
        found.append(load_embeddings(run).embeddings.tobytes())
    assert len(set(found)) == 3

    with pytest.raises(UsageError, match="test_transform"):
        embed(run, tmp_path / "a.npz", model=zoo.Base)
    with pytest.raises(UsageError, match="the test_transform was partial, now not given"):
        train(RECIPE, run, store)
    embed(run, tmp_path / "a.npz", model=zoo.Base, settings=settings)
    assert load_embeddings(tmp_path / "a.npz").provenance.digest == summary(run)["digest"]


def test_another_training_transform_or_sampler_is_another_run(store, tmp_path):
    def attempt(factor, rows):
        settings = Settings(score=False, loader={"transform": lambda s: scaled(s, factor)})
        train(RECIPE, tmp_path / "run", store, sampler=lambda *_: rows, settings=settings)

    attempt(2, [0, 1, 4, 5])
    attempt(2, [0, 1, 4, 5])
    with pytest.raises(UsageError, match="the transform gives other results"):
        attempt(3, [0, 1, 4, 5])
    with pytest.raises(UsageError, match="the sampler gives other results"):
        attempt(2, [0, 1, 4, 6])


def test_an_earlier_steps_score_is_never_shown_as_current(ccgr, store, project):
    command = ["train", store, *SMALL, "--model=mine.py:Mine", "--out=run"]
    ccgr(*command)
    ccgr(*command, "--steps=40", "--no-score")
    for result in (ccgr("evaluate", "run"), ccgr("compare", "run")):
        assert "of step 4, and the run is now at step 40" in " ".join(
            (result.err + result.out).split()
        )
    assert ccgr(*command, "--steps=40").code == 0 and load_report("run").provenance.step == 40


def test_files_that_were_put_in_the_runs_place_are_made_again(ccgr, store, project):
    command = ["train", store, *SMALL, "--model=mine.py:Mine", "--out=run", "--json"]
    own = json.loads(ccgr(*command).out)
    assert ccgr("evaluate", "run", "--views=L1-000", "--out=run").code == 0
    assert json.loads(ccgr(*command).out) == own
    ccgr("embed", "run", "--model=mine.py:Mine", "--covariates=NM", "--out=run/embeddings.npz")
    assert json.loads(ccgr(*command).out) == own


def test_replaced_data_of_the_same_lengths_stops_the_run(store, tmp_path):
    train(RECIPE, tmp_path / "run", store)
    frames = CCGR(store)[KEYS[0]]["silhouette"].numpy()
    trees.put(tmp_path / "new", KEYS[0], "silhouette", 255 - frames)
    ingest([tmp_path / "new"], store, replace=True)
    with pytest.raises(UsageError, match=r"a run on other data: .* some have changed"):
        train(RECIPE, tmp_path / "run", store)


@pytest.mark.parametrize("change", ["more", "codec"])
def test_a_run_resumes_on_its_own_sequences(store, tmp_path, change):
    options = {"validate": 2, "settings": Settings(keep_every=2, validate_every=2)}
    train(RECIPE, unbroken := tmp_path / "unbroken", store, **options)
    (run := tmp_path / "run").mkdir()
    shutil.copy(kept_checkpoint(unbroken, 2), run / "checkpoint.pt")
    if change == "more":
        make_store(store.parent, [f"{s:04d}/CL/L1-000" for s in (1, 2, 3, 4, 5, 6, 7)])
    else:
        store = make_store(tmp_path / "other", KEYS, codec="zstd")
    train(RECIPE, run, store, **options)
    torch.testing.assert_close(weights(run), weights(unbroken), rtol=0, atol=0)
    assert read_log(run)[-1]["validation_map"] == read_log(unbroken)[-1]["validation_map"]
    assert summary(run)["digest"] == summary(unbroken)["digest"]


def test_a_killed_runs_best_checkpoint_is_never_scored_for_another_recipe(store, tmp_path):
    def kill(step, values, model):
        raise KeyboardInterrupt

    run, options = tmp_path / "run", {"validate": 2, "settings": Settings(validate_every=1)}
    with pytest.raises(KeyboardInterrupt):
        train(RECIPE, run, store, callbacks=[kill], **options)
    (run / "checkpoint.pt").unlink()  # as if killed between the two saves
    other = zoo.recipe_for(zoo.Base, seed=1)
    with pytest.raises(UsageError, match="seed was 0, now 1"):
        train(other, run, store, **options)

    train(other, tmp_path / "other", store, **options)  # the state that 0.2.0 could leave
    shutil.copy(run / "best.pt", tmp_path / "other")
    assert train(other, tmp_path / "other", store, **options).provenance.recipe["seed"] == 1


def test_a_nan_gradient_under_a_finite_loss_is_never_saved(store, tmp_path):
    class Kink(zoo.OddTerms):
        def training_losses(self, output, labels):
            self.seen += 1
            kink = (output.embeddings * 0).sum().sqrt() if self.seen == 3 else 0
            return self.usual_loss(output, labels) + kink

    with pytest.raises(UsageError, match=r"stem.weight is no longer finite"):
        train(zoo.recipe_for(Kink), tmp_path / "run", store, settings=Settings(save_every=1))
    assert load_checkpoint(tmp_path / "run").state["step"] == 2


def test_a_moved_store_is_found_through_the_environment(ccgr, store, project, monkeypatch):
    ccgr("train", store, *SMALL, "--model=mine.py:Mine", "--out=run")
    monkeypatch.setenv("CCGR_ROOT", str(store.rename(store.with_name("moved"))))
    assert ccgr("embed", "run", "--model=mine.py:Mine", "--out=a.npz").code == 0
    assert ccgr("show", "run", "--out=worst.png").code == 0
