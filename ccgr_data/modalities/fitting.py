"""Finding the content of RGB frames on black padding, and resizing it with OpenCV.

Frames are uint8 `(H, W, 3)` here. They are written into slots of a clip, which are `(3, H, W)`.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from ccgr_data._runtime.extras import require
from ccgr_data.modalities.base import Array, Fit

_BLACK = 15  # the brightest grey of the padding, which compression leaves not quite black
_MAX_SHIFT = 1 / 64  # of a source pixel

# OpenCV computes a result of this many pixels on the calling thread. A larger one may start its
# thread pool, and a worker that is forked after that hangs if it calls `cv2.setNumThreads(1)`.
_MAX_PIXELS = 2**16


def _opencv() -> Any:
    return require("cv2", "rgb")


def interleaved(planes: Array) -> Array:
    """A frame, from `(3, H, W)`."""
    return _opencv().merge(list(planes))


def content_of(frame: Array) -> Array:
    """The smallest rectangle that holds every pixel whose grey is above 15. It may be empty."""
    cv2 = _opencv()
    # Grey is costly, so it is computed only between the columns that have a bright channel.
    [bright] = (frame.max(axis=0).ravel() > _BLACK).nonzero()
    if len(bright) == 0:
        return frame[:0, :0]
    frame = frame[:, bright[0] // 3 : bright[-1] // 3 + 1]
    mask = np.empty(frame.shape[:2], np.uint8)
    rows = max(1, _MAX_PIXELS // frame.shape[1])
    for start in range(0, len(frame), rows):
        grey = cv2.cvtColor(frame[start : start + rows], cv2.COLOR_RGB2GRAY)
        cv2.threshold(grey, _BLACK, 255, cv2.THRESH_BINARY, mask[start : start + rows])
    left, top, width, height = cv2.boundingRect(mask)
    return frame[top : top + height, left : left + width]


def fit_frame(frame: Array, fit: Fit | None, slot: Array, content: Array | None = None) -> None:
    """Write the frame into its slot, fitted. Pass its `content` if that is known."""
    cv2 = _opencv()
    if fit is None:
        cv2.split(frame, list(slot))
        return
    if fit.mode != "frame":
        content = content_of(frame) if content is None else content
        if content.size:
            frame = content
        elif fit.mode == "area":  # OpenGait gives an all-black frame the size 1 x 1
            frame = frame[:1, :1]
    if fit.mode == "area":
        resized = cv2.resize(frame, (fit.width, fit.height), interpolation=cv2.INTER_AREA)
        cv2.split(resized, list(slot))
    elif fit.mode == "stretch":
        shrinks = frame.shape[0] > fit.height or frame.shape[1] > fit.width
        cv2.split(_bilinear(frame, fit.height, fit.width, antialias=shrinks), list(slot))
    else:
        _keep_aspect(frame, slot)


def needs_true_shape(fit: Fit, clip: Array) -> bool:
    """Whether a clip needs `fit_stretched`, given that its dataset stretches crops to a square."""
    return fit.mode in ("frame", "person") and clip.shape[-2] == clip.shape[-1]


def fit_stretched(clip: Array, ratios: Array, fit: Fit) -> Array:
    """Fit square crops `(T, 3, S, S)` by their true heights and widths, `(T, 2)`."""
    fitted = np.empty((len(clip), 3, *fit[:2]), np.uint8)
    for frame, pixel, slot in zip(map(interleaved, clip), bounded(ratios), fitted, strict=True):
        content = content_of(frame) if fit.mode == "person" else frame
        _keep_aspect(content if content.size else frame, slot, pixel)
    return fitted


def bounded(ratios: Array) -> list[tuple[int, int]]:
    """Heights and widths, kept to a shape that takes little memory to restore."""
    return [(height, min(width, 32 * height)) for height, width in np.maximum(ratios, 1).tolist()]


def _keep_aspect(frame: Array, slot: Array, pixel: tuple[int, int] = (1, 1)) -> None:
    """Scale the frame to the slot's height, then pad or cut its sides to the slot's width.

    `pixel` is the true shape of its pixels, as a height and a width.
    """
    cv2 = _opencv()
    (height, width), (new_height, new_width) = frame.shape[:2], slot.shape[1:]
    scaled = max(1, new_height * width * pixel[1] // (height * pixel[0]))
    if scaled < new_width:
        resized, left = _bilinear(frame, new_height, scaled), (new_width - scaled) // 2
        right = new_width - scaled - left
        cv2.split(cv2.copyMakeBorder(resized, 0, 0, left, right, cv2.BORDER_CONSTANT), list(slot))
        return
    excess = scaled - new_width
    margin, scaled_margin = _skipped_margin(width, scaled, excess // 2)
    resized = _bilinear(frame[:, margin : width - margin], new_height, scaled - 2 * scaled_margin)
    left = (excess + 1) // 2 - scaled_margin
    cv2.split(resized[:, left : left + new_width], list(slot))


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


def _bilinear(frame: Array, height: int, width: int, antialias: bool = False) -> Array:
    """OpenCV's resize. It cannot anti-alias, so torch does that, and also makes large results."""
    if not antialias and height * width <= _MAX_PIXELS:
        return _opencv().resize(frame, (width, height))
    import torch  # here, because ingest and verify use this package without torch

    channels_last = torch.from_numpy(frame[None].copy().transpose(0, 3, 1, 2))
    resized = torch.nn.functional.interpolate(
        channels_last, (height, width), mode="bilinear", antialias=antialias
    )
    return resized.numpy()[0].transpose(1, 2, 0)
