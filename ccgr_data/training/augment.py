"""Augmentations, for a whole batch at once on its device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ccgr_data._runtime.ranks import Rank
from ccgr_data.training.devices import send

_CHANCE = 0.2
_DEGREES = 10
_JOINT_NOISE = 0.03  # of the body's spread about its centre

Array = NDArray[Any]


class Draws:
    """Random numbers for each clip of a batch: `draws.uniform(2)` is `(clips, 2)`.

    They depend only on the seed and on a clip's place in the batch over all ranks, so they are the
    same after a resume and for any number of ranks.
    """

    def __init__(
        self, seed: int, rank: Rank, clips: int, longest: int, device: torch.device
    ) -> None:
        self._seed, self._rank, self._device = seed, rank.rank, device
        self._everyone, self._longest = (rank.world_size, clips), longest
        self._generator = torch.Generator(device).manual_seed(seed)

    def uniform(self, *shape: int, frames: int = 0) -> Tensor:
        """From 0 to 1, on the clips' device. With `frames`, it is `(clips, frames, *shape)`."""
        return self._draw(torch.rand, shape, frames)

    def normal(self, *shape: int, frames: int = 0) -> Tensor:
        return self._draw(torch.randn, shape, frames)

    def choices(self, count: int) -> Array:
        """Uniform numbers on the CPU. Each call gives the same, so modalities change alike."""
        return np.random.default_rng(self._seed).random((*self._everyone, count))[self._rank]

    def _draw(self, draw: Callable[..., Tensor], shape: tuple[int, ...], frames: int) -> Tensor:
        if frames:  # as many as the recipe allows, since another rank's clips may be longer
            return self._draw(draw, (max(frames, self._longest), *shape), 0)[:, :frames]
        whole = draw(*self._everyone, *shape, generator=self._generator, device=self._device)
        return whole[self._rank]


def augment_images(clips: Tensor, draws: Draws, cut: Callable[[Tensor], Tensor]) -> Tensor:
    """Uncut float clips `(N, T, ..., H, W)`, warped in perspective, cut, flipped and rotated.

    These are the authors' three. Each has a chance of 0.2, and is the same for a whole clip.
    """
    chances, corners, turns = np.split(draws.choices(8), [3, 7], axis=1)
    warped, flipped, rotated = (chances < _CHANCE).T
    height, width = clips.shape[-2:]
    insets = np.floor(corners[warped] * (width // 44 * 10)) / width
    angles = np.radians((2 * turns[rotated, 0] - 1) * _DEGREES)

    clips = cut(_change(clips, warped, lambda some: _warp(some, perspectives(insets))))
    clips = _change(clips, flipped, lambda some: some.flip(-1))
    aspect = height / clips.shape[-1]
    return _change(clips, rotated, lambda some: _warp(some, rotations(angles, aspect)))


def jitter_joints(poses: Tensor, draws: Draws) -> Tensor:
    """Normalised poses `(N, T, 17, 3)` with noise on the place of each joint that was seen."""
    _, length, joints, _ = poses.shape
    noise = draws.normal(joints, 2, frames=length) * _JOINT_NOISE
    return poses + (poses[..., 2:] > 0) * functional.pad(noise, (0, 1))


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
    planes = clips.flatten(1, -3)
    shape = list(planes.shape)
    points = functional.affine_grid(on_device[:, :2], shape, align_corners=False)
    depths = functional.affine_grid(on_device[:, 1:], shape, align_corners=False)[..., 1:]
    return functional.grid_sample(planes, points / depths, align_corners=False).view(clips.shape)


def _change(clips: Tensor, chosen: Array, change: Callable[[Tensor], Tensor]) -> Tensor:
    if not chosen.any():
        return clips
    rows = send(torch.from_numpy(np.flatnonzero(chosen)), clips.device)
    return clips.index_copy(0, rows, change(clips[rows]))
