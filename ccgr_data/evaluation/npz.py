"""The members of an .npz: checked when read, and never held in memory when large."""

import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from ccgr_data._runtime.cores import cores

_CHUNK = 1 << 22
_DIRECTORY_ENTRY = b"PK\x01\x02"
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the two fields that follow it


@contextmanager
def open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """Checks the list of members, which has no checksum: damage there could hide one."""
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            archive.open(info).close()  # compares the name with that in the member's own header
            if _DIRECTORY_ENTRY in info.comment + info.extra:
                raise ValueError("its list of members is damaged")
        yield archive


def read_member(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    """A small array. The member is read to its end first, which verifies its checksum."""
    return npy.read_array(BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)


def map_member(path: Path, archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    """Memory-map an array in place or, if it is compressed, from an unpacked temporary copy."""
    info = archive.getinfo(f"{name}.npy")
    if info.compress_type != zipfile.ZIP_STORED:
        with archive.open(info) as member, tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(member, copy, _CHUNK)
            copy.seek(0)
            return _map(copy, info.file_size)
    with path.open("rb") as file:
        file.seek(info.header_offset)
        file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), 1)
        if _crc32(np.memmap(path, "u1", "r", file.tell(), info.file_size)) != info.CRC:
            raise ValueError(f"{name} does not match its checksum")
        return _map(file, info.file_size)


def _crc32(data: NDArray[np.uint8]) -> int:
    """On all cores, since the full test set's embeddings are over 10 GB."""
    pieces = [piece.data for piece in np.array_split(data, cores())]
    checksum = 0
    with ThreadPoolExecutor(len(pieces)) as pool:
        for piece, own in zip(pieces, pool.map(zlib_ng.crc32, pieces), strict=True):
            checksum = zlib_ng.crc32_combine(checksum, own, len(piece))
    return checksum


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
