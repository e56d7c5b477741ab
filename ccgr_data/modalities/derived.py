"""Modalities that users add. The manifest describes them as data, so reading needs no user code."""

from typing import Annotated, Any, Literal, get_args

import numpy as np
from PIL import Image
from pydantic import Field, model_validator

from ccgr_data._runtime.names import Record
from ccgr_data.errors import UsageError
from ccgr_data.modalities.base import Array, Modality, Shape
from ccgr_data.modalities.images import crop, in_square

#: The numeric types that NumPy and torch share.
DType = Literal[
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64",
    "float16", "float32", "float64", "complex64", "complex128",
]  # fmt: skip
DTYPES: tuple[str, ...] = get_args(DType)

MAX_FRAME_AXES = 6
_SMALLEST_SIDE = 8  # of a frame that might be a picture
_FINGERPRINT_TOLERANCE = 0.005


class Description(Record):
    """The frames of a derived modality, and what made them."""

    dtype: DType
    frame_shape: tuple[Annotated[int, Field(ge=1, le=2**30)], ...] = Field(
        max_length=MAX_FRAME_AXES, description="Empty if a frame is one number."
    )
    picture: bool = Field(description="Whether a frame is an image: (H, W), or (C, H, W), C <= 3.")
    inputs: tuple[str, ...] = Field(default=(), description="The modalities it was made from.")
    function: str | None = Field(default=None, description="Null if it was ingested from files.")
    options: str = Field(default="", description="How the inputs were prepared.")
    digest: str | None = Field(default=None, description="Changes when the function does.")
    fingerprint: tuple[tuple[float, ...], ...] = Field(
        default=(),
        description="A few numbers from the function's result on a made-up sequence, and then the "
        "same for each derived input. Empty if one of those functions gave none.",
    )
    mixed: bool = Field(default=False, description="Whether --code-changed let two functions add.")

    @property
    def form(self) -> tuple[object, ...]:
        """What all the sequences of one modality must share."""
        return self.dtype, self.frame_shape, tuple(sorted(self.inputs))

    @property
    def identity(self) -> dict[str, Any]:
        """The fields that tell one function from another."""
        return {"digest": self.digest, "fingerprint": self.fingerprint, "mixed": self.mixed}

    def declared(self, picture: bool | None) -> "Description":
        """The same, with the user's latest word on whether the frames are pictures."""
        if picture is None:
            return self
        _check_picture(picture, self.frame_shape, np.dtype(self.dtype))
        return self.model_copy(update={"picture": picture})

    def merged(self, other: "Description") -> "Description":
        """The description once the results of the same function in another store are added."""
        return self.model_copy(update={"mixed": self.mixed or other.mixed})

    def same_function(self, other: "Description") -> bool:
        """Whether the two were made by functions that compute the same, perhaps in two stores."""
        if (self.form, self.picture) != (other.form, other.picture):
            return False
        if self.digest == other.digest:
            return True
        ours, theirs = (np.array(one.fingerprint) for one in (self, other))
        if not ours.size or (ours.shape, self.options) != (theirs.shape, other.options):
            return False
        distances, sizes = np.linalg.norm([ours - theirs, ours], axis=-1)
        return bool((distances <= _FINGERPRINT_TOLERANCE * sizes).all())

    @model_validator(mode="after")
    def _check_form(self) -> "Description":
        if self.picture and not can_be_picture(self.frame_shape, np.dtype(self.dtype)):
            raise ValueError("a picture has real values, and is (H, W) or (C, H, W) with C <= 3")
        return self


def can_be_picture(frame: Shape, dtype: np.dtype[Any]) -> bool:
    return dtype.kind != "c" and (len(frame) == 2 or (len(frame) == 3 and frame[0] <= 3))


def describe_frames(name: str, array: Array, picture: bool | None) -> Description:
    """The description of a new modality, from one of its sequences and the user's `picture`."""
    frame, dtype = array.shape[1:], array.dtype
    _check_picture(picture, frame, dtype)
    could_be_either = dtype == np.uint8 and can_be_picture(frame, dtype)
    if picture is None and could_be_either and min(frame[-2:]) >= _SMALLEST_SIDE:
        raise UsageError(
            f"The frames of {name} are uint8 {frame}, which could be pictures or features. A model "
            "gets pictures cut as silhouettes are and divided by 255, and features as they are. "
            "Say --picture or --no-picture (picture=True or False)."
        )
    fields = {"dtype": dtype.name, "frame_shape": frame, "picture": bool(picture)}
    return Description.model_validate(fields)


def _check_picture(picture: bool | None, frame: Shape, dtype: np.dtype[Any]) -> None:
    if picture and not can_be_picture(frame, dtype):
        raise UsageError(
            f"A picture's frame is (H, W), or (C, H, W) with up to 3 channels; got {dtype} {frame}."
        )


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
