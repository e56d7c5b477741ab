"""Which files of a folder hold its walk, and the frames in them."""

import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ccgr_data.errors import DataError
from ccgr_data.modalities import Modality
from ccgr_data.modalities.base import Array
from ccgr_data.modalities.parsing import Parsing
from ccgr_data.sources.clutter import is_clutter
from ccgr_data.store.format.limits import check_limits

_ARRAYS = (".pkl", ".pickle", ".npy")
_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".pgm", ".pbm", ".tif", ".tiff", ".webp")
_PICTURE_FORMATS = ("PNG", "JPEG", "BMP", "PPM", "TIFF", "WEBP")
_NUMBER = re.compile("([0-9]+)")
_MOST_LISTED = 20

#: The names of the files of each walk that a folder might hold.
Candidates = list[list[str]]


class BadFileError(DataError):
    """A file or folder that gives no walk."""

    def __init__(self, path: Path | str, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path} {self.cause}."


@contextmanager
def blaming(path: Path | str) -> Iterator[None]:
    """Say which file an error is about."""
    try:
        yield
    except BadFileError:
        raise
    except DataError as error:
        raise BadFileError(path, str(error)) from None
    except OSError as error:
        raise BadFileError(path, f"cannot be read: {error.strerror}") from None


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `2.png` before `10.png`."""
    parts = _NUMBER.split(name.lower())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def is_picture_file(name: str) -> bool:
    return name.lower().endswith(_PICTURES)


def candidates(names: Iterable[str], pattern: str | None, modality: Modality) -> Candidates:
    """The lists of a folder's files that could each be its walk.

    A pickle, an .npy file or a video is one. So are pictures whose names differ only in their
    numbers. A picture that is like no other is a stray, unless the folder has nothing else.
    """
    endings = (*_ARRAYS, ".avi") if modality.may_be_video else _ARRAYS
    whole, series = [], defaultdict(list)
    for name in names:
        if is_clutter(name) or (pattern and not fnmatchcase(name.lower(), pattern.lower())):
            continue
        if name.lower().endswith(endings):
            whole.append([name])
        elif is_picture_file(name) and modality.is_image:
            series[_NUMBER.sub("0", name.lower())].append(name)
    found = whole + [frames for frames in series.values() if len(frames) > 1]
    if series and not found:
        found = [[name for [name] in series.values()]]
    return sorted(sorted(files, key=natural_order) for files in found)


def describe_candidates(folder: Path, found: Candidates) -> str:
    lines = [
        f"\n    {files[0]}" + f" and {len(files) - 1:,} more pictures" * (len(files) > 1)
        for files in found[:_MOST_LISTED]
    ]
    return (
        f"{folder} has {len(found):,} candidates for its walk:{''.join(lines)}\n"
        "Choose one with a pattern for its name, such as files='*-sils.pkl' (--files)."
    )


def read_file(path: Path) -> bytes:
    check_limits(size=path.stat().st_size)
    return path.read_bytes()


def read_pictures(folder: Path, names: Sequence[str], modality: Modality) -> list[Array]:
    """A frame for each picture: `(H, W)`, or `(H, W, 3)` for RGB."""
    check_limits(frames=len(names))
    frames, size = [], 0
    for name in names:
        with blaming(folder / name):
            data = read_file(folder / name)
            try:
                with Image.open(io.BytesIO(data), formats=_PICTURE_FORMATS) as picture:
                    size += picture.width * picture.height * (3 if modality.may_be_video else 1)
                    check_limits(size=size)
                    frames.append(_pixels(picture, modality))
            except (DataError, MemoryError):
                raise
            except Exception as error:  # Pillow's decoders raise many kinds
                known = not isinstance(error, UnidentifiedImageError)
                cause = f"is a damaged picture ({error})" if known else "is not a picture"
                raise DataError(cause if data else "is empty") from None
    return frames


def _pixels(picture: Image.Image, modality: Modality) -> Array:
    is_jpeg = picture.format == "JPEG"
    ImageOps.exif_transpose(picture, in_place=True)
    if modality.may_be_video:
        return np.asarray(picture.convert("RGB"))
    # Segmenters write class numbers with a palette of colours. A grey palette gives the values.
    palette = np.reshape(picture.getpalette() or [], (-1, 3))
    if picture.mode.startswith("I") or (picture.mode == "P" and np.ptp(palette, axis=1).any()):
        return np.asarray(picture)
    if isinstance(modality, Parsing) and (
        is_jpeg or np.ptp(np.asarray(picture.convert("RGB")), axis=2).any()
    ):
        raise DataError("is a JPEG or a coloured picture, which does not keep class numbers")
    grey = np.asarray(picture.convert("L"))
    # JPEG leaves faint ripples around a mask, which alignment would take for the person.
    return (grey > 127) * np.uint8(255) if is_jpeg else grey
