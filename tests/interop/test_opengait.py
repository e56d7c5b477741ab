import json
import pickle
import shutil
import sys

import numpy as np
import pytest

from ccgr_data import DataError, UsageError
from ccgr_data.interop.opengait import DataSet
from tests import trees


@pytest.fixture
def config(root, tmp_path):
    partition = {"TRAIN_SET": ["1", "3", "7", "134"], "TEST_SET": ["2", "601", "803"]}
    (tmp_path / "partition.json").write_text(json.dumps(partition))
    return {"dataset_root": str(root), "dataset_partition": str(tmp_path / "partition.json")}


@pytest.mark.parametrize(("training", "labels"), [(True, ["1", "3", "134"]), (False, ["2", "601"])])
def test_it_lists_and_loads_what_a_walk_over_the_pickles_would(config, tree, training, labels):
    ds = DataSet(config | {"data_in_use": ["pose", "sil"]}, training)
    folders = [path for label in labels for path in sorted((tree / label).glob("*/*"))]
    assert [info[:3] for info in ds.seqs_info] == [list(path.parts[-3:]) for path in folders]
    columns = (ds.label_list, ds.types_list, ds.views_list)
    assert list(zip(*columns, strict=True)) == [path.parts[-3:] for path in folders]
    assert [ds.label_set, ds.types_set, ds.views_set] == [sorted(set(c)) for c in columns]
    for label in labels:
        assert ds.indices_dict[label] == [n for n, own in enumerate(ds.label_list) if own == label]
    for index, folder in enumerate(folders):
        arrays, info = ds[index]
        assert (info, len(info[3])) == (ds.seqs_info[index], 2)
        for array, tag in zip(arrays, ("pose", "sil"), strict=True):
            original = np.load(next(folder.glob(f"*{tag}-*")), allow_pickle=True)
            if tag == "pose":
                original = original[:, 5:].reshape(-1, 17, 3)
            np.testing.assert_array_equal(array, original, strict=True)
            assert array.flags.writeable


def test_one_modality(config):
    [array], _ = DataSet(config | {"data_in_use": "par"}, True)[0]
    np.testing.assert_array_equal(array, trees.array_for("0001/BG/L1-000", "parsing"))


@pytest.mark.parametrize(
    ("keys", "trained", "classes"),
    [
        ({"data_in_use": "sil"}, "1", 3),
        ({"data_in_use": ["sil"]}, "Mini-1", 3),
        ({}, "Mini-1", 3),
        ({"data_in_use": ["sil"], "self_supervised": True}, "Mini-1-BG1-0_3.avi", 32),
    ],
)
def test_labels_follow_the_fork_or_upstream(config, keys, trained, classes):
    train, test = (DataSet(config | keys | {"dataset_name": "Mini"}, on) for on in (True, False))
    assert (train.dataset_name, len(train.label_set)) == ("Mini", classes)
    assert trained in train.label_set
    for label, rows in train.indices_dict.items():
        assert {train[row][1][0] for row in rows} == {label}
    assert test.label_set == ["2", "601"]


@pytest.mark.parametrize("training", [True, False])
def test_binary_changes_the_images_alone(config, training):
    config["data_in_use"] = ["par", "pose"]
    (grey, pose), _ = DataSet(config, training)[0]
    (binary, same), _ = DataSet(config | {"binary": True}, training)[0]
    np.testing.assert_array_equal(binary, np.where(grey, 255, 0).astype(np.uint8), strict=True)
    np.testing.assert_array_equal(same, pose)


def test_filters_apply_to_the_training_data_alone(config):
    filtered = config | {
        "excluding": "CL",
        "subjects": "1-3",
        "cache": False,
        "train_data_preload": True,
    }
    train = DataSet(filtered, True)
    assert train.label_set == ["1", "3"]
    assert set(DataSet(config, True).types_set) - set(train.types_set) == {"CL1"}
    assert DataSet(filtered, False).seqs_info == DataSet(config, False).seqs_info


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data_in_use": [False, False, True]}, r"\[False, False, True\] becomes \[sil\]"),
        ({"data_in_use": [1, 0]}, r"\[1, 0\] becomes \[rgb, ratios\]"),
        ({"data_in_use": 0}, "'sil', 'par', 'pose'"),
        ({"exluding": "CL"}, "Nearest: excluding"),
        ({"excluding": "COAT"}, "Unknown factor"),
        ({"unequal": "resample"}, "Choose from: refuse, skip"),
        ({"binary": "false"}, "true or false"),
        ({"binary": True, "data_in_use": "pose"}, "for silhouettes and parsing maps"),
    ],
)
def test_no_key_is_ignored_in_silence(config, keys, message, training):
    with pytest.raises(UsageError, match=message):
        DataSet(config | keys, training)


def test_a_spawned_worker_can_unpickle_it(config):
    ds = DataSet(config, True)
    assert pickle.loads(pickle.dumps(ds))[3][1] == ds[3][1]


@pytest.fixture
def opengait(tmp_path, monkeypatch):
    """A stand-in for OpenGait's module."""
    (tmp_path / "code/data").mkdir(parents=True)
    (tmp_path / "code/data/__init__.py").touch()
    (tmp_path / "code/data/dataset.py").write_text(
        "class DataSet:\n    def __init__(self, *given):\n        self.given = given\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    yield
    for name in ("data", "data.dataset"):
        sys.modules.pop(name, None)


def test_other_data_goes_to_opengaits_own_class(config, tree, opengait):
    config |= {"dataset_root": str(tree), "data_in_use": [False, True], "their_key": 1}
    ds = DataSet(config, training=False)
    assert (type(ds).__module__, ds.given) == ("data.dataset", (config, False))
    with pytest.raises(UsageError, match="would ignore excluding"):
        DataSet(config | {"excluding": "CL"}, True)


def test_other_data_outside_opengait(config, tree):
    with pytest.raises(UsageError, match="Run this inside OpenGait"):
        DataSet(config | {"dataset_root": str(tree)}, True)


@pytest.mark.parametrize("damage", ["no manifest", "bad manifest", "empty", "absent"])
def test_a_damaged_store_is_not_taken_for_other_data(config, root, tmp_path, opengait, damage):
    store = shutil.copytree(root, tmp_path / "store", ignore=shutil.ignore_patterns(".ingest"))
    (store / "notes").mkdir()
    (store / "manifest.json").unlink()
    if damage == "bad manifest":
        (store / "manifest.json").write_text("{")
    elif damage != "no manifest":
        shutil.rmtree(store)
    if damage == "empty":  # as a disk that is not mounted
        store.mkdir()
    with pytest.raises(DataError, match=r"no store|manifest\.json"):
        DataSet(config | {"dataset_root": str(store)}, True)


def test_a_remote_root_is_never_other_data(config, s3_root, s3_server, opengait):
    config["storage_options"] = {"endpoint_url": s3_server}
    assert DataSet(config | {"dataset_root": s3_root}, False).label_set == ["2", "601"]
    with pytest.raises(DataError, match="no store"):
        DataSet(config | {"dataset_root": f"{s3_root}/parsing"}, False)
