"""Spheres to aligned frames, with a depth buffer.

Each sphere is stamped from a table of ready-made discs. A stamped pixel holds depth x 32 + class,
so one `maximum.at` settles what hides what for a whole gait cycle.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ccgr_data.synthetic.gait import Floats

Ints = NDArray[np.int32]

_CLASSES = 32
_DEPTH_STEPS = 16  # to a pixel
_SUBPIXELS = 4
_MARGIN = 2  # rows above and below the frame, for discs that rounding pushes over its edge
_SMALLEST, _GROWTH, _RADII = 0.7, 1.04, 100  # the discs' radii are a geometric series


class Scene(NamedTuple):
    """One gait cycle in 3-D."""

    centres: Floats  # (spheres, T, 3)
    radii: Floats
    classes: Ints
    joints: Floats  # (17, T, 3)


class Shot(NamedTuple):
    """One gait cycle from one camera."""

    pixels: Ints  # (T, size, size), 0 on the background
    joints: Floats  # (T, 17, 3): column, row, and metres towards the camera

    @property
    def classes(self) -> NDArray[np.uint8]:
        return self.pixels.astype(np.uint8, order="C") & np.uint8(_CLASSES - 1)

    @property
    def nearness(self) -> Floats:
        """In pixels, from an arbitrary zero."""
        return self.pixels // _CLASSES / _DEPTH_STEPS


def shoot(scene: Scene, angle: float, pitch: float, size: int) -> Shot:
    """Film from `angle` degrees round the walker (0 is behind) and `pitch` degrees above.

    As in the real data, the figure fills each frame's height and its mass is centred.
    """
    axes = _axes(math.radians(angle), math.radians(pitch))
    x, y, z = np.moveaxis(scene.centres @ axes, -1, 0)
    radii = scene.radii[:, None]
    top, left = (y - radii).min(axis=0), (x - radii).min(axis=0)
    # Half a pixel too much at each end, so that the first and last rows are never empty.
    scale = (size + 1) / ((y + radii).max(axis=0) - top)
    top += 0.5 / scale
    left -= size // 2 / scale
    x, y, z, radii = (x - left) * scale, (y - top) * scale, (z - z.min()) * scale, radii * scale

    canvas = _stamp(x, y, z, radii, scene.classes, size)
    mass = np.count_nonzero(canvas, axis=2).cumsum(axis=1)
    starts = (2 * mass < mass[:, -1:]).sum(axis=1) - size // 2
    frames = [frame[start : start + size] for frame, start in zip(canvas, starts, strict=True)]

    column, row, near = np.moveaxis(scene.joints @ axes, -1, 0)
    joints = np.array([(column - left) * scale - starts, (row - top) * scale, near])
    return Shot(np.array(frames).swapaxes(1, 2), joints.T)


def _axes(angle: float, pitch: float) -> Floats:
    """Columns: the picture's right, its down, and towards the camera."""
    sin, cos, rise, run = math.sin(angle), math.cos(angle), math.sin(pitch), math.cos(pitch)
    return np.array([[cos, sin * rise, sin * run], [sin, -cos * rise, -cos * run], [0, -run, rise]])


def _stamp(x: Floats, y: Floats, z: Floats, radii: Floats, classes: Ints, size: int) -> Ints:
    """Draw spheres `(spheres, T)`. The result is `(T, columns, rows)`, as wide as they need."""
    count, width, height = x.shape[1], int((x + radii).max()) + size // 2 + 2, size + 2 * _MARGIN
    column, across = np.divmod((x * _SUBPIXELS).astype(np.int32), _SUBPIXELS)
    row, down = np.divmod(((y + _MARGIN) * _SUBPIXELS).astype(np.int32), _SUBPIXELS)
    radius = (np.log(radii / _SMALLEST) / math.log(_GROWTH) + 0.5).clip(0, _RADII - 1).astype(int)
    disc = ((radius * _SUBPIXELS + across) * _SUBPIXELS + down).ravel()
    place = (np.arange(count) * width + column) * height + row
    value = (z * _DEPTH_STEPS + 1).astype(np.int32) * _CLASSES + classes[:, None]

    firsts, areas, offsets, bulges = _discs(height)
    area = areas[disc]
    ends = area.cumsum()
    entries = np.repeat(firsts[disc] - ends + area, area) + np.arange(ends[-1])
    canvas = np.zeros(count * width * height, np.int32)
    np.maximum.at(
        canvas,
        np.repeat(place, area) + offsets.take(entries),
        np.repeat(value, area) + bulges.take(entries),
    )
    return canvas.reshape(count, width, height)[..., _MARGIN:-_MARGIN]


@cache
def _discs(height: int) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.intp], Ints]:
    """Every disc's pixels, end to end: (first entry, area) a disc, (offset, bulge) a pixel."""
    offsets, bulges = [], []
    for radius in _SMALLEST * _GROWTH ** np.arange(_RADII):
        reach = math.ceil(radius)
        columns, rows = np.mgrid[-reach : reach + 1, -reach : reach + 1]
        for across, down in np.ndindex(_SUBPIXELS, _SUBPIXELS):
            x, y = (0.5 - (step + 0.5) / _SUBPIXELS for step in (across, down))
            bulge = radius**2 - (columns + x) ** 2 - (rows + y) ** 2
            offsets.append((columns * height + rows)[bulge > 0])
            bulges.append((np.sqrt(bulge[bulge > 0]) * _DEPTH_STEPS).astype(np.int32) * _CLASSES)
    areas = np.array([len(disc) for disc in offsets])
    return areas.cumsum() - areas, areas, np.concatenate(offsets), np.concatenate(bulges)
