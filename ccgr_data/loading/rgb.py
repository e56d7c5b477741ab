"""RGB frames are person crops on black padding."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_CONTENT = [0] * 16 + [255] * 240  # grey above 15; video compression leaves padding not quite black


def strip_and_resize(clip: NDArray[np.uint8], size: tuple[int, int]) -> NDArray[np.uint8]:
    """Cut each (3, H, W) frame to its content, and resize that to `size`: (height, width)."""
    resized = np.empty((len(clip), 3, *size), np.uint8)
    for frame, out in zip(clip, resized, strict=True):
        image = Image.merge("RGB", [Image.fromarray(channel) for channel in frame])
        content = image.crop(image.convert("L").point(_CONTENT).getbbox())
        out[:] = np.asarray(content.resize(size[::-1], Image.Resampling.BILINEAR)).transpose(
            2, 0, 1
        )
    return resized
