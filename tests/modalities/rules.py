"""How the field prepares RGB frames, written out plainly. Frames are (3, H, W)."""

import math

import numpy as np
from PIL import Image


def strip(frame):
    """The content, or None if the frame is all black."""
    grey = np.rint(np.tensordot([0.299, 0.587, 0.114], frame, 1))
    rows, columns = np.nonzero(grey > 15)
    if len(rows) == 0:
        return None
    return frame[:, rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]


def _resample(frame, size, taps):
    result = frame.astype(float)
    for axis, new in zip((1, 2), size, strict=True):
        old = frame.shape[axis]
        lines = [
            sum(
                weight * result.take(min(max(i, 0), old - 1), axis)
                for i, weight in taps(k, old, new)
            )
            for k in range(new)
        ]
        result = np.stack(lines, axis)
    return result


def _bilinear(k, old, new):
    centre = (k + 0.5) * old / new - 0.5
    i = math.floor(centre)
    return [(i, 1 - (centre - i)), (i + 1, centre - i)]


def _area(k, old, new):
    start, stop = k * old / new, (k + 1) * old / new
    pixels = range(math.floor(start), math.ceil(stop))
    return [(i, (min(stop, i + 1) - max(start, i)) * new / old) for i in pixels]


def _two_taps(k, old, new):
    i = math.floor(k * old / new)
    f = max(0, k + 1 - (i + 1) * new / old) % 1
    return [(i, 1 - f), (i + 1, f)]


def fitted(frame, size):
    height, width = size
    scaled = max(1, height * frame.shape[2] // frame.shape[1])
    resized = _resample(frame, (height, scaled), _bilinear)
    if scaled >= width:
        left = math.ceil((scaled - width) / 2)
        return resized[:, :, left : left + width]
    left = (width - scaled) // 2
    return np.pad(resized, [(0, 0), (0, 0), (left, width - scaled - left)])


def person(frame, size):
    content = strip(frame)
    return fitted(frame if content is None else content, size)


def stretched(frame, size):
    content = strip(frame)
    image = Image.fromarray((frame if content is None else content).transpose(1, 2, 0))
    return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR)).transpose(2, 0, 1)


def organised(frame, size):
    content = strip(frame)
    content = frame[:, :1, :1] if content is None else content
    shrinks = content.shape[1] >= size[0] and content.shape[2] >= size[1]
    return _resample(content, size, _area if shrinks else _two_taps)


RULES = {"frame": fitted, "person": person, "stretch": stretched, "area": organised}
