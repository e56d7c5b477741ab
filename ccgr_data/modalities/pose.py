"""Poses: x, y and a confidence for each of 17 joints."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ccgr_data.catalog.body import BONES, JOINTS
from ccgr_data.modalities.base import Array, Modality, Shape

POSE_SHAPES = ((56,), (51,), (17, 3))

#: Left is warm and right is cool, in skeletons and parsing maps alike.
LEFT, RIGHT = "#ffa94d", "#66d9e8"
_MIDDLE = "#ced4da"
_OVERSAMPLE = 4  # pillow draws lines with no anti-aliasing


class Pose(Modality):
    name = "pose"
    tags = ("pose",)
    expected = "float (T, 56), (T, 51) or (T, 17, 3)"
    dtype = np.float32

    def accepts(self, frame: Shape, dtype: np.dtype[Any]) -> bool:
        return frame in POSE_SHAPES and dtype.kind == "f"

    def as_loaded(self, stored: Array) -> Array:
        """`(T, 17, 3)`, without the download's five box and score columns."""
        return stored.reshape(len(stored), -1)[:, -3 * len(JOINTS) :].reshape(-1, len(JOINTS), 3)

    def draw(self, frame: Array, size: int) -> Image.Image:
        return _skeleton(self.as_loaded(frame[None])[0], size * _OVERSAMPLE).reduce(_OVERSAMPLE)


def _skeleton(pose: Array, size: int) -> Image.Image:
    """The joints that were found, scaled to fill the square."""
    picture = Image.new("RGB", (size, size))
    seen = np.isfinite(pose).all(axis=1) & (pose[:, 2] > 0)
    if not seen.any():
        return picture
    found = pose[seen, :2].astype(np.float64)
    low, high = found.min(axis=0), found.max(axis=0)
    fitted = size * (0.5 + 0.88 * (found - (low + high) / 2) / ((high - low).max() or 1))
    points = dict(zip(np.flatnonzero(seen).tolist(), fitted.tolist(), strict=True))
    pen, width = ImageDraw.Draw(picture), max(1, size // 56)
    for start, end in BONES:
        if start in points and end in points:
            pen.line([*points[start], *points[end]], _colour(start, end), width)
    for joint, (x, y) in points.items():
        pen.ellipse((x - width, y - width, x + width, y + width), _colour(joint))
    return picture


def _colour(*joints: int) -> str:
    for side, colour in (("left", LEFT), ("right", RIGHT)):
        if all(JOINTS[joint].startswith(side) for joint in joints):
            return colour
    return _MIDDLE
