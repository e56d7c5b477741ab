"""What users' folders really hold."""

import json
import os
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ccgr_data import CCGR, DataError, catalog
from ccgr_data.catalog.keys import format_key
from ccgr_data.ingest.ccgr import paths as layout
from ccgr_data.modalities import MODALITIES
from ccgr_data.verify import verify
from tests import trees
from tests.trees import array_for, put, store_files, write_tree

KEYS = trees.KEYS[::5]
KEY = KEYS[0]


@pytest.fixture
def source(tmp_path):
    return write_tree(tmp_path / "CCGR", KEYS)


@pytest.fixture
def same_store(ccgr, tmp_path):
    """Checks that sources give the store of a clean tree. Returns the command's result."""
    ccgr("ingest", write_tree(tmp_path / "clean", KEYS), "--to", tmp_path / "expected")

    def check(*sources):
        result = ccgr("ingest", *sources, "--to", tmp_path / "store")
        assert result.code == 0, result.err
        assert store_files(tmp_path / "store") == store_files(tmp_path / "expected")
        return result

    return check


@pytest.mark.parametrize("name", trees.NAMES)
def test_every_layout(same_store, tmp_path, name):
    same_store(write_tree(tmp_path / "tree", KEYS, layout=name))


def test_clutter_is_ignored_and_counted(same_store, source):
    view = trees.path_for(source, KEY, "silhouette")
    clutter = [view.with_name(f"._{view.name}"), source / "1/ratios.pkl"]
    for folder in (source, *view.parents[:3]):
        clutter += [folder / name for name in (".DS_Store", "Thumbs.db", "README", "me.png")]
    for path in clutter:
        path.write_bytes(b"junk")
    shutil.copytree(source / "1", source / "__MACOSX" / "1")
    assert f"{len(clutter) + 1} other files ignored" in same_store(source).err


def test_a_root_two_levels_too_high_with_spaces_and_chinese(same_store, tmp_path):
    write_tree(tmp_path / "步态 数据 [1]" / "CCGR_MINI_SIL_PAR_POSE" / "CCGR-MINI", KEYS)
    same_store(tmp_path / "步态 数据 [1]")


def test_renamed_folders(same_store, source):
    for path in sorted(source.rglob("*"), reverse=True):
        name = path.name.lower().removesuffix(".avi")
        path.rename(path.with_name(name.zfill(4) if path.parent == source else name))
    same_store(source)


def test_links_and_loops(same_store, source, tmp_path):
    linked = tmp_path / "linked"
    linked.mkdir()
    for subject in source.iterdir():
        (linked / subject.name).symlink_to(subject)
    (source / "1" / "up").symlink_to(source / "1")
    (source / "2" / "back").symlink_to(linked)
    same_store(linked, source)  # every file is reached twice


def test_subjects_named_one_by_one(same_store, source):
    same_store(*source.iterdir())


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_archives(same_store, source, tmp_path, kind):
    same_store(shutil.make_archive(tmp_path / "download", kind, tmp_path, "CCGR"))


def test_a_zip_with_windows_paths(same_store, source, tmp_path):
    with zipfile.ZipFile(tmp_path / "windows.zip", "w") as archive:
        for path in source.rglob("*.pkl"):
            archive.writestr("\\".join(path.parts[-5:]), path.read_bytes())
    same_store(tmp_path / "windows.zip")


def test_a_tar_with_hard_links(same_store, source, tmp_path):
    os.link(trees.path_for(source, KEY, "pose"), source / "0-first.bin")
    same_store(shutil.make_archive(tmp_path / "download", "tar", source))


@pytest.mark.parametrize("kind", ["gztar", "xztar"])
def test_other_archives_say_what_to_do(ccgr, source, tmp_path, kind):
    result = ccgr(
        "ingest", shutil.make_archive(tmp_path / "a", kind, source), "--to", tmp_path / "s"
    )
    assert result.code == 2
    assert "Unpack it first" in result.err


@pytest.mark.parametrize("past_a_header", [0, 100, 700])
def test_a_tar_that_is_cut_short(ccgr, source, tmp_path, past_a_header):
    path = shutil.make_archive(tmp_path / "download", "tar", source)
    with tarfile.open(path) as archive:
        member = [member for member in archive if member.isfile()][5]
    os.truncate(path, member.offset + past_a_header)
    result = ccgr("ingest", path, "--to", tmp_path / "store")
    assert (result.code, "cut short" in result.err) == (1, True)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    "save",
    [
        list,
        lambda array: array.astype(np.float32),
        lambda array: array.astype(">i8"),
        np.asfortranarray,
        *(lambda array, n=n: pickle.dumps(array, n) for n in (2, 3, 5)),
    ],
)
def test_other_ways_to_save_the_same_values(same_store, source, save):
    put(source, KEY, "silhouette", save(array_for(KEY, "silhouette")))
    same_store(source)


def test_pose_already_in_joints(ccgr, tmp_path):
    put(tmp_path / "tree", KEY, "pose", array_for(KEY, "pose")[:, 5:].reshape(-1, 17, 3))
    ccgr("ingest", tmp_path / "tree", "--to", tmp_path / "store")
    pose = CCGR(tmp_path / "store", modality="pose")[KEY]["pose"]
    np.testing.assert_array_equal(pose, trees.expected(KEY, "pose"))


GOOD = pickle.dumps(array_for(KEY, "silhouette"))
RAGGED = [np.zeros((6, 64), np.uint8), np.zeros((7, 64), np.uint8)]


@pytest.mark.parametrize(
    ("modality", "content", "cause"),
    [
        ("silhouette", b"", "is empty"),
        ("silhouette", bytes(500), "all NUL bytes"),
        ("silhouette", GOOD[:-40], "cut short"),
        ("silhouette", b"<html>Quota exceeded</html>", "not a valid pickle"),
        ("silhouette", np.zeros((0, 64, 64), np.uint8), "zero frames"),
        ("silhouette", pickle.dumps(np.zeros((0, 64, 64), np.uint8), 2), "zero frames"),
        ("silhouette", [], "zero frames"),
        ("silhouette", {"frames": 1}, "holds a dict"),
        ("silhouette", np.full((2, 6, 64), 0.5), "whole numbers from 0 to 255"),
        ("silhouette", np.full((2, 6, 64), 256), "whole numbers from 0 to 255"),
        ("silhouette", RAGGED, "frame 1 is (7, 64), expected (6, 64)"),
        ("silhouette", np.array(RAGGED, object), "frame 1 is (7, 64), expected (6, 64)"),
        ("silhouette", np.zeros((2, 56)), "(2, 56), but silhouette is uint8 (T, H, W)"),
        ("pose", np.zeros((2, 64, 64), np.uint8), "(2, 64, 64), but pose is float (T, 56)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_the_rest_is_done(ccgr, source, tmp_path, modality, content, cause):
    name = put(source, KEY, modality, content).relative_to(source).as_posix()
    result = ccgr("ingest", source, "--to", tmp_path / "store")
    assert result.code == 1
    assert any(name in line and cause in line for line in result.err.splitlines())
    loaded = CCGR(tmp_path / "store", modality=modality, split="all").table["key"].to_pylist()
    assert loaded == KEYS[1:]


def test_skip_bad_records_gaps_until_they_are_mended(ccgr, same_store, source, tmp_path):
    put(source, KEY, "silhouette", b"")
    assert ccgr("ingest", source, "--to", tmp_path / "store").code == 1
    assert ccgr("ingest", source, "--to", tmp_path / "store").code == 1
    assert ccgr("ingest", source, "--to", tmp_path / "store", "--skip-bad").code == 0
    [gap] = json.loads((tmp_path / "store/manifest.json").read_text())["gaps"]
    assert (gap["key"], gap["cause"]) == (KEY, "is empty")
    assert "Accepted gap" in ccgr("verify", tmp_path / "store").out
    put(source, KEY, "silhouette", array_for(KEY, "silhouette"))
    same_store(source)


def test_odd_sequences_are_stored_and_counted(ccgr, tmp_path):
    pose = array_for(KEY, "pose", frames=98)
    pose[3, 9] = np.nan
    put(tmp_path / "tree", KEY, "pose", pose)
    put(tmp_path / "tree", KEY, "silhouette", array_for(KEY, "silhouette", frames=89))
    put(tmp_path / "tree", "0803/BG/L1-000", "silhouette", array_for(KEY, "silhouette", frames=1))
    assert ccgr("ingest", tmp_path / "tree", "--to", tmp_path / "store").code == 0
    result = verify(tmp_path / "store")
    assert (result.ok, result.unequal_lengths, result.coverage["pose"].with_nan) == (True, 1, 1)
    assert result.coverage["silhouette"].one_frame == 1
    assert result.coverage["silhouette"].subjects_not_in_catalog == [803]
    assert CCGR(tmp_path / "store", split="test").subjects == (803,)
    assert CCGR(tmp_path / "store", modality="pose")[0]["pose"].isnan().sum() == 1


@pytest.mark.parametrize(
    ("path", "named"),
    [
        ("1/XX1/0_3.avi/0_3sil-1-XX1.pkl", "1/XX1 is not in the catalog. Unknown walk 'XX1'"),
        ("1/BG1/10_3.avi/10_3sil.pkl", "1/BG1/10_3.avi is not in the catalog. Unknown view"),
        ("1001/BG1/0_3.avi/0_3sil.pkl", "1001 is not in the catalog"),
        ("1/BG1/90_2.avi/90_2sil.pkl.part", "not fully downloaded"),
        ("1/BG1/0_3.avi/0_3.pkl", "does not say which"),
        ("1/BG1/0_3sil-1-BG1.pkl", "lies in a walk's folder"),
    ],
)
def test_data_that_cannot_be_placed_is_a_fault(ccgr, source, tmp_path, path, named):
    (source / path).parent.mkdir(parents=True, exist_ok=True)
    (source / path).write_bytes(GOOD)
    result = ccgr("ingest", source, "--to", tmp_path / "store")
    assert result.code == 1
    assert named in result.err


def test_a_dangling_link_is_a_fault(ccgr, source, tmp_path):
    (source / "5").symlink_to(tmp_path / "unmounted")
    result = ccgr("ingest", source, "--to", tmp_path / "store")
    assert (result.code, "5 cannot be read" in result.err) == (1, True)


def test_an_oversized_file_is_refused_unread(ccgr, source, tmp_path):
    os.truncate(trees.path_for(source, KEY, "pose"), 2**30 + 1)
    assert "the limit is 1,073,741,824" in ccgr("ingest", source, "--to", tmp_path / "store").err


def test_an_archive_inside_a_folder_is_not_mistaken_for_nothing(ccgr, tmp_path):
    (tmp_path / "downloads").mkdir()
    (tmp_path / "downloads/CCGR.zip").write_bytes(b"PK")
    result = ccgr("ingest", tmp_path / "downloads", "--to", tmp_path / "store")
    assert (result.code, "Archives must be named" in result.err) == (2, True)


def test_every_name_of_the_catalog_is_recognised(tmp_path):
    for walk, view in zip(catalog.WALKS, catalog.VIEWS * 2, strict=False):
        key = f"0007/{walk.name}/{view.name}"
        for modality in MODALITIES:
            for name in trees.NAMES:
                found, code = layout.identify(trees.path_for(tmp_path, key, modality, name).parts)
                assert (found, format_key(code)) == (modality, key)


_PIECES = st.sampled_from(["1", "BG1", "0_3", ".avi", "over", "sil", "rgb", ".pkl", "-", "²"])


@settings(max_examples=500)
@given(st.lists(st.lists(_PIECES | st.text(max_size=3), max_size=3).map("".join), max_size=5))
def test_any_path_is_placed_ignored_or_refused(parts):
    try:
        found = layout.identify(parts)
    except DataError:
        return
    assert found is None or format_key(found[1]).count("/") == 2
