"""What the image modalities share."""

from typing import Any, Protocol, TypeVar

import numpy as np
from PIL import Image, ImageOps

from ccgr_data.modalities.base import Array, Modality, Shape, without_loss
from ccgr_data.modalities.pose import POSE_SHAPES


class _Sliceable(Protocol):
    @property
    def shape(self) -> Shape: ...

    def __getitem__(self, index: Any, /) -> Any: ...


#: A NumPy array or a tensor.
Same = TypeVar("Same", bound=_Sliceable)


def crop(frames: Same) -> Same:
    """The paper's cut of `(W // 64) * 10` columns from each side: 64 x 64 becomes 64 x 44.

    No frame is left narrower than the cut leaves a square one, so 128 x 88 stays as it is.
    """
    height, width = frames.shape[-2:]
    narrowest = height - 2 * (height // 64 * 10)
    cut = max(0, min(width // 64 * 10, (width - narrowest) // 2))
    return frames[..., cut : width - cut]


def in_square(picture: Image.Image, size: int, method: Image.Resampling) -> Image.Image:
    """The picture scaled to fit a black RGB square."""
    width, height = (max(1, side * size // max(picture.size)) for side in picture.size)
    return ImageOps.pad(
        picture.resize((width, height), method).convert("RGB"), (size, size), method
    )


class Images(Modality):
    """uint8 frames."""

    dtype = np.uint8
    is_image = True

    def as_stored(self, array: Array) -> Array:
        return array if array.dtype in (np.uint8, np.bool_) else without_loss(array, np.uint8)


class GreyImages(Images):
    """Aligned maps of a person, with one value for each pixel."""

    expected = "uint8 (T, H, W)"

    def accepts(self, frame: Shape, dtype: np.dtype[Any]) -> bool:
        return len(frame) == 2 and frame not in POSE_SHAPES and dtype == np.uint8

    def crop(self, clip: Array) -> Array:
        return crop(clip)
