"""Missing or doubtful data is never passed over in silence. Harmless files never stop a run."""

import shutil
import struct
import zipfile

import numpy as np
import pytest

from ccgr_data import CCGR
from ccgr_data.ingest import ingest
from ccgr_data.sources import unpickle
from ccgr_data.store import Location, Store
from tests import processes, trees
from tests.trees import array_for, put, store_files, write_tree

KEYS = ["0001/BG/L1-000", "0001/CL/L1-090", "0003/BG/L1-000"]
KEY = KEYS[0]
FILE = "1/BG1/0_3.avi/0_3sil-1-BG1.pkl"
EMPTY_VIEW = "1/NM1/90_3.avi"


@pytest.fixture
def source(tmp_path):
    return write_tree(tmp_path / "CCGR", KEYS, ["silhouette"])


def add(source, *names):
    for name in names:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes((source / FILE).read_bytes())


def stored_keys(root):
    return CCGR(root, split="all").table["key"].to_pylist()


@pytest.mark.parametrize(
    ("name", "blamed", "cause"),
    [
        *(
            (f"{EMPTY_VIEW}/{name}", None, "not fully downloaded")
            for name in (
                "90_3sil-1-NM1.pkl.baiduyun.p.downloading",
                "1-NM1-90_3.avi-sil.pkl.!qB",
                "90_3rgb_f-1-NM1.avi.xltd",
                ".90_3sil-1-NM1.pkl.Xq3rZ1",
            )
        ),
        ("1/BG1/0_3.avi/0_3par-1-BG1.pkl.qkdownloading", None, "not fully downloaded"),
        *(
            (name, None, "is still packed")
            for name in (
                *("2.zip", "0002.tar.gz", "2.7z.001", "2.part1.rar", "2.zip.crdownload"),
                *("101-200.zip", "1/NM1.zip", "1/BG1/90_3.avi.7z", "2/2.zip"),
            )
        ),
        (f"{EMPTY_VIEW}/x.pkl.baiduyun.p.downloading", EMPTY_VIEW, "none is a pickle"),
        ("1/XX1/0_3.avi/0_3sil.pkl.part", "1/XX1", "is not in the catalog"),
        (f"{EMPTY_VIEW}/90_3sil.npy", EMPTY_VIEW, "none is a pickle"),
        (f"{EMPTY_VIEW}/frames/001.png", EMPTY_VIEW, "none is a pickle"),
        (f"{EMPTY_VIEW}/0_3sil-601-BG1.pkl", None, "subject 601 and walk 'BG1' and view '0_3'"),
        (f"{EMPTY_VIEW}/601-NM1-90_3.avi-sil.pkl", None, "subject 601, unlike"),
        (f"{EMPTY_VIEW}/002-1-NM2-90_3-sil.pkl", None, "walk 'NM2', unlike"),
        (f"{EMPTY_VIEW}/oversil.pkl", None, "--trust-folders"),
    ],
)
def test_what_stands_in_the_place_of_data_is_a_fault(source, tmp_path, name, blamed, cause):
    add(source, name)
    [fault] = trees.faults_of(source, tmp_path / "store")
    assert (fault.source, cause in fault.cause) == (blamed or name, True)
    assert stored_keys(tmp_path / "store") == KEYS


def test_what_lies_beside_its_finished_self_is_ignored_and_can_be_listed(ccgr, source, tmp_path):
    names = [f"{FILE}.baiduyun.p.downloading", f"{FILE}.gz", "1.zip", "1/BG1.rar", "zips/3.7z"]
    names += ["1-3.zip", "CCGR.zip", "2.png", f"{EMPTY_VIEW}/.DS_Store", f"{EMPTY_VIEW}/README"]
    add(source, *names, "#recycle/2.zip", "#snapshot/daily/" + FILE, "@Recycle/" + FILE + ".part")
    result = ccgr("ingest", source, "--to", tmp_path / "store", "--list-ignored")
    assert result.code == 0, result.err
    listed = (*names, "#recycle", "#snapshot", "@Recycle")
    assert result.out.splitlines() == sorted(f"{source}/{name}" for name in listed)


def test_one_modality_does_not_stand_for_anothers_archive(source, tmp_path):
    write_tree(source / "poses", KEYS[:1], ["pose"])
    add(source, "poses/3.zip")
    assert [fault.source for fault in trees.faults_of(source, tmp_path / "store")] == [
        "poses/3.zip"
    ]


def test_ranks_agree_on_faults_and_ignored_files(ccgr, source, tmp_path):
    write_tree(source, ["0004/BG/L1-000"], ["silhouette"])
    add(source, "2.zip", "3.zip", "4-5.zip", "1/BG1/a.txt", "4/BG1/a.txt", f"{EMPTY_VIEW}/1.png")
    options = ["ingest", source, "--skip-bad", "--list-ignored", "--list-faults", "--to"]
    out, _ = processes.ranks(2, "-m", "ccgr_data", *options, tmp_path / "ranks")
    alone = ccgr(*options, tmp_path / "alone").out.splitlines()
    assert (out.splitlines()[-6:], len(alone)) == (alone, 6)
    assert store_files(tmp_path / "ranks") == store_files(tmp_path / "alone")


def test_accepted_gaps_go_when_their_data_comes(source, tmp_path):
    add(source, "2.zip", f"{EMPTY_VIEW}/001.png")
    for keys, gaps in (([], 2), (["0002/BG/L1-000"], 1), (["0001/NM1/L1-090"], 0)):
        ingest(write_tree(source, keys, ["silhouette"]), tmp_path / "store", skip_bad=True)
        assert len(Store(Location(tmp_path / "store")).manifest.gaps) == gaps


def test_folders_can_be_trusted_over_names(ccgr, source, tmp_path):
    add(source, f"{EMPTY_VIEW}/0_3sil-601-BG1.pkl")
    assert ccgr("ingest", source, "--to", tmp_path / "store", "--trust-folders").code == 0
    assert "0001/NM1/L1-090" in stored_keys(tmp_path / "store")


def test_copies_are_stored_once_unless_they_differ(source, tmp_path):
    add(source, FILE.replace(".pkl", " (1).pkl"))
    put(
        shutil.copytree(source, tmp_path / "copy"),
        KEY,
        "silhouette",
        list(array_for(KEY, "silhouette")),
    )
    assert not ingest([source, tmp_path / "copy"], tmp_path / "store").faults
    assert stored_keys(tmp_path / "store") == KEYS
    put(tmp_path / "copy", KEY, "silhouette", array_for(KEY, "parsing"))
    [fault] = trees.faults_of([source, tmp_path / "copy"], tmp_path / "other")
    assert (fault.key, "differs from 'CCGR/1/BG1" in fault.cause) == (KEY, True)
    assert stored_keys(tmp_path / "other") == KEYS[1:]


def test_a_long_list_is_summed_up_by_cause(ccgr, source, tmp_path):
    for number, key in enumerate(trees.KEYS[:30]):
        put(source, key, "pose", np.zeros((1 + number, 7)))
    put(source, KEY, "parsing", b"")
    result = ccgr("ingest", source, "--to", tmp_path / "store", "--list-faults")
    assert (result.err.count("but pose is"), result.out.count("but pose is")) == (3, 30)
    assert "27 more with this cause" in result.err and "is empty" in result.err


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_a_silhouette_of_0_and_1_loads_as_0_and_255(tmp_path, dtype):
    mask = array_for(KEY, "silhouette") > 100
    for modality in ("silhouette", "parsing")[: 1 if dtype is bool else 2]:
        put(tmp_path / "tree", KEY, modality, mask.astype(dtype))
    assert not ingest(tmp_path / "tree", tmp_path / "store").faults
    np.testing.assert_array_equal(CCGR(tmp_path / "store")[0]["silhouette"], 255 * mask)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [(10, 9, "Deflate64"), (34, 1, "split zip"), (None, 0, "split zip")],
)
def test_a_zip_that_cannot_be_read_gets_one_message(ccgr, source, tmp_path, field, value, cause):
    path = tmp_path / "CCGR.zip"
    shutil.make_archive(tmp_path / "CCGR", "zip", source)
    data = bytearray(path.read_bytes())
    if field is None:  # the last piece of a file that was simply cut up
        del data[:1000]
    else:  # the method or the disk of the last entry in the table of contents
        struct.pack_into("<H", data, data.rindex(zipfile.stringCentralDir) + field, value)
    path.write_bytes(data)
    result = ccgr("ingest", path, "--to", tmp_path / "store", "--skip-bad")
    assert (result.code, result.err.count("\n")) == (2, 1)
    assert cause in result.err and "Unpack it first" in result.err


def test_no_store_is_never_a_success(ccgr, tmp_path):
    put(tmp_path / "tree", KEY, "pose", b"")
    result = ccgr("ingest", tmp_path / "tree", "--to", tmp_path / "store", "--skip-bad")
    assert (result.code, "is empty" in result.err) == (1, True)


def test_running_out_of_memory_is_not_the_files_fault(ccgr, source, tmp_path, monkeypatch):
    monkeypatch.setattr(unpickle, "_build", lambda _: np.empty(2**60, np.uint8))
    result = ccgr("ingest", source, "--to", tmp_path / "store", "--skip-bad")
    assert (result.code, "out of memory" in result.err, "skip" in result.err) == (1, True, False)


def test_info_and_verify_give_the_frame_sizes(ccgr, source, tmp_path):
    put(source, KEY, "silhouette", np.zeros((2, 128, 128), np.uint8))
    ingest(source, tmp_path / "store")
    for command in ("info", "verify"):
        assert "6x64 (2), 128x128 (1)" in ccgr(command, tmp_path / "store").out
