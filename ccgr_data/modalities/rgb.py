"""RGB: person crops on black padding, as videos or as arrays."""

from typing import Any

import numpy as np
from PIL import Image

from ccgr_data.modalities.base import Array, Fit, Shape
from ccgr_data.modalities.images import Images, in_square

_CONTENT = [0] * 16 + [255] * 240  # grey above 15; video compression leaves padding not quite black


def content_of(frame: Array) -> Image.Image:
    """A frame without its padding. One that is all black stays whole."""
    image = Image.merge("RGB", [Image.fromarray(channel) for channel in frame])
    return image.crop(image.convert("L").point(_CONTENT).getbbox())


class RGB(Images):
    name = "rgb"
    tags = ("rgb",)
    expected = "uint8 (T, 3, H, W)"
    may_be_video = True

    def accepts(self, frame: Shape, dtype: np.dtype[Any]) -> bool:
        return len(frame) == 3 and frame[0] == 3 and dtype == np.uint8

    def resize(self, clip: Array, fit: Fit) -> Array:
        """Cut each frame to its content, and resize that to `size`: (height, width)."""
        size = fit[:2]
        resized = np.empty((len(clip), 3, *size), np.uint8)
        for frame, out in zip(clip, resized, strict=True):
            fitted = content_of(frame).resize(size[::-1], Image.Resampling.BILINEAR)
            out[:] = np.asarray(fitted).transpose(2, 0, 1)
        return resized

    def draw(self, frame: Array, size: int) -> Image.Image:
        return in_square(Image.fromarray(frame.transpose(1, 2, 0)), size, Image.Resampling.BICUBIC)
