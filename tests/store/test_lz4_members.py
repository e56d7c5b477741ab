"""The frame-addressable member is a standard LZ4 frame around a plain .npy."""

import io
import shutil
import subprocess
import zlib

import fsspec
import lz4.frame
import numpy as np
import pyarrow as pa
import pytest

from ccgr_data import DataError
from ccgr_data.store.format.codecs import CODECS
from ccgr_data.store.format.codecs.lz4_blocks import check_table, read_table
from ccgr_data.store.format.members import content_checksum, encode_array

_random = np.random.default_rng(0)
ARRAYS = {
    "pictures": _random.integers(0, 2, (7, 64, 4), np.uint8).repeat(16, axis=2),
    "noise": _random.normal(size=(3, 200, 384)).astype(np.float16),
    "frames of two blocks": np.arange(2 * (2**20 + 5), dtype=np.int32).reshape(2, -1) // 4096,
    "poses": _random.normal(size=(9, 56)).astype(np.float32),
}


def with_lz4_command(path):
    if not shutil.which("lz4"):
        pytest.skip("needs the lz4 command")
    return subprocess.check_output(["lz4", "-dc", path])


def with_fsspec(path):
    with fsspec.open(path, compression="infer") as file:
        return file.read()


@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.parametrize(
    "read",
    [
        with_lz4_command,
        with_fsspec,
        lambda path: lz4.frame.decompress(path.read_bytes()),
        lambda path: pa.input_stream(path).read(),
    ],
    ids=["lz4", "fsspec", "python-lz4", "pyarrow"],
)
def test_stock_tools_read_a_member_as_a_plain_npy(tmp_path, name, read):
    (path := tmp_path / "member.npy.lz4").write_bytes(encode_array(ARRAYS[name], CODECS["lz4"]))
    np.save(npy := io.BytesIO(), ARRAYS[name])
    assert read(path) == npy.getvalue()


@pytest.mark.parametrize("name", ARRAYS)
def test_the_content_checksum_is_that_of_the_npy_under_any_codec(name):
    np.save(npy := io.BytesIO(), ARRAYS[name])
    found = {content_checksum(encode_array(ARRAYS[name], c), c) for c in CODECS.values()}
    assert found == {zlib.crc32(npy.getvalue())}


@pytest.mark.parametrize("name", ["pictures", "noise", "frames of two blocks"])
def test_the_table_gives_each_frames_start_and_the_crc_of_all_before_it(name):
    array = ARRAYS[name]
    member = encode_array(array, CODECS["lz4"])
    table = read_table(member, len(array)).tolist()
    assert [crc for _, crc in table] == [zlib.crc32(member[:start]) for start, _ in table]
    check_table(member, len(array), array[0].nbytes)
    for place in (-5, -9):
        damaged = bytearray(member)
        damaged[place] ^= 1
        with pytest.raises(DataError, match="table of frames"):
            check_table(bytes(damaged), len(array), array[0].nbytes)
