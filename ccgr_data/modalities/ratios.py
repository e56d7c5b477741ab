"""Ratios: the height and width of each RGB frame's content, before it was resized."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ccgr_data.modalities.base import Array, Companion, Shape, without_loss
from ccgr_data.modalities.rgb import content_of

_SIDE = 128  # of the frames that OpenGait's script stores beside the ratios


class Ratios(Companion):
    name = "ratios"
    tags = ("ratios", "ratio")
    expected = "whole numbers (T, 2)"
    dtype = np.int64
    since_format = 2
    describes = "rgb"

    def accepts(self, frame: Shape, dtype: np.dtype[Any]) -> bool:
        return frame == (2,) and dtype == np.int64

    def as_stored(self, array: Array) -> Array:
        return without_loss(array, np.int64)

    def measure(self, clip: Array) -> Array:
        return np.array([content_of(frame).size[::-1] for frame in clip], np.int64)

    def organise(self, clip: Array) -> Array:
        """Each frame's content at 128 x 128, by area averaging."""
        resized = np.empty((len(clip), 3, _SIDE, _SIDE), np.uint8)
        for frame, out in zip(clip, resized, strict=True):
            content = np.asarray(content_of(frame)).transpose(2, 0, 1).astype(np.float32, "C")
            out[:] = np.rint(_shares(content.shape[1]) @ content @ _shares(content.shape[2]).T)
        return resized

    def draw(self, frame: Array, size: int) -> Image.Image:
        """The outline of a box of that aspect."""
        picture = Image.new("RGB", (size, size))
        sides = np.maximum(frame, 1)
        top, left = (size - 1) * (1 - sides / sides.max()) / 2
        ImageDraw.Draw(picture).rectangle((left, top, size - 1 - left, size - 1 - top))
        return picture


def _shares(pixels: int) -> Array:
    """How much of each new pixel lies over each old one. Pillow's box filter takes all or none."""
    edges = np.linspace(0, pixels, _SIDE + 1)[:, None]
    covered = np.clip(edges - np.arange(pixels), 0, 1)
    return (np.diff(covered, axis=0) * _SIDE / pixels).astype(np.float32)
