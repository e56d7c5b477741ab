import numpy as np
import pytest
from PIL import Image, ImageColor, ImageSequence

from ccgr_data import catalog
from ccgr_data.catalog.selection import GridSelection
from ccgr_data.modalities import MODALITIES
from ccgr_data.modalities.parsing import CLASS_COLOURS
from ccgr_data.roots import open_store
from ccgr_data.viewing.sheet import draw_sheet


@pytest.fixture
def show(ccgr, uneven, tmp_path):
    return lambda name, *arguments: ccgr("show", uneven, "--out", str(tmp_path / name), *arguments)


def grey_tiles(picture):
    """The (row, column) of each 64 x 64 tile's centre, by its grey."""
    pixels = np.asarray(picture.convert("RGB"))
    greys = np.where((pixels == pixels[..., :1]).all(axis=2), pixels[..., 0], 0)
    found = np.flatnonzero(np.bincount(greys.ravel()) >= 64 * 64)[1:]
    return {int(grey): np.median(np.argwhere(greys == grey), axis=0) for grey in found}


def test_one_walk_is_laid_out_by_layer_and_angle(show, tmp_path):
    assert show("a.png", "--subjects", "1").code == 0
    tiles = grey_tiles(Image.open(tmp_path / "a.png"))
    assert len(tiles) == 33
    rows, columns = (sorted(set(axis)) for axis in zip(*tiles.values(), strict=True))
    for view in catalog.VIEWS:
        row, column = tiles[5 * (view.number + 1) + 1]
        assert rows.index(row) == view.layer - 1
        assert columns.index(column) * 22.5 == (90 if view.angle is None else view.angle)


def test_a_sheet_spreads_its_frames_over_the_sequence(show, tmp_path):
    show("a.png", "--split", "test")
    tiles = grey_tiles(Image.open(tmp_path / "a.png"))
    assert sorted(tiles, key=lambda grey: tiles[grey][1]) == [26, 28, 30, 32]


def test_a_gif_plays_in_order_and_loops_short_sequences(show, tmp_path):
    show("a.gif", "--covariates", "NM2,BG-TC", "--frames", "5")
    with Image.open(tmp_path / "a.gif") as animation:
        pages = [list(grey_tiles(page)) for page in ImageSequence.Iterator(animation)]
    assert pages == [[5 + step % 2, 25 + step] for step in range(5)]


@pytest.mark.parametrize(("name", "kind"), [("a.PNG", "PNG"), ("a.jpg", "JPEG"), ("a.gif", "GIF")])
def test_the_ending_picks_the_format_for_modalities_of_any_length(show, tmp_path, name, kind):
    assert show(name, "--modality", "sil,pose", "--modality", "rgb").code == 0
    with Image.open(tmp_path / name) as picture:
        assert picture.format == kind and picture.height > 3 * 64


def test_it_says_how_many_it_left_out(show):
    result = show("a.png", "--limit", "10")
    assert "Drew 10 sequences" in result.err and "Left out 26" in result.err
    assert "Left out" not in show("a.png").err


def test_a_sample_of_a_regular_grid_is_varied_and_repeatable():
    store, selection = open_store("demo://"), GridSelection({"covariates": "NM1"})
    first, second = (draw_sheet(store, selection, limit=18) for _ in range(2))
    assert first == second
    assert len({key.split("/")[2] for key in first.shown}) > 8


def test_only_synthetic_pictures_carry_the_warning(uneven):
    for root in (uneven, "demo://"):
        [page] = draw_sheet(open_store(root), GridSelection({}), limit=1).pages
        red, _, blue = np.asarray(page, int).T
        assert (red - blue > 100).any() == (root == "demo://")


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("a.bmp", [], "must end in one of .png"),
        ("a.png", ["--modality", "par,pose"], "No sequence has all"),
        ("a.png", ["--covariates", "UB"], "The selection is empty"),
        ("a.png", ["--size", "1024", "--frames", "8"], "Lower --limit"),
    ],
)
def test_a_refusal_leaves_an_earlier_file_alone(show, tmp_path, name, arguments, message):
    (tmp_path / name).write_text("earlier")
    result = show(name, *arguments)
    assert result.code == 2 and message in result.err
    assert (tmp_path / name).read_text() == "earlier"


def test_each_parsing_class_has_its_own_colour_and_other_values_are_white():
    colours = [ImageColor.getrgb(CLASS_COLOURS[name]) for name in catalog.PARSING_CLASSES]
    assert len({*colours, (255, 255, 255)}) == 21
    tile = MODALITIES["parsing"].draw(np.arange(256, dtype=np.uint8).reshape(16, 16), 16)
    expected = [[255] * 3 if grey % 13 else list(colours[grey // 13]) for grey in range(256)]
    assert np.asarray(tile).reshape(256, 3).tolist() == expected


def test_frames_keep_their_proportions():
    red = np.zeros((3, 40, 20), np.uint8)
    red[0] = 255
    tile = MODALITIES["rgb"].draw(red, 64)
    assert (tile.getbbox(), tile.getpixel((32, 32))) == ((16, 0, 48, 64), (255, 0, 0))
    assert MODALITIES["silhouette"].draw(np.ones((900, 1), np.uint8), 64).size == (64, 64)


def test_a_skeleton_leaves_out_joints_that_were_not_found():
    joints = np.random.default_rng(0).uniform(0.1, 1, (17, 3))
    whole = MODALITIES["pose"].draw(joints, 64)
    assert whole.getbbox()
    assert MODALITIES["pose"].draw(np.append([9] * 5, joints * [512, 512, 1]), 64) == whole
    joints[9] = np.nan
    partial = MODALITIES["pose"].draw(joints, 64)
    joints[9] = [1e6, 1e6, 0]
    assert MODALITIES["pose"].draw(joints, 64) == partial != whole
    assert MODALITIES["pose"].draw(np.zeros(56), 64).getbbox() is None
    assert MODALITIES["pose"].draw(np.ones(56), 64).getbbox()
