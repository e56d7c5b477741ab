"""The frame-addressable member: a standard LZ4 frame in which each picture decodes on its own.

    head    the LZ4 frame's header, then the .npy header as an uncompressed block
    frames  for each frame of the array, one independent block (several if it exceeds 4 MiB)
    tail    LZ4's end mark, then a skippable frame that holds the table

The table has an entry for each frame and one for the tail: where that part starts in the member,
and the CRC-32 of all the bytes before it. A CRC can be continued, so any part is checked against
its two neighbouring entries, and the tail against the member's checksum in the index.
"""

import struct
from collections.abc import Iterator
from functools import cache
from typing import Any

import lz4.block
import lz4.frame
import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from ccgr_data.errors import DataError
from ccgr_data.modalities.base import Array
from ccgr_data.store.format.codecs.base import Member

#: Smaller frames, such as poses, are quicker to decode all at once, and get no table.
MIN_FRAME_BYTES = 1024
ENTRY = np.dtype([("start", "<u4"), ("checksum", "<u4")])
#: An array of ENTRY.
Table = NDArray[Any]

#: In the head, the bytes of the LZ4 frame's header and of the first block's size.
NPY_HEADER_OFFSET = 19
#: In the tail, the bytes of the end mark and of the skippable frame's magic number and size.
TABLE_OFFSET = 12

_SKIPPABLE_MAGIC = 0x184D2A5C
_UNCOMPRESSED = 2**31
_BLOCK_SIZES = {
    2**16: lz4.frame.BLOCKSIZE_MAX64KB,
    2**18: lz4.frame.BLOCKSIZE_MAX256KB,
    2**20: lz4.frame.BLOCKSIZE_MAX1MB,
    2**22: lz4.frame.BLOCKSIZE_MAX4MB,
}
# Higher levels decode a little faster, but would make ingest slower than it is with zstd.
_LEVEL = 5
# A block that shrinks less than this is stored as it is, and can be read straight into a batch.
_WORTH_COMPRESSING = 7 / 8


def compress_frames(npy_header: bytes, array: Array) -> bytes:
    """The member for a contiguous array."""
    frames = array.reshape(len(array), -1).view(np.uint8)
    block_size = block_size_for(frames.shape[1])
    head = frame_header(block_size, len(npy_header) + array.nbytes)
    parts: list[Member] = [head + uncompressed_prefix(len(npy_header)) + npy_header]
    # High compression is very slow on noise, such as a network's features. The fast mode is not.
    sample = frames[len(frames) // 2, :block_size].data
    is_compressible = len(lz4.block.compress(sample)) < _WORTH_COMPRESSING * len(sample)
    mode = "high_compression" if is_compressible else "default"

    entries = [len(parts[0]), crc32(parts[0])]
    for frame in frames:
        position, checksum = entries[-2:]
        for part in _blocks(frame.data, block_size, mode):
            parts.append(part)
            position, checksum = position + len(part), crc32(part, checksum)
        entries += position, checksum
    return b"".join([*parts, tail_prefix(len(frames)), np.array(entries, "<u4").tobytes()])


def _blocks(frame: memoryview, block_size: int, mode: str) -> Iterator[Member]:
    for start in range(0, len(frame), block_size):
        data = frame[start : start + block_size]
        block = lz4.block.compress(data, mode, compression=_LEVEL, store_size=False)
        if len(block) < _WORTH_COMPRESSING * len(data):
            yield struct.pack("<I", len(block)) + block
        else:
            yield from (uncompressed_prefix(len(data)), data)


def block_size_for(frame_bytes: int) -> int:
    """The smallest of LZ4's block sizes that holds a frame, or else the largest."""
    return min((size for size in _BLOCK_SIZES if size >= frame_bytes), default=max(_BLOCK_SIZES))


def frame_header(block_size: int, content_size: int = 0) -> bytes:
    """The header of an LZ4 frame of independent blocks. A `content_size` of 0 is not recorded."""
    compressor = lz4.frame.LZ4FrameCompressor(_BLOCK_SIZES[block_size], block_linked=False)
    return bytes(compressor.begin(content_size))


def uncompressed_prefix(size: int) -> bytes:
    return struct.pack("<I", _UNCOMPRESSED | size)


def tail_size(frames: int) -> int:
    return TABLE_OFFSET + ENTRY.itemsize * (frames + 1)


@cache
def tail_prefix(frames: int) -> bytes:
    return struct.pack("<III", 0, _SKIPPABLE_MAGIC, tail_size(frames) - TABLE_OFFSET)


def read_table(member: Member, frames: int) -> Table | None:
    """The table at the end of a member, or of its tail alone. None if the member has no table."""
    tail = member[-tail_size(frames) :]
    if len(tail) < tail_size(frames) or tail[:TABLE_OFFSET] != tail_prefix(frames):
        return None
    return np.frombuffer(tail, ENTRY, offset=TABLE_OFFSET)


def check_table(member: Member, frames: int, frame_bytes: int) -> None:
    """If a member has a table, check every entry against the blocks themselves."""
    if (table := read_table(member, frames)) is None:
        return
    data, position, checksum = memoryview(member), 0, 0
    stop, blocks = NPY_HEADER_OFFSET - 4, 1  # the head has one block
    for entry in table.tolist():
        for _ in range(blocks):
            stop += 4 + int.from_bytes(data[stop : stop + 4], "little") % _UNCOMPRESSED
        position, checksum = stop, crc32(data[position:stop], checksum)
        if entry != (position, checksum):
            raise DataError("has a table of frames that does not match its blocks")
        blocks = -(-frame_bytes // block_size_for(frame_bytes))
