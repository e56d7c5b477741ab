"""`SequenceFolder` and `prepare_walk`, on folders as other datasets and users have them."""

import json
import os

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from ccgr_data import DataError, UsageError, transforms
from ccgr_data.interop import SequenceFolder, prepare_walk
from ccgr_data.modalities import MODALITIES, Fit
from tests.sources.saving import aligned, put, put_pictures, raw_masks

KEYS = [f"{s}/{c}/{v}" for s in ("018", "075", "100") for c in ("bg-01", "nm-01") for v in ("018",)]


def partition(tmp_path, **lists):
    return put(tmp_path / "partition.json", json.dumps(lists).encode())


@pytest.fixture
def tree(tmp_path):
    for key in KEYS:
        put(tmp_path / "data/步态 set" / key / "018.pkl", aligned(key))
    return tmp_path / "data/步态 set"


def test_aligned_pickles_come_back_exactly(tree):
    folder = SequenceFolder(tree)
    assert folder.keys == KEYS == [s["key"] for s in DataLoader(folder, None, num_workers=1)]
    for sample in folder.samples(threads=3):
        assert "/".join(sample[name] for name in ("subject", "condition", "view")) == sample["key"]
        assert np.array_equal(sample["silhouette"], aligned(sample["key"]))


@pytest.mark.parametrize("levels", [0, 1, 2])
def test_strays_and_a_root_too_high_change_nothing(tree, levels):
    strays = [
        ".DS_Store",
        "README.txt",
        "cover.png",
        "Thumbs.db",
        "._018.pkl",
        "__MACOSX/a/b/c.pkl",
    ]
    places = [tree, tree / "075", tree / "075/nm-01", tree / "075/nm-01/018"]
    for place in places:
        for name in strays:
            put(place / name, b"junk")
    put(tree / "labels.pkl", [1])
    (tree / "075/cl-01/000").mkdir(parents=True)
    put(tree / "075/cl-01/018/IMG_0042.jpg", b"junk")
    folder = SequenceFolder([tree, *tree.parents][levels])
    assert [sample["key"] for sample in folder.samples()] == KEYS
    assert folder.ignored == len(strays) * len(places) + 2


def test_walks_out_of_place_are_named(tree, tmp_path):
    with pytest.raises(UsageError, match=r"no pickles or pictures in <subject>.*It has bg-01"):
        SequenceFolder(tree / "075")
    with pytest.raises(UsageError, match="is not a folder"):
        SequenceFolder(tmp_path / "absent")
    put(tree / "075/nm-02/018.pkl", aligned(""))
    with pytest.raises(DataError, match="nm-02 is not a <subject>/<condition>/<view>/ folder"):
        SequenceFolder(tree)


def test_several_candidates_are_listed_until_files_chooses(tree):
    put(tree / KEYS[1] / "018-rgbs.pkl", b"")
    put_pictures(tree / KEYS[1], raw_masks(3))
    listed = r"3 candidates.*\n +018-rgbs.pkl.*\n +018.pkl.*\n +1.png and 2 more"
    with pytest.raises(UsageError, match=listed):
        SequenceFolder(tree)
    assert len(list(SequenceFolder(tree, files="*8.PKL").samples())) == len(KEYS)
    assert SequenceFolder(tree, files="*.png").keys == [KEYS[1]]
    with pytest.raises(UsageError, match=r"has no \*.npy"):
        SequenceFolder(tree, files="*.npy")


def test_every_bad_file_is_named_in_one_error_and_none_is_run(tree, capsys):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tree / "ran"),)

    put(tree / KEYS[1] / "018.pkl", b"")
    put(tree / KEYS[3] / "018.pkl", Hostile())
    put(tree / KEYS[4] / "018.pkl", np.zeros((3, 120, 160), np.uint8))
    named = r"(?s)Bad files.*: 3.*018.pkl is empty.*mkdir.*shows no person.*--skip-bad"
    with pytest.raises(DataError, match=named):
        list(SequenceFolder(tree).samples())
    with pytest.raises(DataError, match=r"018\.pkl is empty"):
        SequenceFolder(tree)[1]
    kept = [sample["key"] for sample in SequenceFolder(tree, skip_bad=True).samples()]
    assert kept == [KEYS[0], KEYS[2], KEYS[5]]
    assert "018.pkl is empty" in capsys.readouterr().err
    assert not (tree / "ran").exists()


def test_a_damaged_picture_is_named(tmp_path):
    picture = put_pictures(tmp_path, raw_masks(3)) / "2.png"
    whole = picture.read_bytes()
    for data, cause in [(whole[:80], "damaged"), (bytes(90), "not a picture"), (b"", "empty")]:
        picture.write_bytes(data)
        with pytest.raises(DataError, match=rf"2\.png is .*{cause}"):
            prepare_walk(tmp_path)


def test_a_partition_narrows_it_to_the_test_set(tree, tmp_path, capsys):
    path = partition(
        tmp_path, TRAIN_SET=["018"], TEST_SET=["075", "100", "124"], PROBE_SET=["100-nm-01-018"]
    )
    for root in (tree, tree.parent):  # a view is named as the training subject is
        folder = SequenceFolder(root, partition=path)
        assert (folder.keys, folder.probes) == (KEYS[2:], ["100/nm-01/018"])
    assert "lacks 1 of the partition's 3 test subjects" in capsys.readouterr().err
    assert SequenceFolder(tree).probes is None


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"TEST_SET": [75, 100]}, "has the subject '75', but .* has '075'"),
        ({"TEST_SET": "075"}, "expected an object with lists"),
        ({"TEST_SET": ["75", "100"]}, "has the subject '75', but .* has '075'"),
        ({"TEST_SET": ["601"]}, "none of the partition's test subjects"),
        ({"TRAIN_SET": ["075"]}, "needs a list named TEST_SET"),
    ],
)
def test_a_partition_that_does_not_fit_is_explained(tree, tmp_path, lists, message):
    with pytest.raises((UsageError, DataError), match=message):
        SequenceFolder(tree, partition=partition(tmp_path, **lists))


@pytest.mark.parametrize("ranks", [2, 7])
def test_ranks_get_each_walk_once(tree, monkeypatch, ranks):
    folder, seen = SequenceFolder(tree), []
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    for rank in range(ranks):
        monkeypatch.setenv("RANK", str(rank))
        seen += [sample["key"] for sample in folder.samples()]
    assert sorted(seen) == KEYS


def test_the_digest_follows_the_contents_and_not_the_place(tree, tmp_path):
    digest = SequenceFolder(tree).contents_digest()
    moved = tree.rename(tmp_path / "moved")
    assert SequenceFolder(moved, frame_size=32).contents_digest() == digest
    put(moved / KEYS[0] / "018.pkl", aligned("other"))
    assert SequenceFolder(moved).contents_digest() != digest


def test_a_model_sets_what_the_user_left_out(tree):
    cut = SequenceFolder(tree, frame_size=64).prepared(frame_size=(64, 44))
    assert np.array_equal(cut[0]["silhouette"], aligned(KEYS[0])[..., 10:54])
    assert SequenceFolder(tree).prepared(frame_size=32)[0]["silhouette"].shape == (4, 32, 32)
    with pytest.raises(UsageError, match=r"frame_size=128, but the model needs \(64, 44\)"):
        SequenceFolder(tree, frame_size=128).prepared(frame_size=(64, 44))
    with pytest.raises(UsageError, match="modality='rgb', but the model needs 'silhouette'"):
        SequenceFolder(tree, modality="rgb").prepared(modality="silhouette")


@pytest.mark.parametrize(
    ("name", "mode"),
    [("{}.png", None), ("walk-3-{}.PNG", "1"), ("{}.png", "P"), ("{}.bmp", "RGB"), ("{}.jpg", "L")],
)
def test_pictures_are_aligned_in_natural_order(tmp_path, name, mode):
    masks = raw_masks()
    put_pictures(tmp_path / "a/b/c", masks, name, mode)
    put(tmp_path / "a/b/c/preview.png", b"stray")
    put(tmp_path / "a/b/empty/preview.png", b"stray")
    put_pictures(tmp_path / "a/b/short", masks[:1], name, mode)
    assert SequenceFolder(tmp_path).keys == ["a/b/c", "a/b/short"]
    assert torch.equal(SequenceFolder(tmp_path)[0]["silhouette"], transforms.align(masks))


def test_one_walk_is_the_same_in_every_form(tmp_path):
    masks = raw_masks()
    np.save(tmp_path / "walk.npy", masks > 0)
    for number, mask in enumerate(masks):
        picture = Image.fromarray(mask // 255).convert("P")
        picture.putpalette([0, 0, 0, 128, 0, 0])
        put(tmp_path / f"palette/{number}.png", b"")
        picture.save(tmp_path / f"palette/{number}.png")
    forms = [
        masks // 255, masks > 0, masks / 255, torch.tensor(masks), list(torch.tensor(masks)),
        [mask[: 100 + number] // 255 for number, mask in enumerate(masks)],
        map(Image.fromarray, masks), tmp_path / "walk.npy", str(tmp_path / "palette"),
    ]  # fmt: skip
    for form in forms:
        assert torch.equal(prepare_walk(form), transforms.align(masks))


def test_raw_masks_of_under_40_pixels_are_dropped_and_aligned_ones_kept():
    masks = np.zeros((3, 64, 80), np.uint8)
    masks[1, :39, 5] = masks[2, :40, 5] = 255
    assert len(prepare_walk(masks)) == len(prepare_walk(masks[..., :64], align=True)) == 1
    masks[1:, :, 6] = 255
    assert np.array_equal(prepare_walk(masks[..., :64]), masks[..., :64])
    assert np.array_equal(prepare_walk(masks[..., :44])[..., 10:54], masks[..., :44])


def test_parsing_keeps_its_classes(tmp_path):
    classes = raw_masks(2) // 255 * np.where(np.arange(120) < 50, 5, 9)[:, None].astype(np.uint8)
    frames = prepare_walk(put_pictures(tmp_path / "png", classes), modality="parsing")
    assert frames.unique().tolist() == [0, 65, 117]
    with pytest.raises(DataError, match="does not keep class numbers"):
        prepare_walk(put_pictures(tmp_path / "jpg", classes, "{}.jpg"), modality="parsing")


def test_rgb_is_fitted_as_a_store_fits_it(tmp_path):
    video = np.random.default_rng(0).integers(16, 256, (3, 3, 40, 30), np.uint8)
    wanted = MODALITIES["rgb"].resize(video, Fit(32, 16, "frame"))
    last = video.transpose(0, 2, 3, 1)
    options = {"modality": "rgb", "rgb_size": (32, 16), "rgb_fit": "frame"}
    for form in (video, put(tmp_path / "a.pkl", last), put_pictures(tmp_path / "b", last)):
        assert np.array_equal(prepare_walk(form, **options), wanted)
    assert prepare_walk([last[0], last[1, 5:]], **options).shape == (2, 3, 32, 16)
    with pytest.raises(DataError, match=r"differing sizes\. Set rgb_size"):
        prepare_walk([last[0], last[1, 5:]], modality="rgb")


def test_poses_and_users_own_modalities_load_as_from_a_store():
    assert prepare_walk(np.ones((5, 56)), modality="pose").shape == (5, 17, 3)
    assert prepare_walk(np.ones((5, 7), np.float16), modality="heat").dtype == torch.float16


@pytest.mark.parametrize(
    ("walk", "message"),
    [
        ([], "zero frames"),
        (raw_masks()[0], r"but silhouette is uint8 \(T, H, W\)"),
        (raw_masks() / 300, "whole numbers"),
        (np.zeros((10_001, 2, 2), np.uint8), "the limit is 10,000"),
        (None, "A walk is an array"),
        ("absent", "no file or folder"),
    ],
)
def test_what_is_no_walk_is_explained(walk, message):
    with pytest.raises((UsageError, DataError), match=message):
        prepare_walk(walk)


def test_too_many_files_are_refused(tree, monkeypatch):
    monkeypatch.setattr("ccgr_data.sources.tree.MAX_FILES", 3)
    with pytest.raises(UsageError, match="over 3 files"):
        SequenceFolder(tree)
