"""Modalities that users add: by a function, and from files."""

import json
import shutil

import numpy as np
import pytest
import torch

from ccgr_data import CCGR, DataError, UsageError
from ccgr_data.ingest import derive, ingest, remove_derived
from ccgr_data.store import Location, Store
from ccgr_data.verify import verify
from tests import processes, servers, trees
from tests.trees import array_for, path_for, put, store_files, write_tree

KEYS = trees.KEYS[::5]
SUBJECT_1 = [key for key in KEYS if key.startswith("0001")]


def joints(sample):
    return sample["pose"][..., :2].half()


def doubled(sample):
    return sample["joints"] * 2


class Counted:
    """`joints`, which notes its calls in the class, where they do not change its digest."""

    calls, stop_at = [], None

    def __call__(self, sample):
        if sample["subject"] == Counted.stop_at:
            raise KeyboardInterrupt
        Counted.calls.append(sample["key"])
        return joints(sample)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    ingest(write_tree(folder / "tree", KEYS, ["silhouette", "pose"]), folder / "store")
    return folder / "store"


@pytest.fixture
def store(original, tmp_path):
    return shutil.copytree(original, tmp_path / "store")


@pytest.fixture
def counted(monkeypatch):
    monkeypatch.setattr(Counted, "calls", [])
    return Counted()


def loaded(store, modality, **options):
    ds = CCGR(store, modality=modality, split="all", **options)
    return {sample["key"]: sample[modality] for sample in ds}


def assert_joints(store, keys, **options):
    found = loaded(store, "joints", **options)
    assert list(found) == keys
    for key, value in found.items():
        assert value.dtype == torch.float16
        np.testing.assert_array_equal(value, trees.expected(key, "pose")[..., :2].astype("f2"))


def test_results_load_with_the_frames_of_their_source(store, original):
    report = derive(store, "joints", joints, inputs="pose")
    assert (report.added, report.form) == (len(KEYS), "float16 (T, 17, 2)")
    assert_joints(store, KEYS)
    batch = next(iter(CCGR(store, modality=["pose", "joints"], frames=5).batches(8)))
    assert torch.equal(batch["joints"], joints(batch))
    assert verify(store).ok
    entry = json.loads((store / "manifest.json").read_text())["modalities"]["joints"]["derived"]
    assert (entry["function"], entry["inputs"], entry["picture"]) == ("joints", ["pose"], False)
    remove_derived(store, "joints")
    assert store_files(store) == store_files(original)
    assert not (store / "joints").exists()


@pytest.mark.parametrize("dtype", ["bool", ">i2", "uint8", "complex64"])
@pytest.mark.parametrize("frame", [(), (2, 1, 3)])
def test_any_numeric_array_in_reused_memory(store, dtype, frame):
    memory = np.zeros((20, *frame), dtype)

    def lengths(sample):
        memory[:] = len(sample["pose"]) % 2
        return memory[: len(sample["pose"])]

    derive(store, "odd", lengths, inputs="pose")
    for value in loaded(store, "odd").values():
        assert (value.numpy().dtype.name, value.shape[1:]) == (memory.dtype.name, frame)
        assert (value.numpy() == len(value) % 2).all()


def test_filters_add_up_and_nothing_is_made_twice(store, counted):
    derive(store, "joints", counted, inputs="pose", covariates="BG")
    assert_joints(store, [key for key in KEYS if "/BG/" in key])
    derive(store, "joints", counted, inputs="pose")
    assert derive(store, "joints", counted, inputs="pose").added == 0
    assert sorted(Counted.calls) == sorted(KEYS)
    (store / "joints/0001.tar").unlink()
    assert derive(store, "joints", counted, inputs="pose").added == len(SUBJECT_1)
    assert_joints(store, KEYS)


@pytest.mark.parametrize("replace", [False, True])
def test_an_interrupted_run_changes_nothing_and_resumes(store, counted, monkeypatch, replace):
    if replace:
        derive(store, "joints", lambda sample: sample["pose"], inputs="pose")
    before = store_files(store)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Counted, "stop_at", 602)
        derive(store, "joints", counted, inputs="pose", replace=replace)
    assert before.items() <= store_files(store).items()
    Counted.calls.clear()
    derive(store, "joints", counted, inputs="pose", replace=replace)
    assert not set(Counted.calls) & set(SUBJECT_1[1:])  # the first shows the type and shape
    assert_joints(store, KEYS)
    assert not list(store.rglob("*.staged"))


def test_another_functions_results_are_never_mixed_in(store, counted):
    derive(store, "joints", lambda sample: sample["pose"], inputs="pose", split="train")
    before = store_files(store)
    with pytest.raises(UsageError, match=r"made by <lambda>, not joints.*--replace"):
        derive(store, "joints", joints, inputs="pose")
    with pytest.raises(UsageError, match="with other code"):
        derive(store, "joints", lambda sample: sample["pose"] + 1, inputs="pose")
    assert store_files(store) == before
    for _ in range(2):
        derive(store, "joints", counted, inputs="pose", subjects=1, replace=True)
    assert Counted.calls == SUBJECT_1 * 2
    assert_joints(store, SUBJECT_1)
    assert [path.name for path in store.glob("joints/0*")] == ["0001.tar"]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(3, 4), torch.nn.Dropout(), torch.nn.ReLU()
        )

    def forward(self, sample):
        return self.layers(sample["pose"])


@pytest.mark.parametrize("device", [None, pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_module_runs_in_eval_mode_and_counts_by_its_weights(store, device):
    net = Net()
    net.layers[2].eval()
    derive(store, "features", net, inputs="pose", device=device, subjects=1)
    assert [module.training for module in net.layers] == [True, True, False]
    derive(store, "features", net, inputs="pose", device=device)
    for sample in CCGR(store, modality=["pose", "features"], split="all"):
        torch.testing.assert_close(sample["features"], net.cpu().eval()(sample))
    with pytest.raises(UsageError, match="weights"):
        derive(store, "features", Net(), inputs="pose", device=device)


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("../up", joints, "lower-case letters"),
        ("pose", joints, "reserved"),
        ("new", lambda sample: sample["pose"][1:], "one entry for each frame"),
        ("new", lambda sample: sample, "returned dict"),
        ("new", lambda sample: sample["pose"].sum(), "numeric array"),
        ("new", lambda sample: sample["pose"].bfloat16(), r"result\.half"),
        ("new", lambda sample: np.array(["a"] * len(sample["pose"])), "numeric array"),
        ("new", lambda sample: sample["pose"][:, : sample["subject"]], "one type and shape"),
    ],
)
def test_what_cannot_be_stored_is_refused(store, original, name, function, message):
    with pytest.raises(UsageError, match=message):
        derive(store, name, function, inputs="pose")
    assert (store / "manifest.json").read_bytes() == (original / "manifest.json").read_bytes()


def test_an_unfinished_modality_can_be_removed_and_a_built_in_one_cannot(store, original):
    with pytest.raises(UsageError, match="one type and shape"):
        derive(store, "new", lambda s: s["pose"][:, : 1 + s["subject"] // 602], inputs="pose")
    remove_derived(store, "new")
    for name in ("new", "pose"):
        with pytest.raises(UsageError, match=r"has no new|reserved"):
            remove_derived(store, name)
    assert store_files(store) == store_files(original)


def test_a_root_without_a_store_is_left_alone(tmp_path):
    with pytest.raises(DataError, match="no store"):
        derive(tmp_path, "joints", joints, inputs="pose")
    assert not list(tmp_path.iterdir())


def test_results_never_outlive_their_inputs(store, tmp_path):
    derive(store, "joints", joints, inputs="pose")
    derive(store, "twice", doubled, inputs="joints")
    with pytest.raises(UsageError, match="twice was derived from joints"):
        derive(store, "joints", joints, inputs="pose", replace=True)
    outdated = [KEYS[1], *(key for key in KEYS if key.startswith("0602"))]
    for key in outdated:
        put(tmp_path / "new", key, "pose", np.ones((4, 56)))
    put(tmp_path / "new", KEYS[0], "pose", array_for(KEYS[0], "pose"))
    ingest(tmp_path / "new", store, replace=True)
    assert_joints(store, [key for key in KEYS if key not in outdated])
    assert loaded(store, "twice").keys() == set(KEYS) - set(outdated)
    assert derive(store, "joints", joints, inputs="pose").added == len(outdated)
    assert loaded(store, "joints")[KEYS[1]].unique().tolist() == [1]
    assert verify(store).ok


def test_on_s3(original, s3_server):
    url, options = f"s3://{servers.BUCKET}/derived", {"endpoint_url": s3_server}
    ingest(original, url, storage_options=options)
    derive(url, "joints", lambda sample: sample["pose"], inputs="pose", storage_options=options)
    derive(url, "joints", joints, inputs="pose", subjects=1, replace=True, storage_options=options)
    assert_joints(url, SUBJECT_1, storage_options=options)
    assert len(Location(url, options).sizes("joints")) == 2
    remove_derived(url, "joints", storage_options=options)
    assert not Location(url, options).sizes("joints")


MAPS = """
import os, torch

class Maps(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(8, 8))

    def forward(self, sample):
        with open("calls", "a") as log:
            print(sample["key"], os.environ.get("RANK"), file=log)
        return self.weight * sample["pose"][:, :8, :1]
"""


def test_the_command_shares_subjects_among_ranks(ccgr, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "maps.py").write_text(MAPS)
    command = ["derive", "maps", store, "--from", "pose", "--with", "maps.py:Maps", "--picture"]
    processes.ranks(2, "-m", "ccgr_data", *command, "--split", "train")
    calls = sorted(line.split() for line in (tmp_path / "calls").read_text().splitlines())
    assert calls == [[key, str(int(key[:4]) % 2)] for key in sorted(KEYS) if key < "0601"]
    (tmp_path / "maps.py").write_text(f"# Comments do not count.\n{MAPS}")
    assert f"{len(calls)} already had it" in ccgr(*command).err
    assert list(loaded(store, "maps")) == KEYS
    assert Store(Location(store)).modalities["maps"].can_draw
    assert ccgr("derive", "maps", store, "--remove", "--subjects", "1").code == 2
    assert ccgr("derive", "maps", store, "--remove").code == 0
    assert list(Store(Location(store)).shards) == ["silhouette", "pose"]


def test_the_command_takes_a_size_as_train_does(ccgr, tmp_path):
    ingest(write_tree(tmp_path / "tree", KEYS[:1], ["rgb"]), store := tmp_path / "store")
    (tmp_path / "same.py").write_text("def rgb(sample):\n    return sample['rgb']\n")
    command = ["derive", "small", store, "--from=rgb", f"--with={tmp_path / 'same.py'}:rgb"]
    assert "is written like 128x64" in ccgr(*command, "--rgb-size=16").err
    assert ccgr(*command, "--rgb-size=16x8").code == 0
    assert loaded(store, "small")[KEYS[0]].shape[1:] == (3, 16, 8)


def save_tagged(folder, key, array):
    path = path_for(folder, key, "pose")
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path.with_name(path.stem.replace("pose", "joints") + ".npy"), array)


def test_a_modality_from_files(ccgr, store, tmp_path):
    source = tmp_path / "files"
    for key in KEYS[:-1]:
        save_tagged(source, key, trees.expected(key, "pose")[..., :2].astype("f2"))
    save_tagged(source, KEYS[-1], np.zeros((3, 17, 2), np.float32))
    result = ccgr("ingest", source, "--to", store, "--modality", "joints")
    assert (result.code, "but joints is float16 (T, 17, 2)" in result.err) == (1, True)
    assert_joints(store, KEYS[:-1])
    with pytest.raises(UsageError, match="no files of jionts"):
        ingest([source, write_tree(tmp_path / "more", KEYS[:1])], store, modality="jionts")
    with pytest.raises(UsageError, match="ingested from files"):
        derive(store, "joints", joints, inputs="pose")
    derive(store, "joints", joints, inputs="pose", replace=True)
    with pytest.raises(UsageError, match="made by the function joints"):
        ingest(source, store, modality="joints")
