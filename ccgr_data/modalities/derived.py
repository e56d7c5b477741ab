"""Modalities that users add. The manifest describes them as data, so reading needs no user code."""

from typing import Annotated, Any, Literal, get_args

import numpy as np
from PIL import Image
from pydantic import Field, model_validator

from ccgr_data.catalog.names import Record
from ccgr_data.modalities.base import Array, Modality, Shape
from ccgr_data.modalities.images import crop, in_square

#: The numeric types that NumPy and torch share.
DType = Literal[
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64",
    "float16", "float32", "float64", "complex64", "complex128",
]  # fmt: skip
DTYPES: tuple[str, ...] = get_args(DType)

MAX_FRAME_AXES = 6
_SMALLEST_SIDE = 8  # of a frame that is assumed to be a picture


class Description(Record):
    """The frames of a derived modality, and what made them."""

    dtype: DType
    frame_shape: tuple[Annotated[int, Field(ge=1, le=2**30)], ...] = Field(
        max_length=MAX_FRAME_AXES, description="Empty if a frame is one number."
    )
    picture: bool = Field(description="Whether a frame is an image: (H, W), or (C, H, W), C <= 3.")
    inputs: tuple[str, ...] = Field(default=(), description="The modalities it was made from.")
    function: str | None = Field(default=None, description="Null if it was ingested from files.")
    digest: str | None = Field(default=None, description="Of the function's code and weights.")

    @model_validator(mode="after")
    def _check_picture(self) -> "Description":
        if self.picture and not can_be_picture(self.frame_shape, np.dtype(self.dtype)):
            raise ValueError("a picture has real values, and is (H, W) or (C, H, W) with C <= 3")
        return self


def can_be_picture(frame: Shape, dtype: np.dtype[Any]) -> bool:
    return dtype.kind != "c" and (len(frame) == 2 or (len(frame) == 3 and frame[0] <= 3))


def is_picture(frame: Shape, dtype: np.dtype[Any]) -> bool:
    """The default for `Description.picture`. Float frames are not: they may be features."""
    return dtype == np.uint8 and can_be_picture(frame, dtype) and min(frame[-2:]) >= _SMALLEST_SIDE


class Undescribed(Modality):
    """A new modality while its first arrays are read. It accepts frames of any numeric type."""

    expected = f"a numeric array (T, ...) with at most {MAX_FRAME_AXES} axes after T"
    can_draw = False

    def __init__(self, name: str) -> None:
        self.name, self.tags = name, (name,)

    def accepts(self, frame: Shape, dtype: np.dtype[Any]) -> bool:
        return dtype.name in DTYPES and dtype.isnative and len(frame) <= MAX_FRAME_AXES


class Derived(Undescribed):
    """A modality whose frames all have the type and shape in its description."""

    def __init__(self, name: str, description: Description) -> None:
        super().__init__(name)
        self.description = description
        self.dtype = np.dtype(description.dtype).type
        sides = "".join(f", {side}" for side in description.frame_shape) or ","
        self.expected = f"{description.dtype} (T{sides})"
        self.can_draw = description.picture
        self.is_image = description.picture and description.dtype == "uint8"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Derived) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.name, self.expected))

    def accepts(self, frame: Shape, dtype: np.dtype[Any]) -> bool:
        return frame == self.description.frame_shape and dtype == self.dtype

    def crop(self, clip: Array) -> Array:
        """Pictures are cut as silhouettes are. Those with three channels stay whole, like RGB."""
        is_colour = self.description.frame_shape[:-2] == (3,)
        return crop(clip) if self.description.picture and not is_colour else clip

    def draw(self, frame: Array, size: int) -> Image.Image:
        """Channels are red, green and blue. Types other than uint8 are scaled to their range."""
        if frame.dtype != np.uint8:
            values = np.nan_to_num(frame.astype(np.float64), posinf=0, neginf=0)
            frame = np.rint((values - values.min()) * 255 / (np.ptp(values) or 1))
        channels = frame.reshape(-1, *frame.shape[-2:])
        pixels = np.zeros((3, *frame.shape[-2:]), np.uint8)
        pixels[: 3 if len(channels) == 1 else len(channels)] = channels
        return in_square(Image.fromarray(pixels.transpose(1, 2, 0)), size, Image.Resampling.NEAREST)
