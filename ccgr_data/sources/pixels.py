"""A frame's pixels as a mask, a parsing map or colours, by Pillow's conversions."""

import numpy as np
from PIL import Image

from ccgr_data.errors import DataError
from ccgr_data.modalities.base import Array, without_loss
from ccgr_data.sources.frames import Frame


def grey_of(frame: Frame) -> Array:
    """The alpha channel if it varies or is all transparent, and otherwise the grey values."""
    picture = _as_picture(frame)
    if not picture.has_transparency_data:
        return np.asarray(picture.convert("L"))
    rgba = picture.convert("RGBA")
    alpha = np.asarray(rgba.getchannel("A"))
    is_mask = alpha.min() < alpha.max() or not alpha.any()
    # A palette of colours holds indexes, perhaps of several people, whom alpha would merge.
    return alpha if is_mask and not _has_colour_palette(picture) else np.asarray(rgba.convert("L"))


def classes_of(frame: Frame) -> Array:
    """The indexes of a palette of colours, and otherwise the grey values."""
    if _has_colour_palette(picture := _as_picture(frame)):
        return np.asarray(picture)
    is_lossy = frame.lossy and picture.format != "WEBP"  # which may be lossless
    if is_lossy or np.ptp(np.asarray(picture.convert("RGB")), axis=2).any():
        raise DataError("is a JPEG, a video or in colour, which does not keep class numbers")
    return np.asarray(picture.convert("L"))


def colours_of(frame: Frame) -> Array:
    content = frame.content
    return np.asarray(content.convert("RGB")) if isinstance(content, Image.Image) else content


def _as_picture(frame: Frame) -> Image.Image:
    """An array may be `(H, W)`, `(1, H, W)`, or `(H, W, C)` with up to four channels."""
    pixels = frame.content
    if isinstance(pixels, Image.Image):
        if not pixels.mode.startswith(("I", "F")):
            return pixels
        pixels = np.asarray(pixels)  # Pillow would clip these values
    if pixels.ndim == 3 and 1 in pixels.shape[::2]:
        pixels = pixels[0] if len(pixels) == 1 else pixels[..., 0]
    if pixels.ndim != 2 and not (pixels.ndim == 3 and pixels.shape[2] <= 4):
        raise DataError(f"has a mask of shape {pixels.shape}, where one person's is (H, W)")
    if pixels.dtype != np.uint8 and (pixels := without_loss(pixels, np.uint8)).dtype != np.uint8:
        raise DataError(
            f"holds {pixels.dtype}, but masks are whole numbers from 0 to 255. Threshold "
            "probabilities first, as in `masks > 0.5`"
        )
    return Image.fromarray(pixels)


def _has_colour_palette(picture: Image.Image) -> bool:
    colours = np.reshape(picture.getpalette() or [], (-1, 3))
    return picture.mode == "P" and bool(np.ptp(colours, axis=1).any())
