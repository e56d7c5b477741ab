"""One large member of an .npz, read or written without holding it in memory."""

import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from zlib_ng import zlib_ng

_CHUNK = 1 << 22
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the two fields that follow it


def map_member(path: Path, name: str) -> NDArray[Any]:
    """Map an array where it lies or, if it is compressed, from an unpacked temporary copy."""
    with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as member:
        info = archive.getinfo(member.name)
        if info.compress_type != zipfile.ZIP_STORED:
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(member, copy, _CHUNK)
                copy.seek(0)
                return _map(copy, info.file_size)
    with path.open("rb") as file:
        file.seek(info.header_offset)
        file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), 1)
        if zlib_ng.crc32(np.memmap(path, "u1", "r", file.tell(), info.file_size).data) != info.CRC:
            raise ValueError(f"{name} does not match its checksum")
        return _map(file, info.file_size)


def _map(file: IO[bytes], size: int) -> NDArray[Any]:
    end = file.tell() + size
    first = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("the embeddings are pickled objects")
    start = file.tell()
    array = np.memmap(file, dtype, "r", start, shape, "F" if fortran else "C")
    if start + array.nbytes > end:
        raise ValueError("the embeddings are cut short")
    return array


def write_member(
    archive: zipfile.ZipFile,
    name: str,
    blocks: Iterable[NDArray[Any]],
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
) -> None:
    """Write an array of this shape and type from its consecutive blocks."""
    header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        npy.write_array_header_1_0(member, header)
        for block in blocks:
            member.write(np.ascontiguousarray(block, dtype).tobytes())
