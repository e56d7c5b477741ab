"""From a source file's bytes to a shard member."""

from ccgr_data.errors import DataError
from ccgr_data.ingest.unpickle import load_array
from ccgr_data.modalities import MODALITIES
from ccgr_data.store.codec import check_form, encode_array
from ccgr_data.store.codecs import Codec
from ccgr_data.store.limits import check_limits
from ccgr_data.store.shards import Encoded
from ccgr_data.store.video import count_frames, video_frame_shape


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
        raise DataError(f"{error}{hint}") from None
    member = encode_array(array, codec)
    check_limits(size=len(member))  # noise grows when compressed
    return Encoded(code, len(array), array.shape[1:], member)
