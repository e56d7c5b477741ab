"""What a modality declares. Ingest, loading and drawing use these attributes and methods."""

from abc import ABC, abstractmethod
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Array = NDArray[Any]
Shape = tuple[int, ...]
RGBFit = Literal["stretch", "frame", "person"]


class Fit(NamedTuple):
    """How RGB frames are resized: `rgb_size` and `rgb_fit`."""

    height: int
    width: int
    #: "area" is for the OpenGait adapter: it stretches the content with OpenCV's INTER_AREA.
    mode: RGBFit | Literal["area"] = "stretch"


class Modality(ABC):
    """One kind of data, from its files in the download to its clips in a batch."""

    name: str
    #: The tags that mark its files in the download. The first is the usual one.
    tags: tuple[str, ...]
    #: The arrays that `accepts` takes, in words, for messages.
    expected: str
    #: The type of a loaded clip.
    dtype: type[np.generic]
    #: Whether a float `dtype` in the loader scales its values from 0..255 to 0..1.
    is_image = False
    #: Whether its files may be AVI videos, which are stored as they are.
    may_be_video = False
    #: Whether it has `draw`.
    can_draw = True

    @abstractmethod
    def accepts(self, frame: Shape, dtype: np.dtype[Any]) -> bool:
        """Whether a store may hold frames of this shape and type."""

    def as_stored(self, array: Array) -> Array:
        """A source file's array in the form that is stored, if that loses nothing."""
        return array.astype(array.dtype.newbyteorder("<"), copy=False)

    def as_loaded(self, stored: Array) -> Array:
        """A view of the stored frames, in the shape that users get."""
        return stored

    def crop(self, clip: Array) -> Array:
        """A view of the clip as `crop=True` cuts it."""
        return clip

    def resize(self, clip: Array, fit: Fit) -> Array:
        """The clip as `rgb_size` and `rgb_fit` make it."""
        return clip

    def draw(self, frame: Array, size: int) -> Image.Image:
        """One stored frame, fitted into a black RGB square with sides of `size` pixels."""
        raise NotImplementedError(f"{self.name} is not a picture")


class Companion(Modality):
    """Metadata for each frame of another modality. It does not count as a sequence on its own.

    The download has no such files, so users' files with its tags may hold anything, and ingest
    ignores those of another shape. If a store lacks it, `decode_video` measures it.
    """

    #: The name of the modality that it describes.
    describes: str
    frame_shape: Shape


def without_loss(array: Array, dtype: type[np.generic]) -> Array:
    """The array cast to `dtype` if no value changes, and otherwise unchanged."""
    if array.dtype.kind == "c":
        return array
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype)
    return converted if np.array_equal(converted, array) else array
