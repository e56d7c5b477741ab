"""LZ4: the store that is quicker to decode."""

import lz4.frame
import pyarrow as pa

from ccgr_data.errors import DataError
from ccgr_data.modalities.base import Array
from ccgr_data.store.format.codecs.base import Codec
from ccgr_data.store.format.codecs.lz4_blocks import MIN_FRAME_BYTES, compress_frames
from ccgr_data.store.format.limits import check_limits
from ccgr_data.store.format.packed import Member

_MAGIC = b"\x04\x22\x4d\x18"
_HAS_SIZE = 0x08


class LZ4(Codec):
    name = "lz4"
    extension = "lz4"
    addressable = True

    def compress(self, data: Member) -> bytes:
        return lz4.frame.compress(data, compression_level=6, store_size=True)

    def compress_array(self, npy_header: bytes, array: Array) -> bytes:
        if array[0].nbytes < MIN_FRAME_BYTES:
            return super().compress_array(npy_header, array)
        return compress_frames(npy_header, array)

    def decompress(self, frame: Member) -> bytes:
        try:
            size = lz4.frame.get_frame_info(frame)["content_size"]
        except RuntimeError as error:
            raise _invalid(error) from None
        check_limits(size=size)
        # lz4.frame.decompress would go on past the recorded size, and so past the limit.
        data, is_whole = _decompress(frame, size + 1)
        if not is_whole or len(data) != size:
            raise _invalid(f"it does not hold the {size:,} bytes that it records")
        return data

    def content_size(self, frame: Member) -> int | None:
        # lz4.frame.get_frame_info would give up the GIL.
        if len(frame) > 14 and frame[:4] == _MAGIC and frame[4] & _HAS_SIZE:
            return int.from_bytes(frame[6:14], "little")
        return None

    def decompress_joined(self, frames: Member, size: int) -> memoryview:
        try:
            data = pa.CompressedInputStream(pa.BufferReader(frames), "lz4").read_buffer(size + 1)
        except OSError as error:
            raise _invalid(error) from None
        if len(data) != size:
            raise _invalid(f"it does not hold the {size:,} bytes that it records")
        return memoryview(data).cast("B")

    def head(self, frame: Member, size: int) -> bytes:
        return _decompress(frame, size)[0]


def _decompress(frame: Member, most: int) -> tuple[bytes, bool]:
    """Up to `most` bytes of the content, and whether the frame ended there."""
    context = lz4.frame.create_decompression_context()
    try:
        data, _, is_whole = lz4.frame.decompress_chunk(context, frame, max_length=most)
    except RuntimeError as error:
        raise _invalid(error) from None
    return data, is_whole


def _invalid(cause: Exception | str) -> DataError:
    return DataError(f"is not a valid LZ4 frame ({cause})")
