"""Modalities that users add: by a function, and from files."""

import json
import shutil
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from ccgr_data import CCGR, DataError, UsageError
from ccgr_data.ingest import derive, ingest, remove_derived
from ccgr_data.store import Location, Store
from ccgr_data.verify import verify
from tests import processes, servers, trees
from tests.store.test_format_3 import FORMAT_3
from tests.trees import array_for, path_for, put, store_files, write_tree

KEYS = trees.KEYS[::5]
SUBJECT_1 = [key for key in KEYS if key.startswith("0001")]


def joints(sample):
    return sample["pose"][..., :2].half()


def shifted(sample):
    return joints(sample) + 1


def doubled(sample):
    return sample["joints"] * 2


class Counted:
    """`joints`, which notes its calls."""

    calls: ClassVar = []

    def __call__(self, sample):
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


def described(store, name="joints"):
    return Store(Location(store)).contents(name).derived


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


def test_filters_add_up_and_only_a_few_results_are_made_twice(tmp_path, root, counted):
    store, keys = shutil.copytree(root, tmp_path / "store"), trees.KEYS
    derive(store, "joints", counted, inputs="pose", excluding="CL")
    assert_joints(store, [key for key in keys if "/CL/" not in key])
    Counted.calls.clear()
    report = derive(store, "joints", counted, inputs="pose")
    assert report.added == sum("/CL/" in key for key in keys) < len(Counted.calls) < len(keys) / 2
    assert derive(store, "joints", counted, inputs="pose").added == 0
    (store / "joints/0001.tar").unlink()
    assert derive(store, "joints", counted, inputs="pose").added == 20
    assert_joints(store, keys)


def interrupt(store, function, **options):
    """Begin to derive joints, and stop at the last subject."""

    def stopping(sample):
        if sample["subject"] == 602:
            raise KeyboardInterrupt
        return function(sample)

    stopping.__name__ = getattr(function, "__name__", "Counted")
    before = store_files(store)
    with pytest.raises(KeyboardInterrupt):
        derive(store, "joints", stopping, inputs="pose", **options)
    assert before.items() <= store_files(store).items()
    assert list(store.rglob("*.staged"))


@pytest.mark.parametrize("replace", [False, True])
def test_an_interrupted_run_changes_nothing_and_resumes(store, counted, replace, monkeypatch):
    monkeypatch.setattr("ccgr_data.derive.checks._CHECKED_SEQUENCES", 1)
    if replace:
        derive(store, "joints", lambda sample: sample["pose"], inputs="pose")
    interrupt(store, counted, replace=replace)
    Counted.calls.clear()
    derive(store, "joints", counted, inputs="pose", replace=replace)
    assert len(set(Counted.calls) & set(SUBJECT_1)) <= 2 < len(SUBJECT_1)  # as checks
    assert_joints(store, KEYS)
    assert not list(store.rglob("*.staged"))


def test_an_interrupted_replacement_is_no_part_of_a_later_command(store):
    derive(store, "joints", joints, inputs="pose", subjects=[1, 2], excluding="BG")
    interrupt(store, shifted, replace=True)
    derive(store, "joints", joints, inputs="pose", covariates="BG")
    assert_joints(store, [key for key in KEYS if "/BG/" in key or key < "0003"])


@pytest.mark.parametrize("replace", [False, True])
def test_a_failed_runs_results_do_not_survive_an_edit(store, replace):
    faulty = partial(shifted)
    faulty.__name__ = "joints"
    interrupt(store, faulty, replace=replace)
    derive(store, "joints", joints, inputs="pose", replace=True)
    assert_joints(store, KEYS)


def test_another_functions_results_are_never_mixed_in(store):
    derive(store, "joints", joints, inputs="pose", split="train")
    before = store_files(store)
    with pytest.raises(UsageError, match=r"is float16 \(T, 17, 2\) from pose, but.*--replace"):
        derive(store, "joints", lambda sample: sample["pose"], inputs="pose", code_changed=True)
    for options in ({}, {"split": "train"}, {"replace": True, "subjects": 1}):
        with pytest.raises(UsageError, match=r"made by joints, and shifted now gives another"):
            derive(store, "joints", shifted, inputs="pose", **options)
    assert store_files(store) == before
    derive(store, "joints", shifted, inputs="pose", code_changed=True)
    assert described(store).mixed and len(loaded(store, "joints")) == len(KEYS)
    derive(store, "joints", joints, inputs="pose", replace=True)
    assert not described(store).mixed
    assert_joints(store, KEYS)


def test_replacing_some_results_keeps_the_others(store):
    derive(store, "joints", joints, inputs="pose")
    report = derive(store, "joints", lambda s: joints(s), inputs="pose", subjects=1, replace=True)
    assert (report.added, report.kept) == (len(SUBJECT_1), len(KEYS) - len(SUBJECT_1))
    assert_joints(store, KEYS)


@dataclass(slots=True)
class Blur:
    _filter: ImageFilter.GaussianBlur

    def __call__(self, sample):
        frames = (
            Image.fromarray(frame).filter(self._filter) for frame in sample["silhouette"].numpy()
        )
        return np.stack(list(frames))


def test_a_function_counts_by_its_results_wherever_its_settings_are(store):
    options = {"inputs": "silhouette", "picture": True}
    derive(store, "soft", Blur(ImageFilter.GaussianBlur(1)), subjects=1, **options)
    with pytest.raises(UsageError, match="gives another result"):
        derive(store, "soft", Blur(ImageFilter.GaussianBlur(1.2)), **options)
    assert derive(store, "soft", Blur(ImageFilter.GaussianBlur(1)), **options).added


def test_a_network_outside_the_function_counts_too(store):
    net, taken = Net().eval(), {}

    def features(sample):
        net(sample)
        return taken["output"]

    def hook(layer):
        return layer.register_forward_hook(lambda _, __, output: taken.update(output=output))

    handle = hook(net.layers[0])
    derive(store, "features", features, inputs="pose", subjects=1)
    with torch.no_grad():
        net.layers[0].weight *= 1.0001  # as much as another device would change it
    derive(store, "features", features, inputs="pose", subjects=2)
    handle.remove()
    handle = hook(net.layers[2])
    with pytest.raises(UsageError, match="gives another result"):
        derive(store, "features", features, inputs="pose")
    net = Net().eval()
    hook(net.layers[0])
    with pytest.raises(UsageError, match="gives another result"):
        derive(store, "features", features, inputs="pose")


def test_an_onnx_session_counts_too(store):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

    def function(operator):
        graph = f"g (float[T, 17, 3] x) => (float[T, 17, 3] y) {{ y = {operator}(x) }}"
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
        session = runtime.InferenceSession(model.SerializeToString())
        return lambda sample: session.run(None, {"x": sample["pose"].numpy()})[0]

    derive(store, "features", function("Relu"), inputs="pose", subjects=1)
    with pytest.raises(UsageError, match="gives another result"):
        derive(store, "features", function("Abs"), inputs="pose")


@pytest.mark.parametrize("walk", sorted({key.split("/")[1] for key in SUBJECT_1}))
def test_an_edit_for_one_walk_is_noticed_in_a_failed_runs_results(store, walk):
    def faulty(sample):
        return joints(sample) + (sample["key"].split("/")[1] == walk)

    faulty.__name__ = "joints"
    interrupt(store, faulty)
    derive(store, "joints", joints, inputs="pose")
    assert_joints(store, KEYS)


def test_functions_of_a_thresholded_mask_are_told_apart(store):
    def rows(sample):
        return (sample["silhouette"] > 0).float().sum(2)

    for name, function in {"a": rows, "b": rows, "c": lambda s: rows(s).flip(1)}.items():
        derive(store, name, function, inputs="silhouette", subjects=2 if name == "b" else 1)
    a, b, c = (described(store, name) for name in "abc")
    assert (a.same_function(b), a.same_function(c)) == (True, False)


def test_one_function_is_known_in_two_stores(tmp_path):
    for name, keys in (("a", KEYS[:4]), ("b", KEYS[4:]), ("c", KEYS[4:])):
        ingest(write_tree(tmp_path / f"{name}-tree", keys, ["pose"]), tmp_path / name)
        derive(tmp_path / name, "joints", shifted if name == "c" else joints, inputs="pose")
        derive(tmp_path / name, "twice", doubled, inputs="joints")
    for name in ("joints", "twice"):
        a, b, c = (described(tmp_path / store, name) for store in "abc")
        assert (a.same_function(b), a.same_function(c)) == (True, False)
    with pytest.raises(UsageError, match="made in different ways"):
        ingest(tmp_path / "c", tmp_path / "a")
    ingest(tmp_path / "b", tmp_path / "a")
    assert_joints(tmp_path / "a", KEYS)


@pytest.mark.parametrize("picture", [True, False])
def test_frames_that_could_be_pictures_are_declared(store, picture):
    def features(sample):
        return np.full((len(sample["pose"]), 16, 384), 255, np.uint8)

    with pytest.raises(UsageError, match="--picture or --no-picture"):
        derive(store, "features", features, inputs="pose")
    derive(store, "features", features, inputs="pose", picture=picture, subjects=1)
    derive(store, "features", features, inputs="pose")
    ds = CCGR(store, modality="features", frames=2, crop=True)
    clips = next(iter(ds.batches(2, dtype=torch.float32)))["features"]
    assert (clips.shape[-1], clips.max()) == ((264, 1) if picture else (384, 255))


@pytest.mark.parametrize("key", [KEYS[0], SUBJECT_1[-1]])
def test_an_error_in_the_function_keeps_its_traceback(ccgr, store, tmp_path, key):
    code = f"def reads(s):\n    return open('/no/weights') if s['key'] == {key!r} else s['pose']\n"
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(FileNotFoundError) as raised:
        ccgr("derive", "new", store, "--from=pose", f"--with={tmp_path / 'mine.py'}:reads")
    assert raised.traceback[-1].name == "reads"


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
    with pytest.raises(UsageError, match="gives another result"):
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
    with pytest.raises(UsageError, match="from itself"):
        derive(store, "joints", lambda sample: sample["twice"], inputs="twice", replace=True)
    outdated = [KEYS[1], *(key for key in KEYS if key.startswith("0602"))]
    for key in outdated:
        put(tmp_path / "new", key, "pose", np.ones((4, 56)))
    put(tmp_path / "new", KEYS[0], "pose", array_for(KEYS[0], "pose"))
    ingest(tmp_path / "new", store, replace=True)
    assert_joints(store, [key for key in KEYS if key not in outdated])
    assert loaded(store, "twice").keys() == set(KEYS) - set(outdated)
    assert verify(store).coverage["twice"].outdated == len(outdated)
    assert derive(store, "joints", joints, inputs="pose").added == len(outdated)
    assert loaded(store, "twice").keys() == set(KEYS) - set(outdated)
    assert loaded(store, "joints")[KEYS[1]].unique().tolist() == [1]
    assert verify(store).ok


def test_an_outdated_result_stays_so_when_its_input_goes(store, tmp_path):
    derive(store, "joints", joints, inputs="pose")
    derive(store, "twice", doubled, inputs="joints")
    put(tmp_path / "new", KEYS[0], "pose", np.ones((4, 56)))
    ingest(tmp_path / "new", store, replace=True)
    derive(store, "joints", joints, inputs="pose", subjects=602)  # drops the outdated joints
    assert list(loaded(store, "twice")) == KEYS[1:]
    with pytest.raises(UsageError, match="twice has outdated results"):
        remove_derived(store, "joints")
    derive(store, "twice", doubled, inputs="joints")
    remove_derived(store, "joints")
    assert list(loaded(store, "twice")) == KEYS[1:]


@pytest.mark.parametrize("replace", [False, True])
def test_a_copy_brings_only_results_of_the_inputs_that_stay(store, tmp_path, replace):
    """The other store has new poses for a subject, and joints for only the first of those."""
    derive(store, "joints", joints, inputs="pose", keys=KEYS[1:])
    for key in SUBJECT_1:
        put(tmp_path / "new", key, "pose", np.ones((4, 56)))
    ingest(tmp_path / "new", tmp_path / "other")
    derive(tmp_path / "other", "joints", joints, inputs="pose", keys=KEYS[0])
    ingest(tmp_path / "other", store, replace=replace, skip_bad=True)
    ds = CCGR(store, modality=["pose", "joints"], subjects=1)
    assert [sample["key"] for sample in ds] == (SUBJECT_1[:1] if replace else SUBJECT_1[1:])
    assert all(torch.equal(sample["joints"], joints(sample)) for sample in ds)


def test_results_from_measured_ratios_follow_their_video(tmp_path):
    pytest.importorskip("av")
    from tests.store.test_video import video

    for name, count, kind in (("old", 2, "mpeg4"), ("new", 1, "mjpeg")):
        for key in KEYS[:count]:
            path = path_for(tmp_path / name, key, "rgb").with_suffix(".avi")
            path.parent.mkdir(parents=True)
            path.write_bytes(video(kind))
    ingest(tmp_path / "old", store := tmp_path / "store")
    derive(store, "tall", lambda sample: sample["ratios"][:, 0], inputs="ratios")
    ingest(tmp_path / "new", store, replace=True)
    assert list(loaded(store, "tall")) == KEYS[1:2]


def test_results_of_format_3_learn_their_inputs_before_those_change(tmp_path):
    store, key = shutil.copytree(FORMAT_3, tmp_path / "store"), "0001/BG/L1-090"
    put(tmp_path / "new", key, "silhouette", np.full((3, 32, 32), 9, np.uint8))
    (tmp_path / "new/SYNTHETIC.txt").touch()
    ingest(tmp_path / "new", store, replace=True)
    assert list(loaded(store, "ramp")) == ["0001/NM2/overhead", "0601/CL/L4-045"]
    assert verify(store).ok
    for index in store.glob("ramp/index-*"):  # the only record of the inputs
        index.unlink()
    ingest(tmp_path / "new", store)
    assert verify(store).coverage["ramp"].outdated == 3


def test_results_outlive_an_input_that_is_removed(store):
    derive(store, "joints", joints, inputs="pose")
    derive(store, "twice", doubled, inputs="joints")
    remove_derived(store, "joints")
    assert list(loaded(store, "twice")) == KEYS


def test_on_s3(original, s3_server):
    url, options = f"s3://{servers.BUCKET}/derived", {"endpoint_url": s3_server}
    ingest(original, url, storage_options=options)
    derive(url, "joints", lambda sample: sample["pose"], inputs="pose", storage_options=options)
    derive(url, "joints", joints, inputs="pose", replace=True, storage_options=options)
    assert_joints(url, KEYS, storage_options=options)
    assert len(Location(url, options).sizes("joints")) == len({key[:4] for key in KEYS}) + 1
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
    calls = [call for call in calls if call[0] != KEYS[0]]  # which the ranks compare
    assert calls == [[key, str(int(key[:4]) % 2)] for key in sorted(KEYS[1:]) if key < "0601"]
    assert f"{len(calls) + 1} already had it" in ccgr(*command).err
    assert list(loaded(store, "maps")) == KEYS
    assert Store(Location(store)).modalities["maps"].can_draw
    assert ccgr("derive", "maps", store, "--remove", "--subjects", "1").code == 2
    assert ccgr("derive", "maps", store, "--remove").code == 0
    assert list(Store(Location(store)).shards) == ["silhouette", "pose"]


def test_the_command_takes_a_size_as_train_does(ccgr, tmp_path):
    ingest(write_tree(tmp_path / "tree", KEYS[:1], ["rgb"]), store := tmp_path / "store")
    (tmp_path / "same.py").write_text("def rgb(sample):\n    return sample['rgb']\n")
    command = [
        "derive",
        "small",
        store,
        "--from=rgb",
        "--picture",
        f"--with={tmp_path / 'same.py'}:rgb",
    ]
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
