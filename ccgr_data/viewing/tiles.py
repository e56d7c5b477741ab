"""One frame of any modality as a square picture."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageDraw, ImageOps

from ccgr_data.catalog.modalities import (
    BONES,
    JOINTS,
    PARSING_CLASSES,
    PARSING_STEP,
    Modality,
    joints_of,
)

# Left is warm and right is cool, in parsing maps and skeletons alike.
_LEFT, _RIGHT, _MIDDLE = "#ffa94d", "#66d9e8", "#ced4da"
CLASS_COLOURS = {
    "background": "#000000", "hat": "#e64980", "hair": "#a9714b", "glove": "#ffe066",
    "sunglasses": "#5f3dc4", "upper clothes": "#f25c54", "dress": "#da77f2", "coat": "#9775fa",
    "socks": "#c0eb75", "pants": "#4c7cf0", "torso skin": "#e0a884", "scarf": "#51cf66",
    "skirt": "#0ca678", "face": "#ffd8b8", "left arm": _LEFT, "right arm": _RIGHT,
    "left leg": "#f08c00", "right leg": "#22b8cf", "left shoe": "#ffd43b", "right shoe": "#c5f6fa",
}  # fmt: skip

# A grey value that is no class is white, and never passes for one.
_PALETTE = np.full((256, 3), 255, np.uint8)
_PALETTE[::PARSING_STEP] = [ImageColor.getrgb(CLASS_COLOURS[name]) for name in PARSING_CLASSES]

_OVERSAMPLE = 4  # pillow draws lines with no anti-aliasing


def draw_tile(modality: Modality, frame: NDArray[Any], size: int) -> Image.Image:
    """A frame as stored, fitted into a black RGB square: parsing in colour, a pose as bones."""
    if modality == "pose":
        return _skeleton(joints_of(frame[None])[0], size * _OVERSAMPLE).reduce(_OVERSAMPLE)
    if modality == "rgb":
        picture, method = Image.fromarray(frame.transpose(1, 2, 0)), Image.Resampling.BICUBIC
    else:
        picture = Image.fromarray(_PALETTE[frame] if modality == "parsing" else frame)
        method = Image.Resampling.NEAREST
    shape = [max(1, side * size // max(picture.size)) for side in picture.size]
    fitted = picture.resize((shape[0], shape[1]), method).convert("RGB")
    return ImageOps.pad(fitted, (size, size), method)


def _skeleton(pose: NDArray[Any], size: int) -> Image.Image:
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
    for side, colour in (("left", _LEFT), ("right", _RIGHT)):
        if all(JOINTS[joint].startswith(side) for joint in joints):
            return colour
    return _MIDDLE
