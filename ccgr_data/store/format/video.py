"""Videos: checking their structure, and decoding their frames through PyAV. Stores hold AVIs."""

import io
import re
import struct
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice, takewhile
from typing import Any

import numpy as np

from ccgr_data._runtime.extras import require
from ccgr_data.errors import DataError
from ccgr_data.modalities.base import Array, Fit, Shape
from ccgr_data.modalities.fitting import content_of, fit_frame
from ccgr_data.store.format.limits import MAX_BYTES, MAX_FRAMES, check_limits
from ccgr_data.store.format.members import Member, is_video

#: Pixels in all of a video's frames: enough for the most frames allowed, at 1920 x 1080.
MAX_VIDEO_PIXELS = MAX_FRAMES * 2**21
_MAX_CHUNKS = 100 * MAX_FRAMES

_CHUNK = struct.Struct("<4sI")
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_VIDEO_CHUNK = re.compile(rb"\d\dd[bc]")
_UNKNOWN_SIZE = 0xFFFFFFFF  # what a program that writes to a pipe leaves in a header
_INDEX_ENTRY_SIZE = 16
_SECONDS_UNCOUNTED = 0.2  # the last frame may not say how long it lasts


def count_frames(member: Member) -> int:
    """Check a whole video, and count its frames by decoding them: headers may be wrong."""
    if not is_video(member):
        raise DataError("is not an AVI file")
    _check_structure(member)
    with _opened(member) as stream:
        count = sum(1 for _ in _all_frames(stream))
    if count == 0:
        raise DataError("holds zero frames")
    return count


def video_frame_shape(member: Member) -> Shape:
    """`(3, H, W)`, from the first frame."""
    with _opened(member) as stream:
        for frame in _all_frames(stream):
            return 3, frame.height, frame.width
    raise DataError("holds zero frames")


def upright_frames(data: Member, container: str) -> Iterator[Array]:
    """Every frame as uint8 `(H, W, 3)`, turned as a player shows it. FFmpeg names `container`."""
    if container == "avi":
        _check_structure(data)
    else:
        _check_duration(data, container)
    with _opened(data, container) as stream:
        converter = require("av.video.reformatter", "rgb").VideoReformatter()
        for frame in _all_frames(stream):
            pixels = converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            yield np.rot90(pixels, round(frame.rotation / 90))


def decode_video(
    member: Member,
    picks: Sequence[int],
    fit: Fit | None = None,
    *,
    frames: int | None = None,
    out: Array | None = None,
    ratios: Array | None = None,
) -> Array:
    """The picked frames as uint8 `(T, 3, H, W)`, fitted. They are written into `out` if given.

    `frames` is the result of `count_frames`. With it, decoding may jump to key frames.
    `ratios`, an int64 `(T, 2)`, is filled with the height and width of each frame's content.
    """
    places = defaultdict(list)
    for place, number in enumerate(picks):
        places[int(number)].append(place)
    numbers = sorted(places)
    # One for the whole video: by default PyAV sets up a converter for each frame.
    converter = require("av.video.reformatter", "rgb").VideoReformatter()
    with closing(_picked_frames(member, numbers, frames)) as decoded:
        for number, found in zip(numbers, decoded, strict=False):
            frame = converter.reformat(found, format="rgb24", threads=1).to_ndarray()
            if out is None:
                out = _empty_clip(len(picks), fit, frame)
            content = None
            if ratios is not None:
                content = content_of(frame)
                ratios[places[number]] = content.shape[:2] if content.size else 1  # as OpenGait's
            first, *repeats = places.pop(number)
            fit_frame(frame, fit, out[first], content)
            if repeats:
                out[repeats] = out[first]
            del frame, content  # so that the next frame reuses its memory, with no page faults
    if out is None or places:
        raise DataError(f"ends before frame {numbers[-1]}")
    return out


def _empty_clip(length: int, fit: Fit | None, frame: Array) -> Array:
    height, width = fit[:2] if fit else frame.shape[:2]
    if not fit and length * 3 * height * width > MAX_BYTES:
        raise DataError(
            f"has {length:,} frames of {height} x {width}, over the limit of {MAX_BYTES:,} bytes "
            "for one clip. Set rgb_size, or load fewer frames"
        )
    return np.empty((length, 3, height, width), np.uint8)


def _picked_frames(
    member: Member, numbers: list[int], frames: int | None
) -> Generator[Any, None, None]:
    """The frames with these sorted numbers, or as many of them as the video has."""
    done = 0
    with _opened(member) as stream:
        if not _can_seek(stream, frames):
            yield from _in_order(stream, numbers)
            return
        for frame in _by_seeking(member, stream, numbers):
            done += 1
            yield frame
    if done < len(numbers):  # the index is wrong
        with _opened(member) as stream:
            yield from _in_order(stream, numbers[done:])


def _in_order(stream: Any, numbers: list[int]) -> Iterator[Any]:
    wanted = set(numbers)
    decoded = islice(_all_frames(stream), numbers[-1] + 1)
    return (frame for number, frame in enumerate(decoded) if number in wanted)


def _can_seek(stream: Any, frames: int | None) -> bool:
    """Whether the index's entry n is frame n, and chunks need no palette from the demuxer."""
    decoder = stream.codec_context
    in_step = len(stream.index_entries) == frames and not decoder.has_b_frames
    return in_step and decoder.pix_fmt != "pal8"


def _by_seeking(member: Member, stream: Any, numbers: list[int]) -> Iterator[Any]:
    """Decode each frame from the key frame before it. Stops if the index proves to be wrong.

    Packets are cut from the member at the index's positions, since the demuxer would take the GIL
    several times for each.
    """
    av, index, decoder = require("av", "rgb"), stream.index_entries, stream.codec_context
    size, position = _frame_size(stream), 0  # the next frame to decode
    for number in takewhile(lambda number: number < len(index), numbers):
        key_frame = index.search_timestamp(index[number].timestamp)
        if jumped := key_frame > position:
            decoder.flush_buffers()
            position = key_frame
        for entry in index[position : number + 1]:
            start, length = entry.pos + _CHUNK.size, entry.size
            if int.from_bytes(member[start - 4 : start], "little") != length:
                return
            packet = av.Packet(length)
            packet.is_keyframe = entry.is_keyframe
            try:
                packet.update(member[start : start + length])
                [frame] = decoder.decode(packet)
            except (av.FFmpegError, ValueError):
                return
            if jumped and not frame.key_frame:
                return
            jumped = False
        position = number + 1
        yield _checked(frame, size)


def _all_frames(stream: Any) -> Iterator[Any]:
    size = _frame_size(stream)
    for count, frame in enumerate(stream.container.decode(stream), 1):
        _check_length(count, size)
        yield _checked(frame, size)


def _frame_size(stream: Any) -> tuple[int, int]:
    return stream.codec_context.height, stream.codec_context.width


def _checked(frame: Any, size: tuple[int, int]) -> Any:
    if (frame.height, frame.width) != size:
        raise DataError(f"has a {(frame.height, frame.width)} frame among {size} ones")
    return frame


def _check_length(frames: int, size: tuple[int, int]) -> None:
    check_limits(frames=frames)
    if (pixels := frames * size[0] * size[1]) > MAX_VIDEO_PIXELS:
        raise DataError(f"claims {pixels:,} pixels; the limit is {MAX_VIDEO_PIXELS:,}")


class _File:
    """A member as a file for PyAV. BytesIO would copy a whole memoryview."""

    def __init__(self, member: Member) -> None:
        self._member, self._position = member, 0

    def read(self, size: int) -> bytes:
        data = bytes(self._member[self._position : self._position + size])
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int) -> int:
        start = {io.SEEK_CUR: self._position, io.SEEK_END: len(self._member)}.get(whence, 0)
        self._position = max(0, start + offset)
        return self._position

    def tell(self) -> int:
        return self._position


@contextmanager
def _opened(member: Member, container: str = "avi") -> Iterator[Any]:
    """The first video stream. FFmpeg's errors become DataErrors."""
    av = require("av", "rgb")
    options = {"max_pixels": str(MAX_BYTES // 16)}
    # Before version 19, PyAV raises on a title that is not UTF-8, unless it is told not to.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        # Naming the format keeps FFmpeg from treating the bytes as a playlist of other files.
        with av.open(_File(member), "r", format=container, options=options, **lenient) as video:
            if not video.streams.video or video.streams.video[0].codec_context is None:
                raise DataError("has no video stream that FFmpeg can decode")
            stream = video.streams.video[0]
            stream.codec_context.thread_count = 1  # sequences are decoded side by side already
            _check_length(len(stream.index_entries), _frame_size(stream))
            yield stream
    except MemoryError:
        raise
    except av.FFmpegError as error:
        raise DataError(f"is not a valid {container.upper()} file ({error.strerror})") from None


def _check_duration(data: Member, container: str) -> None:
    """FFmpeg gives a video that was cut short as a shorter one, with no error."""
    with _opened(data, container) as stream:
        video = stream.container
        packets = (packet for packet in video.demux() if packet.pts is not None)
        ends = ((packet.pts + (packet.duration or 0)) * packet.time_base for packet in packets)
        found, declared = float(max(ends, default=0)), (video.duration or 0) / 1e6
        if found < declared - _SECONDS_UNCOUNTED:
            raise DataError(f"is cut short: it has {found:.2f} of its {declared:.2f} seconds")


def _check_structure(member: Member) -> None:
    """Walk the RIFF chunks. FFmpeg skips over damage, and gives a shorter video with no error.

    Chunks must follow one another up to the end that the headers declare. A video that was written
    to a pipe declares no true end, so its chunks must reach the end of the file.
    """
    position, declared_end, has_size = 0, 0, False
    for _ in range(_MAX_CHUNKS):
        header = bytes(member[position : position + _CHUNK.size])
        if not header or (has_size and position >= declared_end and header[:4] != b"RIFF"):
            return
        if len(header) < _CHUNK.size:
            raise DataError(f"is cut short at {len(member):,} bytes")
        name, size = _CHUNK.unpack(header)
        if not _CHUNK_NAME.fullmatch(name):
            raise _no_chunk(member, position)
        end = position + _CHUNK.size + size
        is_list = name in (b"RIFF", b"LIST")
        if end > len(member) and not (is_list and size == _UNKNOWN_SIZE):
            raise DataError(f"is cut short: {len(member):,} of {end:,} bytes")
        if name == b"RIFF":
            declared_end, has_size = (0 if size == _UNKNOWN_SIZE else end), False
        elif _VIDEO_CHUNK.fullmatch(name):
            has_size = has_size or end <= declared_end  # a true size covers the first frame
        elif name == b"idx1" and size and not any(member[end - _INDEX_ENTRY_SIZE : end]):
            raise _no_chunk(member, end - _INDEX_ENTRY_SIZE)
        position = position + _CHUNK.size + 4 if is_list else end + size % 2
    raise DataError(f"has over {_MAX_CHUNKS:,} chunks, the limit for a video")


def _no_chunk(member: Member, position: int) -> DataError:
    if any(member[position + 4 : position + 12]):
        return DataError(f"is not a valid AVI file (no chunk starts at byte {position:,})")
    return DataError(
        f"has NUL bytes in place of data at byte {position:,} of {len(member):,}, as an unfinished "
        "download leaves a file"
    )
