"""RGB: person crops on black padding, as videos or as arrays."""

from typing import Any

import numpy as np
from PIL import Image

from ccgr_data.modalities.base import Array, Fit, Shape
from ccgr_data.modalities.fitting import fit_frame, interleaved
from ccgr_data.modalities.images import Images, in_square


class RGB(Images):
    name = "rgb"
    tags = ("rgb",)
    expected = "uint8 (T, 3, H, W)"
    may_be_video = True

    def accepts(self, frame: Shape, dtype: np.dtype[Any]) -> bool:
        return len(frame) == 3 and frame[0] == 3 and dtype == np.uint8

    def resize(self, clip: Array, fit: Fit) -> Array:
        if fit.mode == "frame" and clip.shape[2:] == fit[:2]:
            return clip
        resized = np.empty((len(clip), 3, *fit[:2]), np.uint8)
        for planes, slot in zip(clip, resized, strict=True):
            fit_frame(interleaved(planes), fit, slot)
        return resized

    def draw(self, frame: Array, size: int) -> Image.Image:
        return in_square(Image.fromarray(frame.transpose(1, 2, 0)), size, Image.Resampling.BICUBIC)
