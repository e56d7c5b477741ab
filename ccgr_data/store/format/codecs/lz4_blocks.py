"""The frame-addressable member: a standard LZ4 frame in which each picture decodes on its own.

    head    the LZ4 frame's header, then the .npy header as an uncompressed block
    frames  for each frame of the array, one independent block (several if it exceeds 4 MiB)
    tail    LZ4's end mark, then a skippable frame that holds the table

The table has an entry for each frame and one for the tail: where that part starts in the member,
and the CRC-32 of all the bytes before it. A CRC can be continued, so any part is checked against
its two neighbouring entries, and the tail against the member's checksum in the index.
"""

import struct
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import lz4.block
import lz4.frame
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32, crc32_combine

from ccgr_data.errors import DataError
from ccgr_data.modalities.base import Array
from ccgr_data.store.format.limits import MAX_BYTES
from ccgr_data.store.format.packed import Member, Packed, take_pieces

#: Smaller frames, such as poses, are quicker to decode all at once, and get no table.
MIN_FRAME_BYTES = 1024
ENTRY = np.dtype([("start", "<u4"), ("checksum", "<u4")])
#: An array of ENTRY.
Table = NDArray[Any]

_HEADER_BYTES = 15
_END_MARK = bytes(4)
#: In the head, the bytes of the LZ4 frame's header and of the first block's size.
NPY_HEADER_OFFSET = _HEADER_BYTES + 4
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
# Higher levels save a few percent of the bytes, but make ingest slower than it is with zstd.
_LEVEL = 3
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


@lru_cache(maxsize=1024)
def frame_header(block_size: int, content_size: int) -> bytes:
    """The header of an LZ4 frame of independent blocks."""
    compressor = lz4.frame.LZ4FrameCompressor(_BLOCK_SIZES[block_size], block_linked=False)
    return bytes(compressor.begin(content_size))


def uncompressed_prefix(size: int) -> bytes:
    return struct.pack("<I", _UNCOMPRESSED | size)


def tail_size(frames: int) -> int:
    return TABLE_OFFSET + ENTRY.itemsize * (frames + 1)


@cache
def tail_prefix(frames: int) -> bytes:
    return _END_MARK + struct.pack("<II", _SKIPPABLE_MAGIC, tail_size(frames) - TABLE_OFFSET)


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
    stop, blocks = _HEADER_BYTES, 1  # the head has one block
    for entry in table.tolist():
        for _ in range(blocks):
            stop += 4 + int.from_bytes(data[stop : stop + 4], "little") % _UNCOMPRESSED
        position, checksum = stop, crc32(data[position:stop], checksum)
        if entry != (position, checksum):
            raise DataError("has a table of frames that does not match its blocks")
        blocks = -(-frame_bytes // block_size_for(frame_bytes))


def checked_table(tail: Member, frames: int, checksum: int) -> Table | None:
    """The table in a tail that was read alone, if it belongs to the member with this checksum."""
    table = read_table(tail, frames)
    if table is None or crc32(tail, int(table["checksum"][-1])) != checksum:
        return None
    starts = table["start"]
    return table if (starts[:-1] < starts[1:]).all() and starts[-1] < MAX_BYTES else None


class Part(NamedTuple):
    """A byte range of a member, and the CRC-32 of those bytes alone."""

    start: int
    size: int
    checksum: int


def head_part(table: Table) -> Part:
    return Part(0, *table[0].tolist())


def frame_parts(table: Table, numbers: Array, prefix: bytes = b"") -> list[Part]:
    """The blocks of the numbered frames, without a `prefix` that each is known to begin with."""
    parts, pairs = [], zip(table[numbers].tolist(), table[numbers + 1].tolist(), strict=True)
    for (start, before), (stop, after) in pairs:
        size = stop - start - len(prefix)
        # A CRC is linear, so what the earlier bytes added to it can be taken out again.
        checksum = after ^ crc32_combine(crc32(prefix, before), 0, size)
        parts.append(Part(stop - size, size, checksum))
    return parts


def uncompressed_parts(table: Table, numbers: Array, frame_bytes: int) -> list[Part] | None:
    """The numbered frames' own bytes, if each is stored as one uncompressed block."""
    prefix, starts = uncompressed_prefix(frame_bytes), table["start"]
    sizes = starts[numbers + 1] - starts[numbers]
    if frame_bytes > max(_BLOCK_SIZES) or (sizes != len(prefix) + frame_bytes).any():
        return None
    return frame_parts(table, numbers, prefix)


def room_for(parts: Sequence[Part]) -> Packed:
    """Memory for these blocks, with the spare bytes around them that `decode_blocks` needs."""
    bounds = list(accumulate((part.size for part in parts), initial=_HEADER_BYTES))
    return Packed(np.empty(bounds[-1] + len(_END_MARK), np.uint8).data, bounds)


def decode_blocks(buffer: memoryview, frames: int, frame_bytes: int) -> memoryview:
    """Decode the blocks of some frames in one call.

    The buffer's first and last bytes are overwritten, to make one LZ4 frame of it.
    """
    size = frames * frame_bytes
    buffer[:_HEADER_BYTES] = frame_header(block_size_for(frame_bytes), size)
    buffer[-len(_END_MARK) :] = _END_MARK
    try:
        return memoryview(pa.Codec("lz4").decompress(buffer, size)).cast("B")
    except OSError as error:
        raise DataError(f"is not a valid LZ4 frame ({error})") from None


def decode_frames(member: Member, table: Table, numbers: Array, frame_bytes: int) -> memoryview:
    """The numbered frames of one member. For many members, `Blocks` is quicker."""
    data, starts = memoryview(member), table["start"].tolist()
    blocks = [data[starts[number] : starts[number + 1]] for number in numbers.tolist()]
    buffer = bytearray().join([bytes(_HEADER_BYTES), *blocks, _END_MARK])
    return decode_blocks(memoryview(buffer), len(blocks), frame_bytes)


class Blocks(NamedTuple):
    """Whole members in one buffer, cut into pieces: each one's head, frames and tail."""

    buffer: memoryview
    #: Piece i is `buffer[bounds[i]:bounds[i + 1]]`.
    bounds: NDArray[np.int64]
    #: The number of each member's first piece, its head.
    heads: NDArray[np.int64]

    @classmethod
    def find(cls, members: Packed, lengths: Array) -> "Blocks | None":
        """None unless every member has a table."""
        if read_table(members[0], int(lengths[0])) is None:
            return None
        # The skippable frame's magic number and size are read as one more entry, for the head.
        buffer, edges, counts = members.buffer, np.array(members.bounds), lengths + np.int64(2)
        starts = edges[1:] - ENTRY.itemsize * counts
        if (starts < edges[:-1]).any():
            return None
        tables = map(buffer.__getitem__, map(slice, starts.tolist(), members.bounds[1:]))
        entries, heads = np.frombuffer(b"".join(tables), ENTRY), counts.cumsum() - counts
        if (entries["start"][heads] != _SKIPPABLE_MAGIC).any():
            return None
        bounds = np.append(entries["start"] + edges[:-1].repeat(counts), edges[-1])
        bounds[heads] = edges[:-1]
        # No piece is smaller than a block's size field, and none lies outside the buffer.
        return cls(buffer, bounds, heads) if np.diff(bounds).min() >= 4 else None

    def npy_headers(self) -> list[bytes]:
        starts, stops = self.bounds[self.heads] + NPY_HEADER_OFFSET, self.bounds[self.heads + 1]
        pairs = zip(starts.tolist(), stops.tolist(), strict=True)
        return [self.buffer[start:stop].tobytes() for start, stop in pairs]

    def decode(self, picks: Array, frame_bytes: int, step: int) -> Iterator[memoryview]:
        """The frames `picks[i]` of each member i, end to end, for `step` members at a time."""
        # The first member's head, piece 0, goes around each group as its spare bytes.
        marks = [*range(0, picks.size, step * picks.shape[1]), picks.size]
        pieces = np.insert((picks + (self.heads[:, None] + 1)).ravel(), marks, 0)
        blocks, bounds = take_pieces(self.buffer, self.bounds, pieces)
        for group, (first, last) in enumerate(pairwise(marks), 1):
            start, stop = bounds[first + group], bounds[last + group]
            own = blocks[start - _HEADER_BYTES : stop + len(_END_MARK)]
            yield decode_blocks(own, last - first, frame_bytes)
