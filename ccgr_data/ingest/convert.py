"""From a source file's bytes to a shard member, without changing a value."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ccgr_data.catalog.modalities import Modality
from ccgr_data.errors import DataError
from ccgr_data.ingest.unpickle import load_array
from ccgr_data.store.codec import check_form, encode_array
from ccgr_data.store.limits import check_limits
from ccgr_data.store.shards import Encoded
from ccgr_data.store.video import count_frames


def convert(modality: Modality, code: int, name: str, data: bytes) -> Encoded:
    if name.lower().endswith(".avi"):
        return Encoded(code, count_frames(data), data)
    array = _canonical(modality, load_array(data))
    member = encode_array(array)
    check_limits(size=len(member))  # noise grows when compressed
    return Encoded(code, len(array), member)


def _canonical(modality: Modality, array: NDArray[Any]) -> NDArray[Any]:
    """Poses as little-endian floats of their own width, and images as uint8."""
    if modality == "pose":
        check_form(modality, array.shape, array.dtype)
        return array.astype(array.dtype.newbyteorder("<"), copy=False)
    if array.dtype == np.bool_ and modality == "silhouette":
        array = array * np.uint8(255)
    if array.dtype == np.uint8:
        check_form(modality, array.shape, array.dtype)
        return array
    with np.errstate(invalid="ignore"):
        image = array.astype(np.uint8)
    exact = array.dtype != np.bool_ and np.array_equal(image, array)
    try:
        check_form(modality, array.shape, image.dtype if exact else array.dtype)
    except DataError as error:
        hint = "" if exact else "; other types must hold whole numbers from 0 to 255"
        raise DataError(f"{error}{hint}") from None
    return image
