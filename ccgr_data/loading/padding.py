"""Clips of any lengths into one zero-padded tensor."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from ccgr_data.errors import UsageError
from ccgr_data.modalities import MODALITIES
from ccgr_data.modalities.base import Array, Shape


def padded(
    name: str,
    keys: Sequence[object],
    lengths: Sequence[int],
    groups: Iterable[Array],
    empty: Callable[[Shape], torch.Tensor],
    *,
    scale: bool = False,
) -> torch.Tensor:
    """The field `name` of a batch, `(N, T, ...)`. With `scale`, values are divided by 255.

    Each of `groups` is the next few clips, `(n, t, ...)`. Anything past a length is ignored.
    """
    done, longest = 0, max(lengths)
    for group in groups:
        if not done:
            batch = empty((len(lengths), longest, *group.shape[2:]))
            slots = as_array(batch)
        check_frame_size(name, keys[done], group.shape[2:], slots.shape[2:])
        place = slots[done : done + len(group), : group.shape[1]]
        if scale:
            np.divide(group, np.float32(255), out=place)
        else:
            place[...] = group
        done += len(group)
    if min(lengths) < longest:
        slots[np.arange(longest) >= np.array(lengths)[:, None]] = 0
    return batch


def as_array(tensor: torch.Tensor) -> Array:
    """The same memory for NumPy, which copies on one thread where torch would start more."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy(
        force=True
    )


def check_frame_size(name: str, key: object, frame: Shape, expected: Shape) -> None:
    if frame != expected:
        resizable = name in MODALITIES and MODALITIES[name].may_be_video
        fix = "Set rgb_size" if resizable else "Give them one size with a transform"
        raise UsageError(f"{key} has {name} frames of {frame} in a batch of {expected}. {fix}.")
