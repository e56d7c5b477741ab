"""Finding the content of RGB frames on black padding, and resizing it.

Frames are uint8 `(H, W, 4)` here: red, green, blue and an unused byte. That is the layout in which
FFmpeg converts and torch resizes quickest. Both release the GIL, and so does NumPy.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain

import numpy as np

from ccgr_data.modalities.base import Array, Fit

#: The rows and columns of a frame's content. None if the frame is all black.
Box = tuple[slice, slice] | None

# Content is grey above 15, since compression leaves the padding not quite black. The weights are
# OpenCV's, in units of 2**-15, and its rounding makes 15.5 the threshold.
_RED, _GREEN, _BLUE = 9798, 19235, 3735
_THRESHOLD = 31 * 2**14
_ANY_CHANNEL_ABOVE_15 = 0x00F0F0F0

# Frames are handled in groups: enough to share out Python's overhead, few enough to stay in cache.
_GROUP_PIXELS = 2**19
_MAX_SHIFT = 1 / 64  # of a source pixel
_CHANNEL_BITS = np.array([0, 8, 16], np.int32)[:, None, None]


def group_size(height: int, width: int) -> int:
    """How many frames of this size to pass to `content_boxes` and `fit_frames` at a time."""
    return max(1, _GROUP_PIXELS // (height * width))


def interleaved(clip: Array) -> Iterator[Array]:
    """A `(T, 3, H, W)` clip as groups of `(H, W, 4)` frames."""
    step = group_size(*clip.shape[2:])
    for start in range(0, len(clip), step):
        planes = clip[start : start + step]
        frames = np.zeros((len(planes), *clip.shape[2:], 4), np.uint8)
        for channel in range(3):
            frames[..., channel] = planes[:, channel]
        yield frames


def _words(frame: Array) -> Array:
    """`(H, W)`: one int32 a pixel, with red in its lowest byte."""
    return frame.view("<i4")[..., 0]


def _write_planes(frame: Array, slot: Array) -> None:
    """Into uint8 `(3, H, W)`. NumPy vectorises the shift and the cast, but not a strided copy."""
    slot[:] = _words(frame) >> _CHANNEL_BITS


def content_boxes(frames: Sequence[Array] | Array) -> list[Box]:
    """For each frame, the smallest rectangle that holds every pixel whose grey is above 15."""
    words = list(map(_words, frames))
    # Grey is costly, so it is computed only where some frame has some channel above 15.
    combined = words[0].copy()
    for frame in words[1:]:
        combined |= frame
    combined &= _ANY_CHANNEL_ABOVE_15
    [area] = _bounds(combined[None], 1, 0, 0)
    if area is None:
        return [None] * len(frames)
    pixels = np.array([frame[area] for frame in words])
    grey, channel = pixels & 255, np.empty_like(pixels)
    grey *= _RED
    for weight in (_GREEN, _BLUE):  # in place, since NumPy makes temporaries under the GIL
        pixels >>= 8
        np.bitwise_and(pixels, 255, out=channel)
        channel *= weight
        grey += channel
    return _bounds(grey, _THRESHOLD, area[0].start, area[1].start)


def _bounds(values: Array, least: int, top: int, left: int) -> list[Box]:
    """The box around the values of at least `least` in each `(H, W)`, which is at (top, left)."""
    rows, columns = values.max(axis=2) >= least, values.max(axis=1) >= least
    boxes = zip(_spans(rows, top), _spans(columns, left), strict=True)
    return [box if found else None for box, found in zip(boxes, rows.any(axis=1), strict=True)]


def _spans(flags: Array, offset: int) -> Iterator[slice]:
    """For each row of flags, from the first true one to the last."""
    starts, stops = flags.argmax(axis=1), flags.shape[1] - flags[:, ::-1].argmax(axis=1)
    return map(slice, (offset + starts).tolist(), (offset + stops).tolist())


def box_size(box: Box) -> tuple[int, int]:
    """(height, width). OpenGait gives an all-black frame the size 1 x 1."""
    return (box[0].stop - box[0].start, box[1].stop - box[1].start) if box else (1, 1)


def fit_frames(
    frames: Sequence[Array] | Array,
    fit: Fit | None,
    slots: Sequence[Array] | Array,
    boxes: Sequence[Box] | None = None,
) -> None:
    """Write each frame into its `(3, H, W)` slot, fitted. Pass `boxes` if they are known."""
    if fit is None:
        for frame, slot in zip(frames, slots, strict=True):
            _write_planes(frame, slot)
    elif fit.mode == "frame":
        _keep_aspect(frames, fit, slots)
    else:
        for frame, box, slot in zip(frames, boxes or content_boxes(frames), slots, strict=True):
            content = frame[box] if box else frame
            if fit.mode == "person":
                _keep_aspect([content], fit, [slot])
            elif fit.mode == "stretch":
                _write_planes(_bilinear([content], fit.height, fit.width, antialias=True)[0], slot)
            else:
                slot[:] = _opencv_area(content if box else frame[:1, :1], fit)


def needs_true_shape(fit: Fit, clip: Array) -> bool:
    """Whether a clip needs `fit_stretched`, given that its dataset stretches crops to a square."""
    return fit.mode in ("frame", "person") and clip.shape[-2] == clip.shape[-1]


def fit_stretched(clip: Array, ratios: Array, fit: Fit) -> Array:
    """Fit square crops `(T, 3, S, S)` by their true heights and widths, `(T, 2)`."""
    fitted = np.empty((len(clip), 3, *fit[:2]), np.uint8)
    frames = chain.from_iterable(interleaved(clip))
    for frame, (height, width), slot in zip(frames, bounded(ratios), fitted, strict=True):
        box = content_boxes([frame])[0] if fit.mode == "person" else None
        _keep_aspect([frame[box] if box else frame], fit, [slot], pixel=(height, width))
    return fitted


def bounded(ratios: Array) -> list[tuple[int, int]]:
    """Heights and widths, kept to a shape that takes little memory to restore."""
    return [(height, min(width, 32 * height)) for height, width in np.maximum(ratios, 1).tolist()]


def _keep_aspect(
    frames: Sequence[Array] | Array,
    fit: Fit,
    slots: Sequence[Array] | Array,
    pixel: tuple[int, int] = (1, 1),
) -> None:
    """Scale frames of one size to `fit.height`, then pad or cut their sides to `fit.width`.

    `pixel` is the true shape of their pixels, as a height and a width.
    """
    height, width, _ = frames[0].shape
    scaled = max(1, fit.height * width * pixel[1] // (height * pixel[0]))
    if scaled < fit.width:
        resized, left = _bilinear(frames, fit.height, scaled), (fit.width - scaled) // 2
        for number, slot in enumerate(slots):
            slot.fill(0)
            _write_planes(resized[number], slot[:, :, left : left + scaled])
        return
    excess = scaled - fit.width
    margin, scaled_margin = _skipped_margin(width, scaled, excess // 2)
    middles = [frame[:, margin : width - margin] for frame in frames]
    resized = _bilinear(middles, fit.height, scaled - 2 * scaled_margin)
    left = (excess + 1) // 2 - scaled_margin
    for number, slot in enumerate(slots):
        _write_planes(resized[number, :, left : left + fit.width], slot)


@lru_cache(maxsize=4096)
def _skipped_margin(width: int, scaled: int, unused: int) -> tuple[int, int]:
    """How many columns on each side need no resizing, counted before and after scaling.

    `unused` scaled columns are dropped from each side anyway. The margin ends where the two pixel
    grids have a common edge, so the other columns are sampled where they would be without it.
    """
    for margin in range(unused * width // scaled - 1, 0, -1):
        scaled_margin = round(margin * scaled / width)
        if abs(scaled_margin * width / scaled - margin) <= _MAX_SHIFT:
            return margin, scaled_margin
    return 0, 0


def _bilinear(
    frames: Sequence[Array] | Array, height: int, width: int, antialias: bool = False
) -> Array:
    """`(N, H, W, 4)`, as OpenCV's INTER_LINEAR or, with `antialias`, as Pillow's BILINEAR."""
    import torch  # here, because ingest and verify use this package without torch

    batch = frames[0][None].copy() if len(frames) == 1 else np.array(frames)
    channels_last = torch.from_numpy(batch.transpose(0, 3, 1, 2))
    resized = torch.nn.functional.interpolate(
        channels_last, (height, width), mode="bilinear", antialias=antialias
    )
    return np.ascontiguousarray(resized.numpy().transpose(0, 2, 3, 1))  # usually no copy


def _opencv_area(frame: Array, fit: Fit) -> Array:
    """OpenCV's INTER_AREA, as `(3, H, W)`. It averages areas only if neither side grows."""
    height, width = frame.shape[:2]
    weights = _area_weights if height >= fit.height and width >= fit.width else _two_tap_weights
    planes = frame.transpose(2, 0, 1)[:3].astype(np.float32, "C")
    resized: Array = np.rint(weights(height, fit.height) @ planes @ weights(width, fit.width).T)
    return resized


def _area_weights(old: int, new: int) -> Array:
    """`(new, old)`: the share of each new pixel that lies over each old one."""
    covered = np.clip(np.linspace(0, old, new + 1)[:, None] - np.arange(old), 0, 1)
    return (np.diff(covered, axis=0) * new / old).astype(np.float32)


def _two_tap_weights(old: int, new: int) -> Array:
    """`(new, old)`. The arithmetic is in OpenCV's order, since rounding decides exact edges."""
    pixels, growth = np.arange(new), new / old
    first = np.floor(pixels * (1 / growth)).astype(np.intp)
    share = np.maximum(pixels + 1 - (first + 1) * growth, 0).astype(np.float32) % 1
    weights = np.zeros((new, old), np.float32)
    weights[pixels, first] = 1 - share
    weights[pixels, np.minimum(first + 1, old - 1)] += share
    return weights
