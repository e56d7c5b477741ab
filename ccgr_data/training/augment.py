"""Augmentations, for a whole batch at once on its device."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ccgr_data._runtime.devices import upload
from ccgr_data._runtime.ranks import Rank
from ccgr_data.catalog import JOINTS
from ccgr_data.errors import UsageError
from ccgr_data.modalities import COMPANIONS, Modality
from ccgr_data.modalities.base import Array

POSE = "pose"
#: For each joint, its counterpart on the other side of the body.
OTHER_SIDE = torch.tensor([0, *(joint + joint % 2 * 2 - 1 for joint in range(1, len(JOINTS)))])

Augmentation = Literal["warp", "erase"]

#: The probabilities of a warp, a flip, a rotation and an erasure.
_PROBABILITIES = {"warp": (0.2, 0.2, 0.2, 0), "erase": (0, 0, 0.3, 0.3)}
_ERASED_AREA, _ERASED_ASPECT, _ERASING_TRIES = (0.05, 0.2), (0.3, 1 / 0.3), 100
_DEGREES = 10
_JOINT_NOISE = 0.03  # as a fraction of the body's spread about its centre


class Draws:
    """Random numbers for each clip of a batch: `draws.uniform(2)` is `(clips, 2)`.

    They depend only on the seed and on a clip's position in the batch over all ranks, so they are
    the same after a resume and for any number of ranks.
    """

    def __init__(
        self, seed: int, rank: Rank, sizes: Sequence[int], longest: int, device: torch.device
    ) -> None:
        """`sizes` has the number of clips on each rank, and `longest` bounds their lengths."""
        self._seed, self._total, self._longest, self._device = seed, sum(sizes), longest, device
        self._rows = slice(sum(sizes[: rank.rank]), sum(sizes[: rank.rank + 1]))
        self._generator = torch.Generator(device).manual_seed(seed)

    def uniform(self, *shape: int, frames: int = 0) -> Tensor:
        """From 0 to 1, on the clips' device. With `frames`, it is `(clips, frames, *shape)`."""
        return self._draw(torch.rand, shape, frames)

    def normal(self, *shape: int, frames: int = 0) -> Tensor:
        return self._draw(torch.randn, shape, frames)

    def choices(self, count: int, stream: int = 0) -> Array:
        """`count` uniform numbers for each clip, as a NumPy array: the same on every call."""
        generator = np.random.Generator(np.random.PCG64(self._seed).jumped(stream))
        return generator.random((self._total, count))[self._rows]

    def _draw(self, draw: Callable[..., Tensor], shape: tuple[int, ...], frames: int) -> Tensor:
        if frames:  # as many as the recipe allows, since another rank's clips may be longer
            return self._draw(draw, (max(frames, self._longest), *shape), 0)[:, :frames]
        return draw(self._total, *shape, generator=self._generator, device=self._device)[self._rows]


class _Changes(NamedTuple):
    """Which clips are warped, flipped, rotated and partly erased, and by how much."""

    warped: Array
    flipped: Array
    rotated: Array
    erased: Array
    corners: Array  #: from 0 to 1, for each warped clip
    angles: Array  #: for each rotated clip
    rectangles: Array  #: from 0 to 1, for each erased clip


def check_augmentable(modalities: Mapping[str, Modality], *, raw_pose: bool) -> None:
    """Refuse modalities that `augment_clips` would leave out of step, or not change at all."""
    images = [name for name, modality in modalities.items() if modality.is_image]
    others = [name for name in modalities if name not in (*images, *COMPANIONS)]
    fixed = [name for name in others if name != POSE or (raw_pose and images)]
    if fixed or not (images or others):
        raise UsageError(
            f"The usual augmentation cannot flip and rotate {(fixed or list(modalities))[0]}"
            f"{f' in step with {images[0]}' if images else ''}. Turn it off with --no-augment "
            "(augment=False), or give the model an `augment` method."
        )


def augment_clips(
    clips: Mapping[str, Tensor],
    modalities: Mapping[str, Modality],
    draws: Draws,
    augmentation: Augmentation = "warp",
) -> dict[str, Tensor]:
    """OpenGait's two augmentations: warp, flip and rotate, or rotate and erase a rectangle.

    Images come as uncut floats, and are returned cut. All frames and modalities of a clip change
    alike. A pose cannot follow a warp of the image, so with a pose there is no warp.
    """
    chances, corners, turns = np.split(draws.choices(8), [3, 7], axis=1)
    erasing, rectangles = np.split(draws.choices(3 + 2 * _ERASING_TRIES, stream=1), [1], axis=1)
    warped, flipped, rotated, erased = (
        np.hstack([chances, erasing]) < _PROBABILITIES[augmentation]
    ).T
    warped = warped & (POSE not in clips)
    angles = np.radians((2 * turns[rotated, 0] - 1) * _DEGREES)
    changes = _Changes(
        warped, flipped, rotated, erased, corners[warped], angles, rectangles[erased]
    )

    result = dict(clips)
    images = [name for name in clips if modalities[name].is_image]
    for name in images:
        insets = _insets(changes.corners, clips[images[0]].shape[-1])
        result[name] = _change_images(clips[name], modalities[name], changes, insets)
    if POSE in clips:
        poses = _change_poses(clips[POSE], changes) if images else clips[POSE]
        result[POSE] = jitter_joints(poses, draws)
    return result


def _insets(corners: Array, width: int) -> Array:
    """At a width of 64, left corners move inward by 0 to 9 columns, and right ones by 1 to 10."""
    return (np.floor(corners * (width // 44 * 10)) + np.array([0, 1, 1, 0])) / width


def _change_images(clips: Tensor, modality: Modality, changes: _Changes, insets: Array) -> Tensor:
    cut: Callable[[Any], Any] = modality.crop
    clips = cut(_change(clips, changes.warped, lambda some: _warp(some, perspectives(insets))))
    clips = _change(clips, changes.flipped, lambda some: some.flip(-1))
    maps = rotations(changes.angles, clips.shape[-2] / clips.shape[-1])
    clips = _change(clips, changes.rotated, partial(_warp, maps=maps))
    return _change(clips, changes.erased, partial(_erase, choices=changes.rectangles))


def _erase(clips: Tensor, choices: Array) -> Tensor:
    """Black out one rectangle in each clip: the first of its tries that fits inside the frame."""
    frame = np.array(clips.shape[-2:])
    kept = np.ones((len(clips), *frame), bool)
    for mask, (place, *tries) in zip(kept, choices.reshape(len(clips), -1, 2), strict=True):
        for area, aspect in tries:
            area = np.interp(area, (0, 1), _ERASED_AREA) * frame.prod()
            aspect = np.interp(aspect, (0, 1), _ERASED_ASPECT)
            sides = np.rint(np.sqrt([area * aspect, area / aspect])).astype(int)
            if (sides < frame).all():
                top, left = (place * (frame - sides + 1)).astype(int)
                mask[top : top + sides[0], left : left + sides[1]] = False
                break
    masks = upload(torch.from_numpy(kept), clips.device)
    return (clips.flatten(1, -3) * masks[:, None]).view(clips.shape)


def _change_poses(poses: Tensor, changes: _Changes) -> Tensor:
    """Normalised poses are centred on 0, so that is where they are mirrored and turned."""

    def flip(some: Tensor) -> Tensor:
        swapped = some[:, :, upload(OTHER_SIDE, some.device)]
        return torch.cat([-swapped[..., :1], swapped[..., 1:]], -1)

    def rotate(some: Tensor) -> Tensor:
        # The maps lead from an image's result to its source. On the right, they do the opposite.
        maps = upload(torch.from_numpy(rotations(changes.angles, 1)).float(), some.device)
        return some @ maps[:, None]

    return _change(_change(poses, changes.flipped, flip), changes.rotated, rotate)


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
    on_device = upload(torch.from_numpy(maps).float(), clips.device)
    planes = clips.flatten(1, -3)
    shape = list(planes.shape)
    points = functional.affine_grid(on_device[:, :2], shape, align_corners=False)
    depths = functional.affine_grid(on_device[:, 1:], shape, align_corners=False)[..., 1:]
    return functional.grid_sample(planes, points / depths, align_corners=False).view(clips.shape)


def _change(clips: Tensor, chosen: Array, change: Callable[[Tensor], Tensor]) -> Tensor:
    if not chosen.any():
        return clips
    rows = upload(torch.from_numpy(np.flatnonzero(chosen)), clips.device)
    return clips.index_copy(0, rows, change(clips[rows]))
