"""Members: one compressed frame around one .npy, or a video's own bytes."""

import io
import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from ccgr_data.errors import DataError
from ccgr_data.modalities import Modality
from ccgr_data.modalities.base import Array, Shape
from ccgr_data.store.format.codecs import Codec, lz4_blocks
from ccgr_data.store.format.codecs import Member as Member
from ccgr_data.store.format.limits import check_limits

#: Frame numbers.
Picks = NDArray[np.integer[Any]]

# NumPy pads a header to a multiple of 64 bytes. Most take 128.
_LONGEST_HEADER = 256


def is_video(member: Member) -> bool:
    return member[:4] == b"RIFF"


def field_name(modality: str, member: Member, codec: Codec) -> str:
    """What follows the key in a member's name."""
    return f"{modality}.avi" if is_video(member) else f"{modality}.npy.{codec.extension}"


def check_form(modality: Modality, shape: Shape, dtype: np.dtype[Any]) -> None:
    """Refuse an array that is not a sequence of this modality."""
    if shape[:1] == (0,):
        raise DataError("holds zero frames")
    if not shape or not modality.accepts(shape[1:], dtype) or min(shape) < 1:
        raise DataError(f"holds {dtype} {shape}, but {modality.name} is {modality.expected}")
    check_limits(frames=shape[0], size=math.prod(shape) * dtype.itemsize + 128)


def encode_array(array: Array, codec: Codec) -> bytes:
    array, header = np.ascontiguousarray(array), io.BytesIO()
    npy.write_array_header_1_0(header, npy.header_data_from_array_1_0(array))
    return codec.compress_array(header.getvalue(), array)


def content_checksum(member: Member, codec: Codec) -> int:
    """The CRC-32 of a member's .npy or video, which is the same under any codec."""
    return crc32(member if is_video(member) else codec.decompress(member))


def decode_array(modality: Modality, member: Member, codec: Codec) -> Array:
    """The stored array, read-only."""
    data = codec.decompress(member)
    start = header_size(data)
    shape, dtype, size = read_header(modality, data[:start])
    if len(data) - start != size:
        raise DataError(f"has {len(data) - start:,} bytes where its shape {shape} needs {size:,}")
    return np.ndarray(shape, dtype, data, start)


def decode_clip(
    modality: Modality, member: Member, codec: Codec, frames: int, picks: Picks | None
) -> Array:
    """The picked frames of a member that should have `frames`, or all of them."""
    table = lz4_blocks.read_table(member, frames) if codec.addressable else None
    if picks is not None and table is not None:
        header = member[lz4_blocks.NPY_HEADER_OFFSET : table["start"][0]]
        frame = common_frame_type(modality, [bytes(header)], [frames])
        data = lz4_blocks.decode_frames(member, table, picks, frame.nbytes)
        return np.ndarray((len(picks), *frame.shape), frame.dtype, data)
    array = decode_array(modality, member, codec)
    if len(array) != frames:
        raise DataError(f"has {len(array)} frames where the index says {frames}")
    return array if picks is None else array.take(picks, axis=0)


def array_shape(modality: Modality, member: Member, codec: Codec) -> Shape:
    """The stored array's shape, from its header alone."""
    head = codec.head(member, _LONGEST_HEADER)
    return read_header(modality, head[: header_size(head)])[0]


def header_size(data: bytes | memoryview) -> int:
    return 10 + int.from_bytes(data[8:10], "little")


@lru_cache(maxsize=4096)
def read_header(modality: Modality, header: bytes) -> tuple[Shape, np.dtype[Any], int]:
    """The shape, type and size in bytes of the modality's array that follows an .npy header."""
    length, frame = _parse_header(header)
    check_form(modality, shape := (length, *frame.shape), frame.dtype)
    return shape, frame.dtype, length * frame.nbytes


class FrameType(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    nbytes: int


def common_frame_type(modality: Modality, headers: list[bytes], lengths: list[int]) -> FrameType:
    """The one type of frame that these .npy headers declare, with these numbers of frames."""
    read_header(modality, headers[0])
    found, frames = zip(*map(_parse_header, headers), strict=True)
    if list(found) != lengths or frames.count(frames[0]) != len(frames):
        raise DataError(f"has {found[0]} frames where the index says {lengths[0]}")
    return frames[0]  # type: ignore[no-any-return]


@lru_cache(maxsize=4096)  # parsing a header takes longer than decoding a clip
def _parse_header(header: bytes) -> tuple[int, FrameType]:
    stream = io.BytesIO(header)
    try:
        version = npy.read_magic(stream)
        shape, fortran_order, dtype = npy.read_array_header_1_0(stream)
    except Exception as error:  # NumPy lets the errors of Python's own parser through
        raise DataError(f"is not a valid .npy file ({error})") from None
    if version != (1, 0) or fortran_order or not shape:
        raise DataError("is not a version 1 .npy file of frames in C order")
    return shape[0], FrameType(shape[1:], dtype, math.prod(shape[1:]) * dtype.itemsize)
