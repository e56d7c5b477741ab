"""A skeleton dressed and loaded, as a few hundred spheres that each have a parsing class."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from ccgr_data.catalog.body import PARSING_CLASSES
from ccgr_data.synthetic.gait import LEFT, RIGHT, SIDES, Floats, Skeleton, X, Y, Z
from ccgr_data.synthetic.people import Walker

# There are no parsing classes for carried objects, so they use the most similar classes.
_UMBRELLA, _LUGGAGE, _HELD = "hat", "scarf", "glove"


class Figure:
    """Spheres that move together. Every position is `(T, 3)`."""

    def __init__(self) -> None:
        self.centres: list[Floats] = []  # each (spheres, T, 3)
        self.radii: list[float] = []
        self.classes: list[int] = []

    def add(self, part: str, centres: Floats, radii: Sequence[float]) -> None:
        self.centres.append(centres)
        self.radii += radii
        self.classes += [PARSING_CLASSES.index(part)] * len(radii)

    def ball(self, part: str, centre: Floats, radius: float) -> None:
        self.add(part, centre[None], [radius])

    def limb(self, part: str, start: Floats, end: Floats, thick: float, thin: float) -> None:
        """A row of spheres, close enough to look smooth, that tapers from `thick` to `thin`."""
        steps = math.ceil(math.dist(start[0], end[0]) / (0.45 * (thick + thin))) or 1
        shares = np.arange(steps + 1) / steps
        radii = thick + (thin - thick) * shares
        self.add(part, start + shares[:, None, None] * (end - start), radii.tolist())

    def solid(self, part: str, centre: Floats, offsets: Floats, radius: float) -> None:
        self.add(part, centre + offsets[:, None], [radius] * len(offsets))


def dress(figure: Figure, walker: Walker, body: Skeleton, *, coat: bool) -> None:
    """Add a clothed person."""
    _head(figure, walker, body)
    girth, padding = walker.girth, 0.028 * coat
    top = "coat" if coat else "upper clothes"
    bottom = "skirt" if walker.legwear == "skirt" else "pants"
    waist = _between(body.pelvis, body.neck, 0.3) + 0.1 * (walker.belly - 1) * Y
    middle, chest = 0.098 * girth * walker.belly + padding, 0.098 * girth + padding
    figure.limb(top, body.shoulder[LEFT], body.shoulder[RIGHT], *[0.05 * girth + padding] * 2)
    for side, name in enumerate(("left", "right")):
        shoulder, elbow, wrist, hip, knee, ankle, toe = (joint[side] for joint in body[3:])
        flank = waist + SIDES[side] * 0.5 * walker.hips * X
        rib = _between(_between(body.pelvis, body.neck, 0.72), shoulder, 0.36)
        figure.limb(top, flank, rib, middle, chest)
        figure.ball(bottom, _between(hip, body.pelvis, 0.3) + 0.02 * Z, 0.1 * girth)

        sleeve, skin = 0.044 * girth + padding, f"{name} arm"
        covered = coat or walker.sleeves == "long"
        figure.limb(top, shoulder, _between(shoulder, elbow, 0.85), 1.15 * sleeve, 0.95 * sleeve)
        figure.limb(top if covered else skin, elbow, wrist, 0.88 * sleeve, 0.65 * sleeve)
        figure.ball(skin, _between(elbow, wrist, 1.2), 0.038)

        bare = f"{name} leg"
        shin = "pants" if walker.legwear == "trousers" else bare
        figure.limb(bottom, hip, _between(hip, knee, 0.85), 0.08 * girth, 0.059 * girth)
        figure.limb(shin, knee, _between(knee, ankle, 0.9), 0.055 * girth, 0.04 * girth)
        figure.limb(f"{name} shoe", ankle, toe, 0.047, 0.034)

        if coat or walker.legwear == "skirt":
            hem = _between(_between(hip, knee, 0.5), body.pelvis - 0.27 * Z, 0.35)
            part, start = (top, flank) if coat else (bottom, _between(flank, hip, 0.7))
            figure.limb(part, start, hem, 0.09 * girth + padding, 0.11 * girth + padding)


def _head(figure: Figure, walker: Walker, body: Skeleton) -> None:
    head, size = body.head, walker.head
    figure.limb("torso skin", body.neck, head, 0.048, 0.042)
    figure.ball("face", head, 0.92 * size)
    figure.ball("face", head + size * (0.25 * Y - 0.4 * Z), 0.68 * size)
    crown = head + size * (0.2 * Z - 0.16 * Y)
    figure.ball("hat" if walker.hair == "cap" else "hair", crown, 0.97 * size)
    if walker.hair == "cap":
        figure.limb("hat", head + 0.5 * size * Z, head + size * (0.45 * Z + 1.4 * Y), 0.04, 0.022)
    elif walker.hair == "bun":
        figure.ball("hair", head + size * (0.55 * Z - 1.1 * Y), 0.5 * size)
    elif walker.hair == "long":
        figure.limb("hair", crown - 0.02 * Y, body.neck - 0.085 * Y, 0.9 * size, 0.65 * size)


def add_carried(figure: Figure, walker: Walker, body: Skeleton, factors: Sequence[str]) -> None:
    """Add the objects that the walker carries under these factors."""
    left, right = body.wrist
    if "BK" in factors:
        figure.solid(_HELD, left + 0.06 * (Y + Z), _box(0.03, 0.16, 0.22, 0.025), 0.025)
    if "BG" in factors:
        back = _between(body.pelvis, body.neck, 0.6) - (0.1 * walker.girth + 0.08) * Y
        figure.solid(_LUGGAGE, back, _box(0.14, 0.05, 0.24, 0.08), 0.08)
    if "HVBG" in factors:
        figure.limb(_LUGGAGE, right, right - 0.2 * Z, 0.02, 0.03)
        figure.solid(_LUGGAGE, right - 0.32 * Z, _box(0.04, 0.32, 0.14, 0.08), 0.08)
    if "BX" in factors:
        figure.solid(_HELD, (left + right) / 2 + 0.06 * Z, _box(0.28, 0.2, 0.14, 0.04), 0.04)
    if "HVBX" in factors:
        centre = (left + right) / 2 + 0.13 * Z + 0.04 * Y
        figure.solid(_HELD, centre, _box(0.32, 0.25, 0.25, 0.05), 0.05)
    if "TC" in factors:
        wheels = right * (X + Y) - 0.36 * Y + 0.06 * Z
        figure.limb(_LUGGAGE, right, wheels, 0.018, 0.018)
        for offset in _box(0.2, 0.07, 0.0, 0.06):
            start = wheels + offset
            figure.limb(_LUGGAGE, start, start + 0.55 * (right - wheels), 0.055, 0.055)
    if "UB" in factors:
        peak = body.head + 0.36 * Z + 0.08 * Y
        figure.limb(_UMBRELLA, left, peak, 0.016, 0.016)
        figure.solid(_UMBRELLA, peak, _canopy(), 0.04)


def keypoints(walker: Walker, body: Skeleton) -> Floats:
    """The 17 joints in COCO order, `(17, T, 3)`."""
    face = np.array([(0, 0.8, -0.1), *((x, 0.7, 0.2) for x in 0.35 * SIDES)])
    face = np.concatenate([face, 0.8 * SIDES[:, None] * X])
    return np.concatenate([body.head + walker.head * face[:, None], *body[3:9]])


def _between(start: Floats, end: Floats, share: float) -> Floats:
    return start + share * (end - start)


@cache
def _box(width: float, depth: float, height: float, spacing: float) -> Floats:
    """Points on the faces of a box round the origin."""
    half = np.array([width, depth, height]) / 2
    axes = [np.linspace(-reach, reach, math.ceil(2 * reach / spacing) + 1) for reach in half]
    points = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 3)
    return points[np.isclose(abs(points), half).any(axis=1)]


@cache
def _canopy(count: int = 260) -> Floats:
    """Points spread evenly over a dome, by a sunflower's spiral."""
    reach = np.sqrt(np.arange(count) / count)
    angle = np.arange(count) * np.pi * (3 - np.sqrt(5))
    x, y = 0.42 * reach * np.cos(angle), 0.42 * reach * np.sin(angle)
    return np.stack([x, y, -0.2 * reach**2], axis=1)
