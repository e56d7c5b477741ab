import json

import numpy as np
import pytest

from ccgr_data import UsageError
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
            np.testing.assert_array_equal(array, original, strict=True)
            assert array.flags.writeable


def test_one_modality(config):
    [array], _ = DataSet(config | {"data_in_use": "par"}, True)[0]
    np.testing.assert_array_equal(array, trees.array_for("0001/BG/L1-000", "parsing"))


def test_a_positional_mask_is_answered_with_the_names(config):
    with pytest.raises(UsageError, match="'sil', 'par', 'pose'"):
        DataSet(config | {"data_in_use": [False, False, True]}, True)
