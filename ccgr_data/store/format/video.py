"""AVI members, through PyAV."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ccgr_data._runtime.extras import require
from ccgr_data.errors import DataError
from ccgr_data.modalities import COMPANIONS, MODALITIES
from ccgr_data.modalities.base import Array, Fit, Shape
from ccgr_data.store.format.limits import MAX_BYTES, check_limits
from ccgr_data.store.format.members import Member, is_video


def count_frames(member: Member) -> int:
    """Decode a whole video to count its frames: an AVI's header may be wrong about them."""
    if not is_video(member):
        raise DataError("is not an AVI file")
    if len(member) < (declared := 8 + int.from_bytes(member[4:8], "little")):
        raise DataError(f"is cut short: {len(member):,} of {declared:,} bytes")
    count = sum(1 for _ in _frames(member))
    if count == 0:
        raise DataError("holds zero frames")
    return count


def video_frame_shape(member: Member) -> Shape:
    """`(3, H, W)`, from the first frame."""
    for frame in _frames(member):
        return 3, frame.height, frame.width
    raise DataError("holds zero frames")


def decode_video(
    member: Member,
    picks: Sequence[int],
    fit: Fit | None = None,
    *,
    out: Array | None = None,
    ratios: Array | None = None,
) -> Array:
    """The picked frames as uint8 (T, 3, H, W), fitted. They are written into `out` if it is given.

    `ratios`, an int64 (T, 2), is filled with the height and width of each frame's content.
    """
    clip = _decode(member, picks)
    if ratios is not None:
        ratios[:] = COMPANIONS["ratios"].measure(clip)
    clip = MODALITIES["rgb"].resize(clip, fit) if fit else clip
    if out is None:
        return clip
    out[:] = clip
    return out


def _decode(member: Member, picks: Sequence[int]) -> NDArray[np.uint8]:
    """The picked frames as (T, 3, H, W). Decoding stops at the last of them."""
    places = defaultdict(list)
    for place, number in enumerate(picks):
        places[number].append(place)
    last = max(places)
    # One for the whole video. Left to itself, PyAV sets up a new one for each frame.
    converter = require("av.video.reformatter", "rgb").VideoReformatter()
    for number, frame in enumerate(_frames(member)):
        if number == 0:
            check_limits(size=len(places) * 3 * frame.height * frame.width)
            clip = np.empty((len(picks), 3, frame.height, frame.width), np.uint8)
        if number in places:
            pixels = converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            for place in places[number]:
                clip[place] = pixels.transpose(2, 0, 1)
        if number == last:
            return clip
    raise DataError(f"ends before frame {last}")


def _frames(member: Member) -> Iterator[Any]:
    av = require("av", "rgb")
    options = {"max_pixels": str(MAX_BYTES // 16)}
    try:
        # Naming the format keeps FFmpeg from treating the bytes as a playlist of other files.
        with av.open(io.BytesIO(member), "r", "avi", options, metadata_errors="ignore") as video:
            if not video.streams.video or video.streams.video[0].codec_context is None:
                raise DataError("has no video stream that FFmpeg can decode")
            stream = video.streams.video[0]
            stream.thread_count = 1  # sequences are decoded side by side already
            size = (stream.height, stream.width)
            check_limits(frames=stream.frames, size=stream.frames * 3 * size[0] * size[1])
            for count, frame in enumerate(video.decode(stream), 1):
                check_limits(frames=count, size=count * 3 * size[0] * size[1])
                if (frame.height, frame.width) != size:
                    raise DataError(f"has a {(frame.height, frame.width)} frame among {size} ones")
                yield frame
    except MemoryError:
        raise
    except av.FFmpegError as error:
        raise DataError(f"is not a valid AVI file ({error.strerror})") from None
