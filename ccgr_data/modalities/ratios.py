"""Ratios: the height and width of each RGB frame's content, before it was resized."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ccgr_data.modalities.base import Array, Companion, Shape, without_loss


class Ratios(Companion):
    name = "ratios"
    tags = ("ratios", "ratio")
    expected = "whole numbers (T, 2)"
    dtype = np.int64
    describes = "rgb"
    frame_shape = (2,)

    def accepts(self, frame: Shape, dtype: np.dtype[Any]) -> bool:
        return frame == self.frame_shape and dtype == np.int64

    def as_stored(self, array: Array) -> Array:
        return without_loss(array, np.int64)

    def draw(self, frame: Array, size: int) -> Image.Image:
        """The outline of a box with that aspect ratio."""
        picture = Image.new("RGB", (size, size))
        sides = np.maximum(frame, 1)
        top, left = (size - 1) * (1 - sides / sides.max()) / 2
        ImageDraw.Draw(picture).rectangle((left, top, size - 1 - left, size - 1 - top))
        return picture
