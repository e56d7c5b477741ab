"""Decoding the picked frames of many sequences, a few clips at a time.

Each call into compiled code gives up the GIL and must queue to get it back. With a few calls for
each sequence, that queue and not the cores would limit a loader's threads. So one call decodes
many clips. If the members differ in shape or one is malformed, each is decoded alone instead, which
names the culprit.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np

from ccgr_data._runtime.threads import stop_if_abandoned
from ccgr_data.errors import DataError
from ccgr_data.modalities.base import Array, Modality, Shape
from ccgr_data.store.fetch import Fetcher
from ccgr_data.store.format.codecs import Codec, lz4_blocks
from ccgr_data.store.format.codecs.lz4_blocks import Blocks, Table
from ccgr_data.store.format.index import Rows
from ccgr_data.store.format.members import FrameType, Picks, common_frame_type, header_size
from ccgr_data.store.format.packed import Packed
from ccgr_data.store.store import Store

#: Gives a view of stored frames, such as a crop.
FrameView = Callable[[Array], Array]
#: Gives uninitialised memory for the next clip, which may be its place in a batch.
Allocate = Callable[[Shape, np.dtype[Any]], Array]

# What one call decodes, of picked frames and of whole members. It should still be in the CPU's
# cache when it is copied into the batch.
_CLIPS_BYTES = 2**21
_GROUP_BYTES = 2**22


def decode_members(
    store: Store, name: str, rows: Rows, members: Packed, picks: Picks | None, view: FrameView
) -> Iterator[Array]:
    """The clips of these members, in groups `(n, t, ...)` that may be read-only.

    `picks` has a row of frame numbers for each member. None stands for whole sequences.
    """
    modality, codec, lengths = store.modalities[name], store.codec(name), rows["frames"].tolist()
    done, has_blocks = 0, codec.addressable and len(rows) > 1
    if picks is not None and has_blocks and (blocks := Blocks.find(members, rows["frames"])):
        with suppress(DataError):
            frame = common_frame_type(modality, blocks.npy_headers(), lengths)
            step = max(1, _CLIPS_BYTES // (frame.nbytes * picks.shape[1]))
            for data in blocks.decode(picks, frame.nbytes, step):
                yield _clips(data, min(step, len(rows) - done), frame, view)
                done += step
    for run, sizes in _runs(members, codec, done):
        own_picks, groups = None if picks is None else picks[run], None
        if len(sizes) > 1:
            with suppress(DataError):
                joined = members[run].data
                groups = _decode_joined(
                    modality, codec, joined, sizes, lengths[run], own_picks, view
                )
        if groups:
            yield from groups
            continue
        for n in range(run.start, run.stop):
            stop_if_abandoned()  # a batch of videos takes seconds
            code, own_picks = int(rows["code"][n]), None if picks is None else picks[n]
            yield view(store.decode(name, code, lengths[n], members[n], own_picks))[None]


def read_frames(
    fetcher: Fetcher,
    rows: Rows,
    tables: Sequence[Table],
    picks: Picks | None,
    view: FrameView,
    allocate: Allocate,
) -> Iterator[Array]:
    """As `decode_members`, but reading only the picked frames of large members."""
    store, name = fetcher.store, fetcher.modality
    head_parts = [lz4_blocks.head_part(table) for table in tables]
    heads = Packed.allocate(part.size for part in head_parts)
    fetcher.parts(rows, [[part] for part in head_parts], heads)
    for n, (table, head) in enumerate(zip(tables, heads, strict=True)):
        stop_if_abandoned()
        row, length = rows[n : n + 1], len(table) - 1
        numbers = np.arange(length) if picks is None else picks[n]
        with store.naming(name, int(row["code"][0])):
            header = head[lz4_blocks.NPY_HEADER_OFFSET :].tobytes()
            frame = common_frame_type(store.modalities[name], [header], [length])
        if parts := lz4_blocks.uncompressed_parts(table, numbers, frame.nbytes):
            is_whole = view(np.empty((1, *frame.shape), frame.dtype)).shape[1:] == frame.shape
            clip = (allocate if is_whole else np.empty)((len(numbers), *frame.shape), frame.dtype)
            bounds = list(range(0, clip.nbytes + 1, frame.nbytes))
            fetcher.parts(row, [parts], Packed(clip.reshape(-1).view(np.uint8).data, bounds))
            yield view(clip)[None]
        else:
            parts = lz4_blocks.frame_parts(table, numbers)
            blocks = lz4_blocks.room_for(parts)
            fetcher.parts(row, [parts], blocks)
            with store.naming(name, int(row["code"][0])):
                data = lz4_blocks.decode_blocks(blocks.buffer, len(numbers), frame.nbytes)
            yield _clips(data, 1, frame, view)


def _clips(data: memoryview, count: int, frame: FrameType, view: FrameView) -> Array:
    """`count` clips of one length, from their frames' bytes."""
    frames = view(np.frombuffer(data.toreadonly(), frame.dtype).reshape(-1, *frame.shape))
    return frames.reshape(count, -1, *frames.shape[1:])


def _runs(members: Packed, codec: Codec, start: int) -> Iterator[tuple[slice, list[int]]]:
    """Runs of members, from `start` on, to decode together, with their decoded sizes.

    A member that is large, or that records no size, is alone in its run.
    """
    sizes: list[int] = []
    total = 0
    for member in members[start:]:
        size = codec.content_size(member) or _GROUP_BYTES
        if sizes and total + size > _GROUP_BYTES:
            yield slice(start, start + len(sizes)), sizes
            start, sizes, total = start + len(sizes), [], 0
        sizes.append(size)
        total += size
    if sizes:
        yield slice(start, start + len(sizes)), sizes


def _decode_joined(
    modality: Modality,
    codec: Codec,
    members: memoryview,
    sizes: list[int],
    lengths: list[int],
    picks: Picks | None,
    view: FrameView,
) -> list[Array]:
    """The clips of members that lie end to end, decoded whole in one call."""
    data = codec.decompress_joined(members, sum(sizes)).toreadonly()
    skip, offsets = header_size(data), list(accumulate(sizes[:-1], initial=0))
    frame = common_frame_type(modality, [data[at : at + skip].tobytes() for at in offsets], lengths)
    if sizes != [skip + length * frame.nbytes for length in lengths]:
        raise DataError("does not have the size that its shape needs")
    if picks is None:
        return [
            view(np.ndarray((length, *frame.shape), frame.dtype, data, at + skip))[None]
            for at, length in zip(offsets, lengths, strict=True)
        ]
    # Headers lie between the arrays, so the buffer is seen as overlapping frames, one starting
    # at every `step` bytes. The real frames are among them.
    starts = np.array(offsets) + skip
    step = math.gcd(frame.nbytes, *starts.tolist())
    shape = ((len(data) - frame.nbytes) // step + 1, *frame.shape)
    strides = (step, *np.empty(frame.shape, frame.dtype).strides)
    frames = view(np.ndarray(shape, frame.dtype, data, 0, strides))
    numbers = starts[:, None] // step + picks * (frame.nbytes // step)
    if frames.ndim == 1:
        return [frames[numbers]]
    row = np.dtype((np.void, frames.shape[-1] * frames.itemsize))  # copied twice as fast
    return [frames.view(row)[numbers].view(frame.dtype)]
