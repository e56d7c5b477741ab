"""LZ4: the store that is quicker to decode."""

import lz4.frame

from ccgr_data.errors import DataError
from ccgr_data.store.codecs.base import Codec, Member
from ccgr_data.store.limits import check_limits


class LZ4(Codec):
    name = "lz4"
    extension = "lz4"

    def compress(self, data: Member) -> bytes:
        return lz4.frame.compress(data, compression_level=6, store_size=True)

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
