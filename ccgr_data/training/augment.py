"""The authors' augmentations, for a whole batch at once on its device.

The draws depend only on a seed and on a clip's place in the batch over all ranks, so they are the
same after a resume and for any number of ranks.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ccgr_data._runtime.ranks import Rank
from ccgr_data.loading import transforms
from ccgr_data.training.devices import send

_CHANCE = 0.2
_DEGREES = 10
_JOINT_NOISE = 0.03  # of the body's spread about its centre

Array = NDArray[Any]


def augment_images(clips: Tensor, seed: int, rank: Rank) -> Tensor:
    """Uncut float clips `(N, T, H, W)`, warped in perspective, cut, flipped and rotated.

    Each change has a chance of 0.2, and is the same for all frames of a clip.
    """
    everyone = np.random.default_rng(seed).random((rank.world_size, len(clips), 8))
    chances, corners, turns = np.split(everyone[rank.rank], [3, 7], axis=1)
    warped, flipped, rotated = (chances < _CHANCE).T
    height, width = clips.shape[2:]
    insets = np.floor(corners[warped] * (width // 44 * 10)) / width
    angles = np.radians((2 * turns[rotated, 0] - 1) * _DEGREES)

    clips = transforms.crop(_change(clips, warped, lambda some: _warp(some, perspectives(insets))))
    clips = _change(clips, flipped, lambda some: some.flip(3))
    aspect = height / clips.shape[3]
    return _change(clips, rotated, lambda some: _warp(some, rotations(angles, aspect)))


def two_noisy_views(poses: Tensor, seed: int, rank: Rank, longest: int) -> Tensor:
    """Normalised poses `(N, T, 17, 3)` twice over, with separate noise on each joint's place."""
    generator = torch.Generator(poses.device).manual_seed(seed)
    count, length, joints, _ = poses.shape
    shape = (rank.world_size, count, 2, max(longest, length), joints, 2)
    noise = torch.randn(shape, generator=generator, device=poses.device)[rank.rank, :, :, :length]
    seen = poses[..., 2:] > 0
    shifts = functional.pad(noise.transpose(0, 1) * _JOINT_NOISE, (0, 1))
    return (poses + seen * shifts).flatten(0, 1)


def perspectives(insets: Array) -> Array:
    """Maps that stretch a four-sided part of a frame over all of it.

    `insets` `(N, 4)` are the corners' moves inward, clockwise from the top left, in frame widths.
    """
    x, y = np.array([-1.0, 1, 1, -1]), np.array([-1.0, -1, 1, 1])
    x, y, u, one, zero = np.broadcast_arrays(x, y, x * (1 - 2 * insets), 1, 0)
    across = np.stack([x, y, one, zero, zero, zero, -x * u, -y * u], 2)
    down = np.stack([zero, zero, zero, x, y, one, -x * y, -y * y], 2)
    solved = np.linalg.solve(np.hstack([across, down]), np.hstack([u, y])[..., None])
    return np.hstack([solved[..., 0], one[:, :1]]).reshape(-1, 3, 3)


def rotations(angles: Array, aspect: float) -> Array:
    """Maps that turn a frame about its centre. `aspect` is its height over its width."""
    cos, sin, one, zero = np.broadcast_arrays(np.cos(angles), np.sin(angles), 1, 0)
    entries = [cos, -sin * aspect, zero, sin / aspect, cos, zero, zero, zero, one]
    return np.stack(entries, 1).reshape(-1, 3, 3)


def _warp(clips: Tensor, maps: Array) -> Tensor:
    """`maps` `(N, 3, 3)` take a point of the result to its source, with both in -1..1."""
    on_device = send(torch.from_numpy(maps).float(), clips.device)
    shape = list(clips.shape)
    points = functional.affine_grid(on_device[:, :2], shape, align_corners=False)
    depths = functional.affine_grid(on_device[:, 1:], shape, align_corners=False)[..., 1:]
    return functional.grid_sample(clips, points / depths, align_corners=False)


def _change(clips: Tensor, chosen: Array, change: Callable[[Tensor], Tensor]) -> Tensor:
    if not chosen.any():
        return clips
    rows = send(torch.from_numpy(np.flatnonzero(chosen)), clips.device)
    return clips.index_copy(0, rows, change(clips[rows]))
