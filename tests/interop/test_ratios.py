"""BigGait's inputs, from organised pickles and straight from videos."""

import json
import pickle
import shutil

import numpy as np
import pytest

from ccgr_data import CCGR, UsageError
from ccgr_data.ingest import ingest
from ccgr_data.interop.opengait import DataSet
from ccgr_data.roots import open_store
from ccgr_data.store.format import video
from ccgr_data.verify import verify
from ccgr_data.viewing.summary import summarize
from tests import processes, trees
from tests.loading.test_rgb import VIDEO_KEY as KEY
from tests.loading.test_rgb import avi, person_on_black, put_video

SIZES = np.array([[32, 8 + number] for number in range(12)], np.int64)
OTHER_KEY = trees.KEYS[1]


@pytest.fixture
def source(tmp_path):
    trees.put(tmp_path / "tree", KEY, "rgb", person_on_black())
    return tmp_path / "tree"


@pytest.fixture
def videos(tmp_path):
    put_video(tmp_path / "avi", avi(person_on_black()))
    ingest(tmp_path / "avi", tmp_path / "videos")
    return tmp_path / "videos"


@pytest.fixture
def decodings(monkeypatch):
    calls, opened = [], video._opened
    monkeypatch.setattr(video, "_opened", lambda member: calls.append(1) or opened(member))
    return calls


def biggait_inputs(store):
    (partition := store.parent / "partition.json").write_text(json.dumps({"TRAIN_SET": ["1"]}))
    config = {"dataset_root": store, "dataset_partition": partition}
    return DataSet(config | {"data_in_use": ["rgb", "ratios"]}, True)[0][0]


@pytest.mark.parametrize("name", ["000-0_3ratios_HW-1-BG1.pkl", "0_3-rgb-ratio.pkl"])
@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.float32])
def test_from_organised_pickles(source, tmp_path, name, dtype):
    trees.path_for(source, KEY, "rgb").with_name(name).write_bytes(
        pickle.dumps((SIZES * 3).astype(dtype))
    )
    assert not ingest(source, tmp_path / "store").faults
    rgb, ratios = biggait_inputs(tmp_path / "store")
    np.testing.assert_array_equal(rgb, person_on_black(), strict=True)
    np.testing.assert_array_equal(ratios, SIZES * 3, strict=True)
    ds = CCGR(tmp_path / "store", modality=["rgb", "ratios"], rgb_size=8)
    np.testing.assert_array_equal(next(iter(ds.batches(1)))["ratios"][0], SIZES * 3, strict=True)
    assert ds.show().height > CCGR(tmp_path / "store", modality="rgb").show().height


def test_from_a_video_decoded_once(videos, decodings):
    rgb, ratios = biggait_inputs(videos)
    assert len(decodings) == 1
    greys = (40 + 10 * np.arange(12, dtype=np.uint8))[:, None, None, None]
    np.testing.assert_array_equal(rgb, np.broadcast_to(greys, (12, 3, 128, 128)), strict=True)
    np.testing.assert_array_equal(ratios, SIZES, strict=True)


def test_an_all_black_frame_measures_1_by_1():
    clip, ratios = person_on_black(2), np.zeros((2, 2), np.int64)
    clip[1] = 15
    video.decode_video(avi(clip), [0, 1], ratios=ratios)
    assert ratios.tolist() == [[32, 8], [1, 1]]


@pytest.mark.parametrize("frames", [None, 5, (3, 20)])
@pytest.mark.parametrize("rgb_size", [None, (16, 8)])
def test_ccgr_measures_the_frames_that_it_picks(videos, decodings, frames, rgb_size):
    def load(modality):
        ds = CCGR(videos, modality=modality, frames=frames, rgb_size=rgb_size)
        [batch] = ds.batches(1)
        ds.set_epoch(0)
        return ds[KEY], {name: values[0] for name, values in batch.items()}

    both = load(["ratios", "rgb"])
    assert len(decodings) == 2
    for sample, rgb, ratios in zip(both, load("rgb"), load("ratios"), strict=True):
        picked = (sample["rgb"].amax((1, 2, 3)).numpy() - 40) // 10
        np.testing.assert_array_equal(sample["ratios"], SIZES[picked], strict=True)
        assert sample["rgb"].equal(rgb["rgb"])
        assert sample["ratios"].equal(ratios["ratios"])
        assert "rgb" not in ratios


def test_pickled_rgb_is_not_measured(source, tmp_path):
    ingest(source, tmp_path / "store")
    with pytest.raises(UsageError, match="Ingest the ratios pickles too"):
        biggait_inputs(tmp_path / "store")


@pytest.mark.parametrize(
    "content", [np.ones(12), SIZES / 7, np.float64(0.4), [0.4, 0.5], {"h": 1}, np.ones((0, 2))]
)
def test_users_own_ratios_are_ignored_and_named(source, tmp_path, capsys, content):
    path = trees.put(source, KEY, "ratios", content)
    for _ in range(2):
        report = ingest(source, tmp_path / "store", list_ignored=True)
        assert (report.faults, report.files, report.ignored) == ((), 1, 1)
        assert report.ignored_files == (str(path),)
        assert f"whole numbers (T, 2), such as {path}" in capsys.readouterr().err
    assert list(open_store(tmp_path / "store").shards) == ["rgb"]


def test_damaged_ratios_are_a_fault_and_good_ones_hide_none(source, tmp_path):
    trees.put(source, KEY, "ratios", pickle.dumps(SIZES)[:-20])
    trees.put(source, OTHER_KEY, "ratios", SIZES).with_name("001.png").touch()
    causes = sorted(fault.cause for fault in trees.faults_of(source, tmp_path / "store"))
    assert [cause[:12] for cause in causes] == ["is a view's ", "is cut short"]


def test_ratios_disturb_no_default(source, tmp_path):
    for key in (KEY, OTHER_KEY):
        trees.put(source, key, "ratios", SIZES[:5])
    ingest(source, tmp_path / "store")
    store, checked = open_store(tmp_path / "store"), verify(tmp_path / "store")
    assert list(store.shards) == ["rgb", "ratios"]
    assert len(store.codes()) == summarize(store, store.selection()).sequences == 1
    assert (checked.ok, checked.unequal_lengths) == (True, 0)


def test_ratios_can_be_added_to_a_format_1_store(tmp_path):
    store = shutil.copytree(processes.REPOSITORY / "tests/store/format-1", tmp_path / "store")
    before = CCGR(store, modality="rgb")[0]
    trees.put(tmp_path / "tree", before["key"], "ratios", SIZES[: len(before["rgb"])])
    if open_store(store).synthetic:
        (tmp_path / "tree/SYNTHETIC.txt").touch()
    ingest(tmp_path / "tree", store)
    assert verify(store).ok
    assert CCGR(store, modality=["rgb", "ratios"])[0]["rgb"].equal(before["rgb"])
