"""Silhouettes: white on black, with grey edges."""

import numpy as np
from PIL import Image

from ccgr_data.modalities.base import Array
from ccgr_data.modalities.images import GreyImages, in_square


class Silhouette(GreyImages):
    name = "silhouette"
    tags = ("sil", "silhouette")

    def as_stored(self, array: Array) -> Array:
        """A mask of 0 and 1, of any type, becomes 0 and 255."""
        image = array.astype(np.uint8) if array.dtype == np.bool_ else super().as_stored(array)
        is_mask = image.dtype == np.uint8 and image.max(initial=0) == 1
        return image * np.uint8(255) if is_mask else image

    def draw(self, frame: Array, size: int) -> Image.Image:
        return in_square(Image.fromarray(frame), size, Image.Resampling.NEAREST)
