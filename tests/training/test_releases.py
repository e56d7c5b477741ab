"""Whole run folders of each release. Never regenerate them.

Each archive in releases/ has a store of synthetic rectangles, and what that release's `ccgr train`
made of it with the options below: a narrow GaitBase in base/, and from 0.2.0, mine.py's model in
mine/.
"""

import json
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

from ccgr_data import CCGR
from ccgr_data.evaluation import load_embeddings, load_report
from ccgr_data.ingest import ingest
from ccgr_data.studies import compare
from ccgr_data.training import load_model, read_log
from ccgr_data.training.run.checkpoint import load_checkpoint
from tests import trees
from tests.training.helpers import edit, make_store

TRAIN = ["train", "store", "--batch=2x2", "--frames=3", "--log-every=1", "--device=cpu"]
MINE = "--model=mine.py:Mine"
OPTIONS = {
    "base": ["--steps=2", "--width=0.0078125"],
    "mine": ["--steps=4", MINE, "--validate=2", "--validate-every=2", "--keep-every=2"],
}
RUNS = [("0.1.0", "base"), *((r, run) for r in ("0.2.0", "0.3.0") for run in OPTIONS)]
with_a_users_model = pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])


@pytest.fixture(autouse=True)
def unpacked(release, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("releases") / f"{release}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def command(run, *more):
    return [*TRAIN, *OPTIONS[run], f"--out={run}", *more]


def embeddings(path):
    return np.array(load_embeddings(path).embeddings)


def rewind(run):
    """As if the job had been killed after step 2."""
    Path(run).rename("unbroken")
    Path(run).mkdir()
    shutil.copy("unbroken/checkpoints/step-000002.pt", Path(run, "checkpoint.pt"))


@pytest.mark.parametrize(("release", "run"), RUNS)
def test_a_run_opens_embeds_repeats_and_grows(ccgr, release, run):
    saved, model = embeddings(run), [MINE] * (run == "mine")
    digest = json.loads(Path(run, "run.json").read_text()).get("digest")
    assert load_checkpoint(run).run.digest == digest
    assert ccgr("embed", run, *model, "--root=store", "--out=a.npz", "--device=cpu").code == 0
    assert embeddings("a.npz") == pytest.approx(saved, rel=1e-3, abs=1e-5)
    assert load_embeddings("a.npz").provenance.trained_on[0] == "ccgr:0001"

    assert "already trained" in ccgr(*command(run)).err
    assert embeddings(run) == pytest.approx(saved, rel=1e-3, abs=1e-5)
    assert load_report(run).provenance.digest == (digest or load_checkpoint(run).run.digest)

    assert ccgr(*command(run, "--steps=6", "--no-score")).code == 0
    assert [line["step"] for line in read_log(run)] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_a_run_is_compared_with_a_new_seed(ccgr, release):
    if release == "0.1.0":  # it did not save each probe's result
        assert "ccgr evaluate" in ccgr("compare", "base").err
        assert ccgr("evaluate", "base", "--out=base").code == 0
    assert ccgr(*command("base", "--seed=1", "--out=new")).code == 0
    # Before 0.3.0, a run did not record its data's contents.
    assert len(compare(["base", "new"]).entries) == (1 if release == "0.3.0" else 2)
    ccgr(*command("base"))
    assert len(compare(["base", "new"]).entries) == 1


@with_a_users_model
@pytest.mark.parametrize("gained", [[], ["0001/CL/L1-000", "0004/NM2/L1-090", "0006/BG/L1-000"]])
def test_a_killed_run_resumes_on_its_own_sequences(ccgr, release, gained):
    rewind("mine")
    if gained:
        make_store(Path.cwd(), gained)
    assert "Resuming after step 2" in ccgr(*command("mine", "--no-score")).err
    resumed, unbroken = (
        load_model(f"{run}/checkpoint.pt", MINE[8:]) for run in ("mine", "unbroken")
    )
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict())

    edit("pooling.py", "amax", "amin")  # from now on it has a fingerprint
    assert "the model gives another embedding" in ccgr(*command("mine")).err


@pytest.mark.parametrize("release", ["0.1.0"])
def test_an_old_run_resumes_only_on_data_that_it_can_recognise(ccgr, release):
    for sample in CCGR("store", split="all"):
        trees.put(Path("tree"), sample["key"], "silhouette", sample["silhouette"].numpy())
    Path("store").rename("old")
    ingest("tree", "store")
    ingest("old", "copy")
    longer = command("base", "--steps=3", "--no-score")
    assert "ccgr ingest OLD_STORE --to NEW_STORE" in " ".join(ccgr(*longer).err.split())
    assert ccgr("train", "copy", *longer[2:]).code == 0
    assert ccgr(*longer).code == 0  # it now has a digest of the contents


@with_a_users_model
@pytest.mark.parametrize(("file", "old"), [("mine.py", "mean"), ("pooling.py", "amax")])
def test_a_finished_run_does_not_take_edited_code_as_its_own(ccgr, release, file, old):
    before = {path: path.read_bytes() for path in Path("mine").rglob("*.*")}
    edit(file, old, "amin")
    result = ccgr(*command("mine"))
    assert result.code == 2 and "was trained with other code" in result.err
    assert before == {path: path.read_bytes() for path in Path("mine").rglob("*.*")}

    assert ccgr(*command("mine", "--code-changed", "--no-score")).code == 0
    assert "made with other code" in " ".join(ccgr("evaluate", "mine").err.split())


@with_a_users_model
def test_a_credential_that_an_old_run_saved_goes_no_further(ccgr, release):
    edit("mine.py", "classes)", "classes, token=None)")
    for path in Path("mine").glob("*.pt"):
        contents = torch.load(path)
        contents["run"]["recipe"]["model_args"] = {"token": "hush-hush"}
        torch.save(contents, path)
    ccgr("embed", "mine", MINE, "--root=store", "--out=a.npz", "--code-changed")
    assert ccgr(*command("mine", "--code-changed")).code == 0
    assert load_embeddings("a.npz").provenance.recipe["model_args"] == {}
    assert not any(b"hush" in path.read_bytes() for path in Path("mine").glob("*.*"))
