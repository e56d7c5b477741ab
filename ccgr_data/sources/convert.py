"""From a source file's bytes to a checked sequence, in the form in which it is stored."""

import errno
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rich.filesize import decimal

from ccgr_data.errors import CCGRError, DataError
from ccgr_data.modalities.base import Array, Companion, Modality, Shape
from ccgr_data.sources.archives import SourceFile
from ccgr_data.sources.faults import LeftOut, gap, printable
from ccgr_data.sources.unpickle import OtherFormError, load_array
from ccgr_data.store.format.limits import check_limits
from ccgr_data.store.format.video import count_frames, video_frame_shape


class OutOfMemoryError(CCGRError, MemoryError):
    """A fault of the machine, not of the file, so `--skip-bad` never skips it."""


class Video(NamedTuple):
    """A checked AVI, which is stored byte for byte."""

    data: bytes
    frames: int
    frame_shape: Shape


def read_sequence(modality: Modality, name: str, data: bytes) -> Array | Video:
    """The sequence in a pickle, an .npy file or an AVI. Raises DataError if there is none."""
    if name.lower().endswith(".avi"):
        return Video(data, count_frames(data), video_frame_shape(data))
    return checked_array(modality, load_array(data))


def checked_array(modality: Modality, array: Array) -> Array:
    """The array as it is stored. Raises DataError if it is not a sequence of this modality."""
    array = modality.as_stored(array)
    if array.shape[:1] == (0,):
        raise OtherFormError("holds zero frames")
    if not array.ndim or not array.size or not modality.accepts(array.shape[1:], array.dtype):
        inexact = modality.is_image and array.dtype != modality.dtype
        hint = "; other types must hold whole numbers from 0 to 255" if inexact else ""
        raise OtherFormError(
            f"holds {array.dtype} {array.shape}, but {modality.name} is {modality.expected}{hint}"
        )
    check_limits(frames=len(array), size=array.nbytes + 128)
    return array


def read_copies(
    modality: Modality, key: str, files: Sequence[SourceFile], left: LeftOut
) -> Array | Video | None:
    """The sequence that these files hold, if the good ones agree. Adds the rest to `left`."""
    sequence, first, first_data = None, "", b""
    for source, entry in files:
        try:
            check_limits(size=entry.size)
            data = source.read(entry)
            if sequence is not None and data == first_data:
                continue
            copy = read_sequence(modality, entry.name, data)
        except (DataError, OSError, MemoryError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
                raise OutOfMemoryError(
                    f"Ran out of memory on {entry.name} ({decimal(entry.size)}), which may be "
                    "a good file. Give the job more memory or fewer cores, and run it again."
                ) from None
            if isinstance(error, OtherFormError) and isinstance(modality, Companion):
                left.ignored.append(printable(f"{source.path}/{entry.name}"))
                continue
            cause = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else error
            left.faults.append(gap(entry.name, str(cause), modality.name, key))
            continue
        if sequence is None:
            sequence, first, first_data = copy, f"{source.path.name}/{entry.name}", data
        elif not same_sequence(sequence, copy):
            cause = (
                f"differs from {first!r}, which is the same {modality.name} sequence. Remove one"
            )
            left.faults.append(gap(entry.name, cause, modality.name, key))
            return None
    return sequence


def same_sequence(one: Array | Video, other: Array | Video) -> bool:
    if isinstance(one, Video) or isinstance(other, Video):
        return type(one) is type(other) and one == other
    return np.array_equal(one, other, equal_nan=True)
