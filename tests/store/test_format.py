"""The store as other programs see it, and as damaged or hostile files present it."""

import io
import json
import os
import tarfile
from pathlib import Path

import lz4.frame
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from ccgr_data import CCGR, DataError
from ccgr_data.modalities import MODALITIES
from ccgr_data.store import Location, Store
from ccgr_data.store.format.codecs import CODECS
from ccgr_data.store.format.index import decode_frame_shapes, decode_rows, encode_index
from ccgr_data.store.format.manifest import parse_manifest
from ccgr_data.store.format.members import decode_array, encode_array
from ccgr_data.verify import verify
from tests import processes, trees
from tests.fuzzing import mutations

PARSING = MODALITIES["parsing"]
FORMAT_1 = Path(__file__).parent / "format-1"
FORMAT_2 = Path(__file__).parent / "format-2"


def test_shards_and_index_are_readable_without_this_package(root):
    [index] = (root / "parsing").glob("*.parquet")
    rows = pq.read_table(index).to_pylist()
    assert ["{subject}/{condition}/{view}".format(**r) for r in rows] == trees.KEYS
    with tarfile.open(root / "parsing/0001.tar") as tar:
        about, member = tar.getmembers()[:2]
        assert (about.name, member.name) == (
            "0001/BG/L1-000.json",
            "0001/BG/L1-000.parsing.npy.lz4",
        )
        assert (member.offset_data, member.size) == (rows[0]["offset"], rows[0]["size"])
        array = np.load(io.BytesIO(lz4.frame.decompress(tar.extractfile(member).read())))
        assert json.load(tar.extractfile(about))["frames"] == len(array)
    np.testing.assert_array_equal(array, trees.array_for(trees.KEYS[0], "parsing"))


def test_a_store_of_format_1_opens_whole():
    """Never regenerate this store: it stands for what users have written."""
    assert verify(FORMAT_1).ok
    ds = CCGR(FORMAT_1, modality=["silhouette", "parsing", "pose", "rgb"], split="all")
    assert ds.table["key"].to_pylist() == ["0001/BG/L1-090", "0001/NM2/overhead", "0601/CL/L4-045"]
    assert (ds.synthetic, ds.gallery, ds[0]["age"]) == (True, ("0601/CL/L4-045",), 12)
    for sample in ds:
        first = sample["subject"] % 100 + len(sample["walk"])
        for modality in ("silhouette", "parsing", "rgb"):
            values = sample[modality].flatten().tolist()
            assert values == [(first + n) % 256 for n in range(len(values))]
        assert sample["pose"][1, 0].tolist() == [first + 61, first + 62, first + 63]


def test_a_store_of_format_2_opens_whole():
    """Never regenerate this store either."""
    assert verify(FORMAT_2).ok
    store = Store(Location(FORMAT_2))
    assert (store.manifest.version, store.manifest.mini, store.codec("pose").name) == (
        2,
        False,
        "lz4",
    )
    shapes = store.frame_shapes("parsing", store.rows("parsing"))
    assert {shape: len(codes) for shape, codes in shapes.items()} == {(4, 6): 2, (8, 6): 1}
    ds = CCGR(FORMAT_2, modality=["parsing", "pose"], split="all")
    assert ds.table["key"].to_pylist() == ["0001/BG/L1-090", "0001/NM2/overhead", "0601/CL/L4-045"]
    assert (ds.synthetic, ds.gallery, ds[0]["age"]) == (True, ("0601/CL/L4-045",), 12)
    for first, sample in enumerate(ds):
        for modality, count in (("parsing", (48, 48, 96)[first]), ("pose", 102)):
            assert sample[modality].flatten().tolist() == list(range(first, first + count))


def test_webdataset_reads_lz4_shards():
    [sample] = webdataset.WebDataset(str(FORMAT_2 / "parsing/0601.tar"), shardshuffle=False)
    frame = sample["parsing.npy.lz4"]
    data = lz4.frame.decompress(frame)
    assert lz4.frame.get_frame_info(frame)["content_size"] == len(data)
    assert np.load(io.BytesIO(data)).flatten().tolist() == list(range(2, 98))


def test_hugging_face_reads_lz4_shards(tmp_path):
    if not (python := os.environ.get("DATASETS_PYTHON")):
        pytest.skip("set DATASETS_PYTHON to a Python with datasets and lz4, as .ci/run does")
    code = """
import datasets, numpy
[row] = datasets.load_dataset("webdataset", data_files="0601.tar", split="train", streaming=True)
print(numpy.ravel(row["parsing.npy.lz4"]).tolist())
"""
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "PYTHONPATH": ""}
    out = processes.python("-c", code, env=offline, interpreter=python, cwd=FORMAT_2 / "parsing")
    assert json.loads(out) == list(range(2, 98))


def manifest_with(root, change):
    document = json.loads((root / "manifest.json").read_text())
    change(document)
    return json.dumps(document).encode()


def test_a_newer_format_is_refused_by_name(root):
    with pytest.raises(DataError, match=r"format version 5.*Upgrade"):
        parse_manifest(manifest_with(root, lambda m: m.update(version=5, new=1)), "here")


@pytest.mark.parametrize(
    "path",
    ["../x.tar", "/etc/passwd", "pose/../../x", "pose/..", "s3://b/k", "pose\\..\\x", "pose/a\n"],
)
def test_a_manifest_cannot_point_outside_its_root(root, path):
    data = manifest_with(root, lambda m: m["modalities"]["pose"]["shards"][0].update(path=path))
    with pytest.raises(DataError, match=r"damaged at modalities\.pose\.shards\.0\.path"):
        parse_manifest(data, "here")


@settings(max_examples=500)
@given(st.data())
def test_a_damaged_manifest_gives_our_own_error(data):
    damaged = data.draw(mutations((FORMAT_1 / "manifest.json").read_bytes()))
    try:
        assert parse_manifest(damaged, "here").version in (1, 2, 3, 4)
    except DataError as error:
        assert str(error).startswith("here ")


@settings(max_examples=1000)
@given(st.data())
def test_a_damaged_index_gives_our_own_error(data):
    contents = (store := Store(Location(FORMAT_1))).contents("pose")
    damaged = data.draw(mutations((FORMAT_1 / contents.index.path).read_bytes()))
    try:
        assert len(decode_rows(damaged, contents, store.keys, store.shard_numbers, "here")) == 3
    except DataError as error:
        assert str(error).startswith("The index here is damaged")


@pytest.mark.parametrize(
    ("column", "value"),
    [("frames", 10_001), ("size", 2**30 + 1), ("offset", 10**7), ("subject", "0002")],
)
def test_an_index_that_claims_too_much_is_refused(root, column, value):
    store = Store(Location(root))
    table = store.table("pose")
    rows = table.to_pylist()
    rows[3][column] = value
    index = encode_index(pa.Table.from_pylist(rows, table.schema))
    with pytest.raises(DataError, match="damaged"):
        decode_rows(index, store.contents("pose"), store.keys, store.shard_numbers, "here")


def test_a_member_that_claims_too_much_is_refused_before_it_is_decoded():
    header = b"\x28\xb5\x2f\xfd\xe0" + (2**40).to_bytes(8, "little")
    with pytest.raises(DataError, match="claims 1,099,511,627,776 bytes"):
        decode_array(PARSING, header + bytes(16), CODECS["zstd"])


@settings(max_examples=500)
@given(mutations(zstandard.decompress(encode_array(np.ones((2, 4, 4), np.uint8), CODECS["zstd"]))))
def test_a_damaged_member_gives_our_own_error(npy):
    try:
        assert decode_array(PARSING, zstandard.compress(npy), CODECS["zstd"]).dtype == np.uint8
    except DataError as error:
        assert str(error).startswith(("is ", "has ", "holds ", "claims "))


@settings(max_examples=300)
@given(mutations(encode_array(np.ones((2, 4, 4), np.uint8), CODECS["lz4"])))
def test_a_damaged_lz4_frame_gives_our_own_error(frame):
    try:
        assert decode_array(PARSING, frame, CODECS["lz4"]).dtype == np.uint8
    except DataError as error:
        assert str(error).startswith(("is ", "has ", "holds ", "claims "))


@settings(max_examples=300)
@given(st.data())
def test_damaged_frame_shapes_give_our_own_error(data):
    [index] = (FORMAT_2 / "parsing").glob("*.parquet")
    try:
        shapes = decode_frame_shapes(data.draw(mutations(index.read_bytes())), 3, "here")
        assert shapes is None or len(shapes.numbers) == 3
    except DataError as error:
        assert str(error).startswith("The index here is damaged")
