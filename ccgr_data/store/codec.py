"""Members: one zstd frame around one .npy, or a video's own bytes."""

import io
import math
import threading
from functools import lru_cache
from typing import Any

import numpy as np
import zstandard
from numpy.lib import format as npy
from numpy.typing import NDArray

from ccgr_data.errors import DataError
from ccgr_data.modalities import MODALITIES
from ccgr_data.store.limits import check_limits

Member = bytes | memoryview

# On real silhouettes, long matches make the frames no larger and 4% quicker to decode.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(9, source_size=2**19, min_match=7)


class _Contexts(threading.local):
    """zstd contexts are costly to make and cannot be shared, so each thread has its own."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(compression_params=_PARAMETERS).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_zstd = _Contexts()


def is_video(member: Member) -> bool:
    return member[:4] == b"RIFF"


def field_name(modality: str, member: Member) -> str:
    """What follows the key in a member's name."""
    return f"{modality}.avi" if is_video(member) else f"{modality}.npy.zst"


def check_form(modality: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Refuse an array that is not a sequence of this modality."""
    declared = MODALITIES[modality]
    if shape[:1] == (0,):
        raise DataError("holds zero frames")
    if not declared.accepts(shape[1:], dtype) or min(shape) < 1:
        raise DataError(f"holds {dtype} {shape}, but {modality} is {declared.expected}")
    check_limits(frames=shape[0], size=math.prod(shape) * dtype.itemsize + 128)


def encode_array(array: NDArray[Any]) -> bytes:
    buffer = io.BytesIO()
    npy.write_array(buffer, np.ascontiguousarray(array), version=(1, 0), allow_pickle=False)
    return _zstd.compress(buffer.getbuffer())


def decode_array(modality: str, member: Member) -> NDArray[Any]:
    """The stored array, read-only."""
    try:
        check_limits(size=zstandard.frame_content_size(member))
        data = _zstd.decompress(member)
    except zstandard.ZstdError as error:
        raise DataError(f"is not a valid zstd frame ({error})") from None
    start = 10 + int.from_bytes(data[8:10], "little")
    shape, dtype, size = _read_header(modality, data[:start])
    if len(data) - start != size:
        raise DataError(f"has {len(data) - start:,} bytes where its shape {shape} needs {size:,}")
    return np.ndarray(shape, dtype, data, start)


@lru_cache(maxsize=4096)  # parsing a header takes a quarter as long as decompressing a sequence
def _read_header(modality: str, header: bytes) -> tuple[tuple[int, ...], np.dtype[Any], int]:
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
