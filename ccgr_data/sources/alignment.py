"""Aligning a raw mask (Takemura et al., 2018)."""

import numpy as np

from ccgr_data.modalities.base import Array

_CUBIC = -0.75  # the kernel's parameter in OpenCV and torch; Pillow's is -0.5


def align_mask(mask: Array, size: int, *, nearest: bool = False) -> Array:
    """`(H, W)` as float32 `(size, size)`: cut to the person's height, scaled, and centred."""
    rows = np.flatnonzero((mask > 0).any(axis=1))
    if not len(rows):
        return np.zeros((size, size), np.float32)
    person = mask[rows[0] : rows[-1] + 1]
    if is_float := mask.dtype.kind == "f":
        person = np.nan_to_num(person)
    width = max(1, person.shape[1] * size // person.shape[0])
    scaled = resize_mask(person, size, width, nearest=nearest)
    if not is_float:
        scaled = np.rint(scaled)
    mass = (scaled > 0 if nearest else scaled).sum(axis=0).cumsum()
    centre = np.count_nonzero(2 * mass < mass[-1])
    return np.pad(scaled, ((0, 0), (size // 2, size)))[:, centre : centre + size]


def resize_mask(mask: Array, height: int, width: int, *, nearest: bool = False) -> Array:
    """As float32, with torch's `bicubic` or `nearest-exact`. Ingest runs without torch."""
    rows, columns = _centres(mask.shape[0], height), _centres(mask.shape[1], width)
    if nearest:
        picks = (centres.astype(np.float32).astype(np.intp) for centres in (rows, columns))
        return mask[np.ix_(*picks)].astype(np.float32)
    wide = _cubic(mask.T, columns).T
    return _cubic(wide, rows).clip(0, np.float32(mask.max()))  # cubic scaling overshoots


def _centres(old: int, new: int) -> Array:
    """Where each new pixel's centre lies, in old pixels."""
    return np.float32(old / new) * np.arange(0.5, new)


def _cubic(image: Array, centres: Array) -> Array:
    """The image's rows, interpolated at `centres`."""
    positions = (centres - 0.5).astype(np.float32)
    taps = np.floor(positions) + np.arange(-1, 3, dtype=np.float32)[:, None]
    x = np.abs(taps - positions)
    near = ((_CUBIC + 2) * x - (_CUBIC + 3)) * x * x + 1
    far = ((_CUBIC * x - 5 * _CUBIC) * x + 8 * _CUBIC) * x - 4 * _CUBIC
    values = image[taps.astype(np.intp).clip(0, len(image) - 1)].astype(np.float32)
    rows: Array = (values * np.where(x <= 1, near, far)[..., None]).sum(axis=0)
    return rows
