"""Members: one compressed frame around one .npy, or a video's own bytes."""

import io
import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib import format as npy
from zlib_ng.zlib_ng import crc32

from ccgr_data.errors import DataError
from ccgr_data.modalities import MODALITIES, Modality
from ccgr_data.modalities.base import Array, Shape
from ccgr_data.store.format.codecs import Codec
from ccgr_data.store.format.codecs import Member as Member
from ccgr_data.store.format.limits import check_limits

# NumPy pads a header to a multiple of 64 bytes. Most take 128.
_LONGEST_HEADER = 256


def is_video(member: Member) -> bool:
    return member[:4] == b"RIFF"


def field_name(modality: str, member: Member, codec: Codec) -> str:
    """What follows the key in a member's name."""
    return f"{modality}.avi" if is_video(member) else f"{modality}.npy.{codec.extension}"


def declaration(modality: Modality | str) -> Modality:
    """A name stands for the built-in modality."""
    return MODALITIES[modality] if isinstance(modality, str) else modality


def check_form(modality: Modality | str, shape: Shape, dtype: np.dtype[Any]) -> None:
    """Refuse an array that is not a sequence of this modality."""
    declared = declaration(modality)
    if shape[:1] == (0,):
        raise DataError("holds zero frames")
    if not shape or not declared.accepts(shape[1:], dtype) or min(shape) < 1:
        raise DataError(f"holds {dtype} {shape}, but {declared.name} is {declared.expected}")
    check_limits(frames=shape[0], size=math.prod(shape) * dtype.itemsize + 128)


def encode_array(array: Array, codec: Codec) -> bytes:
    array, header = np.ascontiguousarray(array), io.BytesIO()
    npy.write_array_header_1_0(header, npy.header_data_from_array_1_0(array))
    return codec.compress_array(header.getvalue(), array)


def content_checksum(member: Member, codec: Codec) -> int:
    """The CRC-32 of a member's .npy or video, which is the same under any codec."""
    return crc32(member if is_video(member) else codec.decompress(member))


def decode_array(modality: Modality | str, member: Member, codec: Codec) -> Array:
    """The stored array, read-only."""
    data = codec.decompress(member)
    start = header_size(data)
    shape, dtype, size = read_header(modality, data[:start])
    if len(data) - start != size:
        raise DataError(f"has {len(data) - start:,} bytes where its shape {shape} needs {size:,}")
    return np.ndarray(shape, dtype, data, start)


def array_shape(modality: Modality | str, member: Member, codec: Codec) -> Shape:
    """The stored array's shape, from its header alone."""
    head = codec.head(member, _LONGEST_HEADER)
    return read_header(modality, head[: header_size(head)])[0]


def header_size(data: bytes | memoryview) -> int:
    return 10 + int.from_bytes(data[8:10], "little")


@lru_cache(maxsize=4096)  # parsing a header takes a quarter as long as decompressing a sequence
def read_header(modality: Modality | str, header: bytes) -> tuple[Shape, np.dtype[Any], int]:
    """The shape, type and size in bytes of the array that follows an .npy header."""
    stream = io.BytesIO(header)
    try:
        version = npy.read_magic(stream)
        shape, fortran_order, dtype = npy.read_array_header_1_0(stream)
    except Exception as error:  # NumPy lets the errors of Python's own parser through
        raise DataError(f"is not a valid .npy file ({error})") from None
    if version != (1, 0) or fortran_order:
        raise DataError("is not a version 1 .npy file in C order")
    check_form(modality, shape, dtype)
    return shape, dtype, math.prod(shape) * dtype.itemsize
