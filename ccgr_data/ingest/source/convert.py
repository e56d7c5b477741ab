"""From a source file's bytes to a shard member."""

import errno
from collections.abc import Sequence

import numpy as np
from rich.filesize import decimal

from ccgr_data.errors import CCGRError, DataError
from ccgr_data.ingest.source.archives import SourceFile
from ccgr_data.ingest.source.faults import LeftOut, gap, printable
from ccgr_data.ingest.source.unpickle import OtherFormError, load_array
from ccgr_data.modalities import COMPANIONS, MODALITIES
from ccgr_data.store.format.codecs import Codec
from ccgr_data.store.format.limits import check_limits
from ccgr_data.store.format.members import check_form, decode_array, encode_array, is_video
from ccgr_data.store.format.shards import Encoded
from ccgr_data.store.format.video import count_frames, video_frame_shape


class OutOfMemoryError(CCGRError, MemoryError):
    """The machine's fault and not the file's, so never one to skip."""


def convert_copies(
    modality: str, codec: Codec, code: int, files: Sequence[SourceFile], left: LeftOut
) -> Encoded | None:
    """The sequence that these files hold, if the good ones agree. Adds the rest to `left`."""
    sequence, first, first_data = None, "", b""
    for source, entry in files:
        try:
            check_limits(size=entry.size)
            data = source.read(entry)
            if sequence and data == first_data:
                continue
            copy = convert(modality, codec, code, entry.name, data)
        except (DataError, OSError, MemoryError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
                raise OutOfMemoryError(
                    f"Ran out of memory on {entry.name} ({decimal(entry.size)}), which may well be "
                    "a good file. Give the job more memory or fewer cores, and run it again."
                ) from None
            if isinstance(error, OtherFormError) and modality in COMPANIONS:
                left.ignored.append(printable(f"{source.path}/{entry.name}"))
                continue
            cause = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else error
            left.faults.append(gap(entry.name, str(cause), modality, code))
            continue
        if sequence is None:
            sequence, first, first_data = copy, f"{source.path.name}/{entry.name}", data
        elif not same_contents(modality, codec, sequence, copy):
            cause = f"differs from {first!r}, which is the same {modality} sequence. Remove one"
            left.faults.append(gap(entry.name, cause, modality, code))
            return None
    return sequence


def same_contents(modality: str, codec: Codec, one: Encoded, other: Encoded) -> bool:
    """Two versions of a compressor may give different bytes for one array."""
    if one.member == other.member:
        return True
    if is_video(one.member) or is_video(other.member):
        return False
    arrays = [decode_array(modality, sequence.member, codec) for sequence in (one, other)]
    return np.array_equal(arrays[0], arrays[1], equal_nan=True)


def convert(modality: str, codec: Codec, code: int, name: str, data: bytes) -> Encoded:
    if name.lower().endswith(".avi"):
        return Encoded(code, count_frames(data), video_frame_shape(data), data)
    declared = MODALITIES[modality]
    array = declared.as_stored(load_array(data))
    try:
        check_form(modality, array.shape, array.dtype)
    except DataError as error:
        inexact = declared.is_image and array.dtype != declared.dtype
        hint = "; other types must hold whole numbers from 0 to 255" if inexact else ""
        raise OtherFormError(f"{error}{hint}") from None
    member = encode_array(array, codec)
    check_limits(size=len(member))  # noise grows when compressed
    return Encoded(code, len(array), array.shape[1:], member)
