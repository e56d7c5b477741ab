"""Crops that were stretched to a square get their shape back before a fit that keeps it."""

import numpy as np
import pytest
from PIL import Image

from ccgr_data import DataError, GaitDataset, UsageError, transforms
from ccgr_data.ingest import ingest
from ccgr_data.interop import SequenceFolder, prepare_walk
from ccgr_data.modalities import MODALITIES, Fit
from ccgr_data.sources.archives import open_source
from ccgr_data.sources.reader import read_walk
from ccgr_data.sources.tree import list_tree
from tests.sources.saving import KEY, put, put_pictures

SIZES = np.array([[160, 40], [150, 60], [120, 90]])
OPTIONS = {"modality": "rgb", "rgb_size": (64, 32)}
FILES = {
    "ccpg": ("03_1-rgbs.pkl", "03_1-ratios.pkl", SIZES[:, 1] / SIZES[:, 0]),
    "sustech1k": ("05-000-Camera-RGB_raw.pkl", "04-000-Camera-Ratios-HW.pkl", SIZES),
    "ccgr": ("003-0_3rgb_f-1-BG1.pkl", "000-0_3ratios_HW-1-BG1.pkl", SIZES),
}


def crop(height, width):
    """Red grows from left to right, and green from top to bottom."""
    green, red = np.meshgrid(*(np.linspace(40, 250, n) for n in (height, width)), indexing="ij")
    return np.stack([red, green, np.full_like(red, 90)], axis=-1).astype(np.uint8)


def squares(frames):
    return np.array([Image.fromarray(frame).resize((128, 128)) for frame in frames])


CROPS = [crop(*size) for size in SIZES]
SQUARES = squares(CROPS).transpose(0, 3, 1, 2)


def assert_true_shape(clip, rgb_fit):
    wanted = prepare_walk(CROPS, rgb_fit=rgb_fit, **OPTIONS)
    assert (clip.int() - wanted).abs().max() <= 4


@pytest.mark.parametrize("dataset", FILES)
@pytest.mark.parametrize("rgb_fit", ["frame", "person", "stretch"])
def test_rgb_is_fitted_as_the_crops_would_be(tmp_path, dataset, rgb_fit):
    rgb, name, ratios = FILES[dataset]
    file = put(tmp_path / KEY / rgb, SQUARES)
    put(file.with_name(name), ratios)
    assert_true_shape(SequenceFolder(tmp_path, rgb_fit=rgb_fit, **OPTIONS)[0]["rgb"], rgb_fit)
    for walk in (file, file.parent):
        assert_true_shape(prepare_walk(walk, rgb_fit=rgb_fit, **OPTIONS), rgb_fit)


@pytest.mark.parametrize(
    ("ratios", "message"),
    [
        (None, "rgbs.pkl has crops that were stretched to a square, but no ratios"),
        (SIZES[:2], "rgbs.pkl has 3 frames, but .*ratios.pkl' has 2"),
        (np.array([0.4, np.nan, 0.5]), "ratios.pkl holds float64 .* ratios are positive"),
        (SIZES / 7, r"ratios.pkl holds float64 \(3, 2\)"),
    ],
)
def test_stretched_rgb_without_good_ratios_is_refused(tmp_path, ratios, message):
    file = put(tmp_path / "090-rgbs.pkl", SQUARES)
    if ratios is not None:
        put(tmp_path / "090-ratios.pkl", ratios)
    with pytest.raises(DataError, match=message):
        prepare_walk(file, rgb_fit="frame", **OPTIONS)
    assert_true_shape(prepare_walk(file, **OPTIONS), "stretch")


def test_frames_that_kept_their_aspect_are_left_alone(tmp_path):
    put(tmp_path / "090-ratios.pkl", SIZES)
    found = prepare_walk(
        put(tmp_path / "090-aligned-rgbs.pkl", SQUARES), rgb_fit="frame", **OPTIONS
    )
    np.testing.assert_array_equal(found, MODALITIES["rgb"].resize(SQUARES, Fit(64, 32, "frame")))


def test_stretched_masks_get_their_shape_before_they_are_aligned(tmp_path):
    masks = [np.pad(np.full((h - 20, w - 20), 255, np.uint8), 10) for h, w in SIZES]
    file = put(tmp_path / "090-sils.pkl", squares(masks))
    with pytest.raises(DataError, match="stretched to a square"):
        prepare_walk(file)
    put(tmp_path / "090-ratios.pkl", FILES["ccpg"][2])
    widths = [
        (frames[:, 32] > 127).sum(1) for frames in (prepare_walk(file), transforms.align(masks))
    ]
    assert (widths[0] - widths[1]).abs().max() <= 1


def test_pictures_of_differing_sizes_are_stored_with_their_aspect(tmp_path):
    put_pictures(tmp_path / KEY, CROPS)
    walk = list_tree([open_source(tmp_path)], None, files={"rgb": "*"}).walks["rgb"][KEY]
    stored = read_walk(walk, MODALITIES["rgb"], None)
    assert stored.shape == (3, 3, 160, 120)
    for rgb_fit in ("frame", "person"):
        found, wanted = (prepare_walk(w, rgb_fit=rgb_fit, **OPTIONS) for w in (stored, CROPS))
        assert (found.float() - wanted).abs().mean() < 3  # the padding's edge is resampled


@pytest.mark.parametrize("dataset", ["ccpg", "sustech1k"])
def test_a_store_restores_them_as_a_folder_does(tmp_path, dataset):
    rgb, name, ratios = FILES[dataset]
    keys = [KEY, "001/nm-02/090", "001/nm-03/090"]
    for key, order in zip(keys, ([0, 1, 2], [2, 0, 1], [1, 2, 0]), strict=True):
        put(tmp_path / "tree" / key / rgb, SQUARES[order])
        put(tmp_path / "tree" / key / name, ratios[order])
    folder = SequenceFolder(tmp_path / "tree", rgb_fit="frame", **OPTIONS)
    wanted = [sample["rgb"] for sample in folder.samples()]
    (tmp_path / "tree" / keys[2] / name).unlink()
    partition = put(tmp_path / "partition.json", b'{"TRAIN_SET": ["001"], "TEST_SET": ["002"]}')
    ingest(tmp_path / "tree", tmp_path / "store", dataset=dataset, partition=partition)

    def load(**options):
        return GaitDataset(tmp_path / "store", split="all", **OPTIONS, **options)

    [batch] = load(rgb_fit="frame", keys=keys[:2]).batches(2)
    np.testing.assert_array_equal(batch["rgb"], [wanted[keys.index(key)] for key in batch["key"]])
    for frame in load(rgb_fit="frame", frames=7)[keys[1]]["rgb"]:
        assert any(frame.equal(one) for one in wanted[1])
    with pytest.raises(UsageError, match=f"{keys[2]} .* stretched to a square, and ratios for 0"):
        load(rgb_fit="person")[keys[2]]
    assert load(rgb_fit="stretch")[keys[2]]["rgb"].shape == (3, 3, 64, 32)
