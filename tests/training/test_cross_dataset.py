"""Whole runs on small synthetic stores of other datasets, and from one dataset to another."""

import csv
import json
import pickle
import shutil
import zlib
from itertools import product

import numpy as np
import pytest

from ccgr_data import GaitDataset, UsageError
from ccgr_data.evaluation import Protocol, load_embeddings, load_report
from ccgr_data.ingest import ingest
from ccgr_data.training import Recipe, Settings, train
from ccgr_data.training.run.checkpoint import load_checkpoint
from tests import processes
from tests.training import mine
from tests.training.helpers import TINY, make_store, tiny

CASIA = (["nm-01", "nm-05", "bg-01", "cl-01"], ["000", "090"])
CCPG = ["U0_D0", "U0_D0_BG", "U0_D3", "U1_D0", "U1_D1", "U2_D2", "U3_D3"]
GAIT3D_PROBES = ["0003-cam1-seq0", "0004-cam2-seq0"]
#: Each dataset's subjects, conditions and views, its files' name, and its partition.
TREES = {
    "casia-b": (["001", "002", "003", "004", "075", "076"], *CASIA, "{view}", None),
    "ccpg": (["000", "001", "100", "101"], CCPG, ["01_1", "02_1"], "{view}-aligned-sils", None),
    "ou-mvlp": (["00001", "00002", "00003", "00004"], ["00", "01"], ["000", "090"], "{view}", None),
    "grew": (["00001train", "00002train", "00001", "00002"], ["01", "02"], "abcde", "{view}", None),
    "sustech1k": (
        ["0000", "0007", "0008", "0009"],
        ["00-nm", "01-nm", "02-bg"],
        ["000", "090-near"],
        "06-{view}-Camera-Sils_aligned",
        {"TRAIN_SET": ["0000", "0008"], "TEST_SET": ["0007", "0009"]},
    ),
    "gait3d": (
        ["0001", "0002", "0003", "0004"],
        ["cam1", "cam2"],
        ["seq0"],
        "{view}",
        {"TRAIN_SET": ["0001", "0002"], "TEST_SET": ["0003", "0004"], "PROBE_SET": GAIT3D_PROBES},
    ),
    "our lab": (
        ["Zoë", "a.b", "李", "007"],
        ["fast", "slow"],
        ["left door"],
        "walk",
        {"TRAIN_SET": ["Zoë", "a.b"], "TEST_SET": ["李", "007"]},
    ),
}


def put(path, shape=(3, 64, 64), seed=0):
    random = np.random.default_rng([seed, zlib.crc32("/".join(path.parts[-4:]).encode())])
    array = random.integers(0, 256, shape, np.uint8) if shape[1] == 64 else random.random(shape)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(array))


def make_dataset(folder, name, *, poses=False):
    *names, file, partition = TREES[name]
    for subject, condition, view in product(*names):
        put(folder / "tree" / subject / condition / view / f"{file.format(view=view)}.pkl")
        if poses:
            put(folder / "tree" / subject / condition / view / "pose.pkl", (3, 17, 3))
    for probe in ("x1", "x2") if name == "grew" else ():
        put(folder / "tree/probe/03" / probe / f"{probe}.pkl")
    options = {"files": "pose=pose.pkl"} if poses else {}
    if partition:
        (folder / "partition.json").write_text(json.dumps(partition))
        options["partition"] = folder / "partition.json"
    ingest(folder / "tree", folder / "store", dataset=name, **options)
    return folder / "store"


@pytest.fixture(scope="module")
def casia(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("casia"), "casia-b", poses=True)


@pytest.fixture(scope="module")
def mini(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mini")
    keys = [f"{s:04d}/{walk}/L1-000" for s in (1, 2, 601, 602) for walk in ("NM1", "BG")]
    (folder / "p.json").write_text(json.dumps({"GALLERY_SET": keys[4::2]}))
    return make_store(folder, keys, also=["pose"], partition=folder / "p.json", mini=True)


@pytest.mark.parametrize("name", TREES)
def test_a_run_takes_its_datasets_recipe_and_protocol(ccgr, name, tmp_path):
    root, run, file = make_dataset(tmp_path, name), tmp_path / "run", tmp_path / "a.npz"
    trained = ccgr("train", root, "--model=deepgaitv2", *TINY, "--steps=1", "--json", "--out", run)
    assert trained.code == 0, trained.err
    paper = Recipe.paper("deepgaitv2", dataset=name)
    assert load_checkpoint(run).recipe.model_args == paper.model_args
    assert paper.source in " ".join(trained.err.split())
    assert load_report(run).protocol == (name if name != "our lab" else "one-probe")

    ccgr("embed", run, "--out", file)
    assert ccgr("evaluate", file, "--json").out == trained.out
    partition = ["--partition", tmp_path / "partition.json"] if TREES[name][-1] else []
    ccgr("embed", run, "--folder", tmp_path / "tree", "--dataset", name, *partition, "--out", file)
    from_folder = load_embeddings(file).evaluate()
    assert (from_folder.headline, from_folder.seen_subjects) == (load_report(run).headline, 0)


def test_an_unnamed_folders_subjects_are_not_vouched_for(ccgr, casia, tmp_path):
    train(tiny(steps=1), run := tmp_path / "run", casia, settings=Settings(score=False))
    folder = ["--folder", casia.parent / "tree", "--files=0*.pkl"]
    assert ccgr("embed", run, *folder, "--out", tmp_path / "a.npz").code == 0
    protocol = Protocol(name="lab", gallery="nm-01", probes=["nm-05", "bg-*", "cl-*"])
    report = load_embeddings(tmp_path / "a.npz").evaluate(protocol)
    assert (report.subjects, report.seen_subjects) == (6, None)


def test_a_synthetic_folder_with_only_rgb_is_read_as_the_model_needs(ccgr, walkers, tmp_path):
    recipe = Recipe.paper(mine.Colours, batch=(2, 2), frames=2, steps=1)
    train(recipe, run := tmp_path / "run", walkers, settings=Settings(score=False))
    put(tmp_path / "tree/100/U0_D0/01_1/01_1-aligned-rgbs.pkl", (2, 64, 32, 3))
    (tmp_path / "tree/SYNTHETIC.txt").touch()
    folder = ["--folder", tmp_path / "tree", "--dataset=ccpg", "--out", tmp_path / "a.npz"]
    assert ccgr("embed", run, "--model=tests.training.mine:Colours", *folder).code == 0
    assert load_embeddings(tmp_path / "a.npz").synthetic


def test_grews_probes_are_embedded_for_its_submission(ccgr, tmp_path):
    train(tiny(steps=1), tmp_path / "run", make_dataset(tmp_path, "grew"))
    ccgr("evaluate", tmp_path / "run", "--submission", tmp_path / "out.csv")
    rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row[0] for row in rows] == ["videoId", "x1", "x2"]


def test_both_directions_with_several_modalities_make_one_table(ccgr, casia, mini, tmp_path):
    recipe = Recipe.paper(mine.Mine, modality="silhouette,pose", batch=(2, 2), frames=2, steps=1)
    assert train(recipe, tmp_path / "a", casia, validate=2, test_on=[mini]).dataset == "casia-b"
    assert train(recipe, tmp_path / "b", mini, test_on=[casia]).dataset == "ccgr-mini"
    for folder, protocol in {"a/ccgr-mini": "retrieval", "b/casia-b": "casia-b"}.items():
        report = load_report(tmp_path / folder)
        assert (report.protocol, report.seen_subjects) == (protocol, 0)
        assert report.contents.keys() == {"silhouette", "pose"}
    table = ccgr("compare", tmp_path / "a", tmp_path / "b", "--format=markdown").out
    rows = [line.split("|")[1:-1] for line in table.splitlines() if line.startswith("|")][:4]
    assert "trained on" in table and "CCGR-Mini" in table
    assert all(cell.strip() for row in rows[2:] for cell in row)


def test_repeating_a_run_embeds_only_what_is_new_or_changed(casia, mini, tmp_path):
    def written():
        return {path.parent.name: path.stat().st_ino for path in run.rglob("embeddings.npz")}

    run, other = tmp_path / "run", shutil.copytree(casia, tmp_path / "casia")
    train(tiny(steps=1), run, mini)
    first = written()
    train(tiny(steps=1), run, mini, test_on=[other])
    second, before = written(), load_report(run / "casia-b")
    train(tiny(steps=1), run, mini, test_on=[casia])
    assert written() == second == first | {"casia-b": second["casia-b"]}

    put(tmp_path / "new/075/nm-01/000/000.pkl", seed=1)
    ingest(tmp_path / "new", other, dataset="casia-b", replace=True)
    train(tiny(steps=1), run, mini, test_on=[other])
    assert written()["run"] == first["run"]
    assert load_report(run / "casia-b").contents != before.contents


def test_a_joint_set_is_tested_on_its_parts_by_two_ranks(casia, mini, tmp_path):
    ingest([casia, mini], joint := tmp_path / "joint", dataset="both")
    command = ["train", joint, *TINY, "--steps=1", "--test-on", casia, "--test-on", mini]
    processes.ranks(2, "-m", "ccgr_data", *command, "--out", run := tmp_path / "run")
    for name, root in {"casia-b": casia, "ccgr-mini": mini}.items():
        keys = GaitDataset(root, split="test").table["key"].to_pylist()
        assert sorted(load_embeddings(run / name).keys) == sorted(keys)
        assert load_report(run / name).seen_subjects == 0
    assert not (run / "scores.json").exists()


def test_a_store_that_cannot_be_tested_on_stops_the_run_at_once(casia, mini, tmp_path):
    gait3d, endless = make_dataset(tmp_path, "gait3d"), tiny(steps=10**6)
    cases = [
        (tiny("gaitgraph", steps=10**6), {"test_on": [gait3d]}, "cannot be tested on .* pose"),
        (endless, {"test_on": [casia], "filters": {"split": "all"}}, "trains on 2 of the test"),
        (endless, {"test_on": [mini, mini]}, "one store of each dataset"),
        (endless, {"test_on": [tmp_path / "nothing"]}, "cannot be tested on .*nothing"),
        (endless, {"test_on": str(mini)}, "a list of stores"),
    ]
    for recipe, options, message in cases:
        with pytest.raises(UsageError, match=message):
            train(recipe, tmp_path / "run", casia, **options, settings=Settings(score=False))
        assert not (tmp_path / "run").exists()
