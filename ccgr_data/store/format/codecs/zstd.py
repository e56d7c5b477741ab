"""Zstandard: the smaller store."""

import threading

import pyarrow as pa
import zstandard

from ccgr_data.errors import DataError
from ccgr_data.store.format.codecs.base import Codec
from ccgr_data.store.format.limits import check_limits
from ccgr_data.store.format.packed import Member

# A decoder's time goes to the number of matches, and these settings prefer few, long ones. On real
# silhouettes the frames decode 1.5 times as fast as plain level 9's, and are a tenth larger.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(
    9,
    source_size=2**19,
    min_match=7,
    enable_ldm=True,
    ldm_min_match=32,
    ldm_hash_rate_log=3,
    ldm_bucket_size_log=4,
)


class _Contexts(threading.local):
    """zstd contexts are costly to make and cannot be shared, so each thread has its own."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


class Zstd(Codec):
    name = "zstd"
    extension = "zst"

    def compress(self, data: Member) -> bytes:
        return _contexts.compressor.compress(data)

    def decompress(self, frame: Member) -> bytes:
        try:
            check_limits(size=zstandard.frame_content_size(frame))
            return _contexts.decompressor.decompress(frame)
        except zstandard.ZstdError as error:
            raise _invalid(error) from None

    def content_size(self, frame: Member) -> int | None:
        try:
            size = zstandard.frame_content_size(frame)
        except zstandard.ZstdError:
            return None
        return size if size > 0 else None

    def decompress_joined(self, frames: Member, size: int) -> memoryview:
        try:
            data = pa.Codec("zstd").decompress(frames, size)
        except OSError as error:
            raise _invalid(error) from None
        return memoryview(data).cast("B")

    def head(self, frame: Member, size: int) -> bytes:
        try:
            return _contexts.decompressor.stream_reader(frame).read(size)
        except zstandard.ZstdError as error:
            raise _invalid(error) from None


def _invalid(cause: Exception) -> DataError:
    return DataError(f"is not a valid zstd frame ({cause})")
