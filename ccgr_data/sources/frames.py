"""Decoding a walk's files, and taking its frames from a program's values."""

import io
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ccgr_data.errors import DataError
from ccgr_data.modalities.base import Array, without_loss
from ccgr_data.sources.archives import Source, SourceEntry
from ccgr_data.sources.faults import blaming
from ccgr_data.sources.unpickle import load_array, load_frames
from ccgr_data.sources.walk_files import ARRAYS, PICTURES, VIDEOS, ending
from ccgr_data.sources.walks import Walk
from ccgr_data.store.format.limits import check_limits
from ccgr_data.store.format.video import upright_frames

_PICTURE_FORMATS = ("PNG", "JPEG", "BMP", "PPM", "TIFF", "WEBP")
_LOSSY_FORMATS = ("JPEG", "MPO", "WEBP")


class Frame(NamedTuple):
    content: Array | Image.Image
    name: str  #: for messages
    lossy: bool = False


class Pixels(NamedTuple):
    """A `Frame` once it is converted."""

    array: Array
    name: str
    lossy: bool


#: A whole walk as one array, or its frames one by one, which may differ in size.
Frames = Array | Iterable[Frame]


def read_bytes(walk: Walk) -> bytes:
    """The contents of a walk that is one file."""
    check_limits(size=walk.size)
    return walk.source.read(walk.entries[0])


def frames_in(walk: Walk) -> Frames:
    check_limits(frames=walk.files)
    if walk.files > 1 or walk.ending in PICTURES:
        return (frame_in(walk.source, entry) for entry in walk.entries)
    data, name = read_bytes(walk), walk.name
    if container := VIDEOS.get(walk.ending):
        return (Frame(pixels, name, lossy=True) for pixels in upright_frames(data, container))
    try:
        frames = load_frames(data)
    except DataError as error:
        hint = f". Videos and pictures end in {', '.join((*VIDEOS, *PICTURES))}"
        raise DataError(f"{error}{hint * (walk.ending not in ARRAYS)}") from None
    return frames_from(frames, name) if isinstance(frames, list) else frames


def frames_from(values: Iterable[Any], walk: str) -> Iterator[Frame]:
    """Arrays, tensors or Pillow's pictures. None stands for a frame with no detection."""
    for number, value in enumerate(values):
        name = f"{walk} (frame {number})"
        if isinstance(value, Frame):
            yield value
        elif isinstance(value, Image.Image):
            yield Frame(value, name, value.format in _LOSSY_FORMATS)
        elif value is not None:
            yield Frame(as_array(value), name)


def convert(frames: Iterable[Frame], function: Callable[[Frame], Array]) -> list[Pixels]:
    """Convert the frames one by one, within the limits of one sequence."""
    converted, size = [], 0
    for frame in frames:
        if 0 in getattr(frame.content, "shape", ()):  # what a segmenter gives for no detection
            continue
        with blaming(frame.name):
            converted.append(Pixels(function(frame), frame.name, frame.lossy))
        size += converted[-1].array.nbytes
        check_limits(frames=len(converted), size=size)
    if not converted:
        raise DataError("holds zero frames")
    return converted


def as_array(value: Any) -> Array:
    if hasattr(value, "detach"):  # a tensor, perhaps on a GPU. NumPy has no bfloat16.
        value = (value.float() if "bfloat" in str(value.dtype) else value).numpy(force=True)
    return np.asarray(value)


def ratios_in(walk: Walk) -> Array:
    """int64 `(T, 2)`: each frame's height and width, from those or from width / height."""
    with blaming(walk.name):
        ratios = load_array(read_bytes(walk))
        is_positive = ratios.dtype.kind in "iuf" and ((ratios > 0) & (ratios < 2**31)).all()
        if is_positive and ratios.ndim and ratios.shape[1:] in ((), (1,)):
            check_limits(frames=len(ratios))
            fractions = (Fraction(r).limit_denominator(4096) for r in ratios.ravel().tolist())
            ratios = np.array([(f.denominator, max(1, f.numerator)) for f in fractions])
        ratios = without_loss(ratios, np.int64)
        if not is_positive or ratios.shape[1:] != (2,) or ratios.dtype != np.int64:
            raise DataError(
                f"holds {ratios.dtype} {ratios.shape}, but ratios are positive, and either (T,) of "
                "width / height or whole numbers (T, 2) of height and width"
            )
        return ratios


def frame_in(source: Source, entry: SourceEntry) -> Frame:
    """The frame in a picture or an array's file."""
    with blaming(name := source.path_of(entry.name)):
        check_limits(size=entry.size)
        data = source.read(entry)
        if ending(entry.name) in ARRAYS:
            return Frame(load_array(data), name)
        try:
            picture = Image.open(io.BytesIO(data), formats=_PICTURE_FORMATS)
            check_limits(size=4 * picture.width * picture.height)
            ImageOps.exif_transpose(picture, in_place=True)  # this also decodes it
        except (DataError, MemoryError):
            raise
        except Exception as error:  # Pillow's decoders raise many kinds
            known = not isinstance(error, UnidentifiedImageError)
            cause = f"is a damaged picture ({error})" if known else "is not a picture"
            raise DataError(cause if data else "is empty") from None
    return Frame(picture, name, picture.format in _LOSSY_FORMATS)
