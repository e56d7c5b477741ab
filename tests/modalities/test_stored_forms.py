"""What the modalities accept from users' files, and the names that they may have."""

import io
import pickle

import numpy as np
import pytest
from hypothesis import given, settings

from ccgr_data import DataError, UsageError
from ccgr_data.ingest import ingest
from ccgr_data.ingest.ccgr.paths import identify, leftover
from ccgr_data.modalities import MODALITIES, check_derived_name, modality_name
from ccgr_data.modalities.derived import DTYPES, Derived, Description, Undescribed, can_be_picture
from ccgr_data.sources.convert import read_sequence
from tests import trees
from tests.fuzzing import mutations

CLASSES = np.random.default_rng(0).integers(0, 20, (4, 8, 8))
VIEW = ("1", "AS1", "180_1.avi")


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32])
def test_class_numbers_give_the_same_store_as_grey_values(tmp_path, dtype):
    for name, maps in {"classes": CLASSES.astype(dtype), "grey": np.uint8(CLASSES * 13)}.items():
        trees.put(tmp_path / name, trees.KEYS[0], "parsing", maps)
        ingest(tmp_path / name, tmp_path / f"{name}-store")
    assert trees.store_files(tmp_path / "classes-store") == trees.store_files(
        tmp_path / "grey-store"
    )


@pytest.mark.parametrize(
    ("values", "stored"),
    [
        ([0, 5, 19, 255], [0, 65, 247, 255]),  # 255 is a parser's "ignore"
        ([0, 2, 5, 5, 13], [0, 26, 65, 65, 169]),  # a face is the highest class
        ([0, 1], [0, 13]),
        ([0, 13], None),  # only a hat
        ([0, 6, 13, 13, 13], None),  # a hat with resized edges
        ([0, 7, 13, 20], None),
        ([0, 7, 65, 255], None),
        ([0, 255], None),
        ([0], None),
    ],
)
def test_which_parsing_maps_hold_class_numbers(values, stored):
    result = MODALITIES["parsing"].as_stored(np.uint8([[values]]))
    np.testing.assert_array_equal(result, np.uint8([[stored or values]]), strict=True)


@pytest.mark.parametrize(
    ("name", "modality"),
    [
        ("180_1heat-1-AS1.pkl", "heat"),
        ("1-AS1-180_1.avi-HEAT.npy", "heat"),
        ("180_1pose_heat-1-AS1.npy", "heat"),
        ("heat_v2.npy", "heat_v2"),
        ("180_1sil-1-AS1.pkl", "silhouette"),
        ("180_1sil-1-AS1.npy", None),
        ("wheat.npy", None),
    ],
)
def test_files_tagged_with_a_users_modality(name, modality):
    found = identify((*VIEW, name), ("heat", "heat_v2", "as1"))
    assert (found and found[0]) == modality


def test_a_tag_that_was_not_asked_for_and_an_unfinished_file():
    with pytest.raises(DataError, match="give --modality NAME"):
        identify((*VIEW, "heat.pkl"))
    with pytest.raises(DataError, match="both flow and heat"):
        identify((*VIEW, "heat-flow.pkl"), ("heat", "flow"))
    assert leftover((*VIEW, "heat.npy.part"), ("heat",)).modality == "heat"


@pytest.mark.parametrize("dtype", [*DTYPES, ">f2"])
@pytest.mark.parametrize("save", [npy, pickle.dumps])
def test_a_users_array_keeps_its_type(dtype, save):
    array = np.asfortranarray(CLASSES.astype(dtype))
    stored = read_sequence(Undescribed("heat"), "heat", save(array))
    np.testing.assert_array_equal(stored, array.astype(array.dtype.name), strict=True)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (npy(np.array([print], object)), "only numbers"),
        (npy(CLASSES)[:-8], "cut short"),
        (npy(CLASSES) * 2, "more than one array"),
        (npy(CLASSES[:0]), "zero frames"),
        (npy(np.float32(1)), r"holds float32 \(\)"),
    ],
    ids=range(5),
)
def test_a_bad_npy_file_is_named(data, cause):
    with pytest.raises(DataError, match=cause):
        read_sequence(Undescribed("heat"), "heat.npy", data)


@settings(max_examples=300)
@given(mutations(npy(np.uint8(CLASSES[:2, :2]))))
@pytest.mark.filterwarnings("ignore")  # NumPy's, about damaged headers
def test_a_damaged_npy_file_gives_a_sequence_or_our_own_error(data):
    try:
        assert len(read_sequence(Undescribed("heat"), "heat.npy", data)) > 0
    except DataError as error:
        assert len(str(error)) < 400


@pytest.mark.parametrize(
    "name",
    ["", "../x", "a.b", "Heat", "2d", "x" * 33, "heat\n", "sils", "label", "x_length", "nul", 3],
)
def test_names_that_cannot_be_a_folder_and_a_field_are_refused(name):
    with pytest.raises(UsageError):
        check_derived_name(name)


def test_a_name_is_normalised_without_a_store():
    assert list(map(modality_name, [" Sil", "RGB", "Heat_2"])) == ["silhouette", "rgb", "heat_2"]
    with pytest.raises(UsageError, match="Unknown modality 'a/b'"):
        modality_name("a/b")


@pytest.mark.parametrize(
    ("dtype", "shape", "cropped"),
    [
        ("uint8", (64, 64), (64, 44)),
        ("uint8", (2, 64, 64), (2, 64, 44)),
        ("uint8", (3, 64, 64), (3, 64, 64)),
        ("uint8", (17, 3, 2), None),
        ("float16", (512,), None),
        ("int64", (), None),
    ],
)
def test_only_pictures_are_cropped_scaled_and_drawn(dtype, shape, cropped):
    picture = can_be_picture(shape, np.dtype(dtype))
    modality = Derived("x", Description(dtype=dtype, frame_shape=shape, picture=picture))
    clip = np.full((3, *shape), 200, dtype)
    assert modality.crop(clip).shape[1:] == (cropped or shape)
    assert modality.is_image == modality.can_draw == bool(cropped)
    if picture:
        assert modality.draw(clip[0], 16).getpixel((8, 8))[:2] == (200, 200)
