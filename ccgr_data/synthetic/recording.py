"""One walker's walk, staged once and then recorded in every modality from any view."""

import colorsys
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ccgr_data.catalog import PARSING_CLASSES, View, Walk
from ccgr_data.catalog.body import PARSING_STEP
from ccgr_data.synthetic.camera import Scene, Shot, shoot
from ccgr_data.synthetic.figure import Figure, add_carried, dress, keypoints
from ccgr_data.synthetic.gait import Floats, Skeleton, X, Y, manner_of, skeleton
from ccgr_data.synthetic.people import Walker

_SIZE, _RGB_SIZE = 64, 96
_RGB_PADDING = 15  # columns on each side: the same share as the paper's cut
_SHORTEST, _LONGEST = 16, 22


class Recording:
    """A pure function of (walker, walk, seed), as is each of its sequences given the view."""

    def __init__(self, walker: Walker, walk: Walk, seed: int) -> None:
        self._walker = walker
        self._seed = [seed, walker.subject, walk.number + 1]
        random = np.random.default_rng(self._seed)
        factors = walk.covariate.split("-")
        manner = manner_of(factors, random)
        start = random.uniform(0, 2 * np.pi)
        body = skeleton(walker, manner, start)
        figure = Figure()
        dress(figure, walker, body, coat="CL" in factors)
        add_carried(figure, walker, body, factors)
        if "MP" in factors:
            other = replace(walker, leg=0.74, girth=1.0, hair="short", legwear="shorts")
            beside = (joint - 0.45 * X + 0.4 * Y for joint in skeleton(other, manner, start + 2))
            dress(figure, other, Skeleton(*beside), coat=False)
        self._turn = np.degrees(manner.turn)
        self._scene = Scene(
            np.concatenate(figure.centres),
            np.array(figure.radii),
            np.array(figure.classes, np.int32),
            keypoints(walker, body),
        )

    def sequence(self, view: View, *, rgb: bool = False) -> dict[str, NDArray[Any]]:
        """The arrays of one view, by their word in the download's file names."""
        random = np.random.default_rng([*self._seed, view.number + 1])
        cycle = self._scene.centres.shape[1]
        length = random.integers(_SHORTEST, _LONGEST + 1)
        frames = (random.integers(cycle) + np.arange(length)) % cycle
        angle = (90 if view.angle is None else view.angle) - self._turn
        shot = shoot(self._scene, angle, view.pitch, _SIZE)
        classes = shot.classes
        cycles = {
            "sil": (classes > 0) * np.uint8(255),
            "par": classes * np.uint8(PARSING_STEP),
            "pose": _pose_rows(shot.joints),
        }
        if rgb:
            larger = shoot(self._scene, angle, view.pitch, _RGB_SIZE)
            cycles["rgb"] = _paint(larger, self._walker, random)
        return {tag: values[frames] for tag, values in cycles.items()}


def _pose_rows(joints: Floats) -> NDArray[np.float32]:
    """A box, a score, then (x, y, confidence) for each joint. The far side is less certain."""
    points, near = joints[..., :2], joints[..., 2:]
    confidence = (0.8 + 0.4 * (near - near.mean(axis=1, keepdims=True))).clip(0.3, 1)
    triples = np.concatenate([points, confidence], axis=2).reshape(len(joints), -1)
    columns = [points.min(axis=1), points.max(axis=1), confidence.mean(axis=1), triples]
    return np.concatenate(columns, axis=1, dtype=np.float32)


def _paint(shot: Shot, walker: Walker, random: np.random.Generator) -> NDArray[np.uint8]:
    """A lit figure on a plain backdrop between black bars, `(T, 3, H, W)`.

    The backdrop and the light differ between sequences, so mean colour does not identify anyone.
    """
    backdrop = colorsys.hsv_to_rgb(*random.uniform((0, 0, 0.6), (1, 0.4, 0.95)))
    tint = random.uniform(0.8, 1, 3)
    down, across = (slope.clip(-2, 2) for slope in np.gradient(shot.nearness, axis=(1, 2)))
    light = 0.6 + 0.4 * (1 + 0.4 * down + 0.4 * across) / np.sqrt(1 + down**2 + across**2)
    classes = shot.classes
    picture = (_palette(walker, backdrop) * tint)[classes] * np.where(classes > 0, light, 1)[
        ..., None
    ]
    picture[:, :, :_RGB_PADDING] = picture[:, :, -_RGB_PADDING:] = 0
    return (255 * picture.clip(0, 1)).astype(np.uint8).transpose(0, 3, 1, 2).copy()


def _palette(walker: Walker, backdrop: tuple[float, float, float]) -> Floats:
    def shade(turn: float, saturation: float, value: float) -> tuple[float, float, float]:
        return colorsys.hsv_to_rgb((walker.hue + turn) % 1, saturation, value)

    skin = colorsys.hsv_to_rgb(0.07, 0.4, 0.95 - 0.4 * (7 * walker.hue % 1))
    colours = {
        "background": backdrop,
        "upper clothes": shade(0, 0.7, 0.85),
        **dict.fromkeys(("coat", "hat"), shade(0.15, 0.6, 0.6)),
        **dict.fromkeys(("scarf", "glove"), shade(0.4, 0.7, 0.7)),
        **dict.fromkeys(("pants", "skirt"), shade(0.55, 0.4, 0.45)),
        **dict.fromkeys(("hair", "left shoe", "right shoe"), (0.26, 0.21, 0.19)),
    }
    return np.array([colours.get(name, skin) for name in PARSING_CLASSES])
