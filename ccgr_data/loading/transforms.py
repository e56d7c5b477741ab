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
from torch.nn.functional import interpolate, pad

from ccgr_data.catalog.body import JOINTS, PARSING_CLASSES, PARSING_STEP
from ccgr_data.errors import UsageError
from ccgr_data.loading.clips import same_moments
from ccgr_data.modalities.images import crop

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
    peaks = [float(frame.float().nan_to_num().max()) if frame.numel() else 0 for frame in frames]
    is_binary = like.dtype == torch.bool or (not like.is_floating_point() and max([0, *peaks]) == 1)
    aligned = like.new_zeros(len(frames), size, size, dtype=torch.uint8 if is_binary else None)
    for place, (frame, peak) in enumerate(zip(frames, peaks, strict=True)):
        if peak > 0:
            aligned[place] = _align_frame(frame.byte() * 255 if is_binary else frame, size, nearest)
    return aligned.view(*leading, size, size)


def _is_list_of_masks(masks: object) -> bool:
    is_list = isinstance(masks, list | tuple) or getattr(masks, "dtype", None) == np.dtype(object)
    return is_list and {np.ndim(mask) for mask in masks} == {2}  # type: ignore[attr-defined]


def _align_frame(frame: Tensor, size: int, nearest: bool) -> Tensor:
    rows = (frame > 0).any(dim=1).nonzero()
    person = frame[int(rows[0]) : int(rows[-1]) + 1].float().nan_to_num()
    shape = (size, max(1, person.shape[1] * size // person.shape[0]))
    scaled = interpolate(person[None, None], shape, mode="nearest-exact" if nearest else "bicubic")
    scaled = scaled[0, 0].clamp(0, float(person.max()))  # cubic scaling overshoots
    if not frame.is_floating_point():
        scaled = scaled.round()
    mass = (scaled > 0 if nearest else scaled).sum(dim=0).cumsum(dim=0)
    centre = int((2 * mass < mass[-1]).sum())
    return pad(scaled, (size // 2, size))[:, centre : centre + size]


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
