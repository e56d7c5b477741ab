"""Plain functions on frames.

Each takes a tensor or a NumPy array, with any leading dimensions. `crop` returns a view of what
it was given; the others return a new tensor, on the input's device.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ccgr_data.catalog.body import JOINTS, PARSING_CLASSES, PARSING_STEP
from ccgr_data.errors import UsageError
from ccgr_data.loading.clips import same_moments
from ccgr_data.modalities.images import crop
from ccgr_data.sources.alignment import align_mask

__all__ = [
    "IGNORE_LABEL",
    "align",
    "crop",
    "gait_energy_image",
    "normalize_pose",
    "parsing_to_labels",
    "parsing_to_silhouette",
    "same_moments",
]

Values = Tensor | NDArray[Any]

#: The label of a pixel that is no class. Torch's losses ignore this one by default.
IGNORE_LABEL = -100


def align(masks: Values | Sequence[Values], size: int = 64, *, nearest: bool = False) -> Tensor:
    """Raw masks `(..., H, W)` as aligned ones `(..., size, size)` (Takemura et al., 2018).

    Each is cut to the person's top and bottom row, scaled to height `size`, and centred on the
    column that splits its mass in half. An empty frame stays empty, in its place.

    `masks` may also be a list of masks that differ in size. Scaling is cubic, which leaves grey
    edges; for parsing maps pass `nearest=True`, which makes no new values. Boolean masks, and
    integer masks of only 0 and 1, come back as uint8 0..255. Other types are kept.
    """
    if size < 1:
        raise UsageError(f"size must be at least 1; got {size}.")
    if _is_list_of_masks(masks):
        frames = [_tensor(mask, "masks", "H, W") for mask in masks]
        leading, like = torch.Size([len(frames)]), frames[0]
    else:
        like = _tensor(masks, "masks", "H, W")
        frames, leading = list(like[None].flatten(0, -3)), like.shape[:-2]
    is_float = like.is_floating_point()
    arrays = [(frame.float() if is_float else frame).numpy(force=True) for frame in frames]
    peak = 0 if is_float else max((array.max(initial=0) for array in arrays), default=0)
    is_binary = like.dtype == torch.bool or peak == 1
    aligned = np.zeros((len(arrays), size, size), np.float32)
    for place, array in enumerate(arrays):
        mask = array * np.uint8(255) if is_binary else array
        aligned[place] = align_mask(mask, size, nearest=nearest)
    dtype = torch.uint8 if is_binary else like.dtype
    return torch.from_numpy(aligned).to(like.device, dtype).view(*leading, size, size)


def _is_list_of_masks(masks: object) -> bool:
    is_list = isinstance(masks, list | tuple) or getattr(masks, "dtype", None) == np.dtype(object)
    return is_list and {np.ndim(mask) for mask in masks} == {2}  # type: ignore[attr-defined]


def parsing_to_silhouette(parsing: Values) -> Tensor:
    """Parsing maps binarised: 255 on the person, or 1.0 if the maps are floats."""
    maps = _tensor(parsing, "parsing", "H, W")
    return (maps > 0).to(maps.dtype) if maps.is_floating_point() else (maps > 0).byte() * 255


def parsing_to_labels(parsing: Values) -> Tensor:
    """Grey values as int64 positions in `catalog.PARSING_CLASSES`.

    A value that is no class, such as resizing leaves at edges, becomes `IGNORE_LABEL`.
    """
    maps = _tensor(parsing, "parsing", "H, W")
    if maps.is_floating_point():
        raise UsageError(
            f"Labels need the stored grey values, as integers; got {maps.dtype}. "
            "Load parsing without a float dtype."
        )
    grey = maps.long()
    labels = grey // PARSING_STEP
    is_class = (grey % PARSING_STEP == 0) & (labels >= 0) & (labels < len(PARSING_CLASSES))
    return labels.masked_fill_(~is_class, IGNORE_LABEL)


def gait_energy_image(silhouettes: Values) -> Tensor:
    """The mean frame: `(..., T, H, W)` to float32 `(..., H, W)`. Integers are divided by 255.

    Empty frames are left out of the mean, so a padded batch gives what its sequences give alone.
    """
    frames = _tensor(silhouettes, "silhouettes", "T, H, W")
    white = 1 if frames.is_floating_point() or frames.dtype == torch.bool else 255
    count = (frames > 0).flatten(-2).any(dim=-1).sum(dim=-1).clamp(min=1)
    return frames.sum(dim=-3, dtype=torch.float32) / (white * count[..., None, None])


def normalize_pose(pose: Values) -> Tensor:
    """Poses `(..., 17, 3)` freed of position and size, frame by frame, as float32.

    A frame's joints get a mean of zero and a root-mean-square distance from it of one. Unlike
    torso length or height, that scale holds up under an overhead camera. Confidences are kept.

    A joint with a NaN or with no confidence is left out and becomes (0, 0, 0), so padding stays
    zero.
    """
    joints = _tensor(pose, "pose", "17, 3").float()
    if joints.shape[-2:] != (len(JOINTS), 3):
        raise UsageError(f"pose must have shape (..., 17, 3); got {tuple(joints.shape)}.")
    seen = joints.isfinite().all(dim=-1, keepdim=True) & (joints[..., 2:] > 0)
    points, confidence = joints.where(seen, 0).split([2, 1], dim=-1)
    count = seen.sum(dim=-2, keepdim=True).clamp(min=1)
    offsets = (points - points.sum(dim=-2, keepdim=True) / count) * seen
    spread = (offsets.square().sum(dim=(-2, -1), keepdim=True) / count).sqrt()
    # Joints that all coincide differ from their mean by rounding alone, which must not be scaled.
    has_size = spread > 1e-5 * points.abs().amax(dim=(-2, -1), keepdim=True)
    return torch.cat([offsets / spread.where(has_size, torch.inf), confidence], dim=-1)


def _tensor(values: Values | Sequence[Values], name: str, axes: str) -> Tensor:
    # A copy, since torch takes neither read-only arrays nor flipped ones.
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    if tensor.ndim <= axes.count(","):
        raise UsageError(f"{name} must have shape (..., {axes}); got {tuple(tensor.shape)}.")
    return tensor
