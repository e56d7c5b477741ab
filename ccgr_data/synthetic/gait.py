"""One gait cycle as joints in 3-D. x is the walker's right, y is forward and z is up."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ccgr_data.synthetic.people import Walker

Floats = NDArray[np.floating[Any]]

LEFT, RIGHT = 0, 1
SIDES = np.array([-1.0, 1.0])
X, Y, Z = np.eye(3)


class Arm(NamedTuple):
    """How an arm is held, in radians, and how much of its swing is left."""

    forward: float = 0.0
    bend: float | None = None  # None: the walker's usual bend
    out: float = 0.1
    forearm_out: float = 0.08
    swing: float = 0.05


@dataclass(frozen=True)
class Manner:
    """What a covariate does to a walk. Angles are in radians; `stride` and `pace` multiply."""

    stride: float = 1.0
    pace: float = 1.0
    lift: float = 0.0  # of the swinging thigh
    crouch: float = 0.0
    lean: float = 0.0
    tilt: float = 0.0
    wobble: float = 0.02
    turn: float = 0.0
    left: Arm = Arm(swing=1)  # noqa: RUF009
    right: Arm = Arm(swing=1)  # noqa: RUF009


def _both(arm: Arm) -> dict[str, Arm]:
    return {"left": arm, "right": arm}


# A mix applies its factors in this order, so that carrying overrides a free arm's swing.
_MANNERS: dict[str, dict[str, Any]] = {
    "BM": {"stride": 0.8, "lift": 0.25, "wobble": 0.12, **_both(Arm(out=0.45, swing=0.6))},
    "SF": {"stride": 0.85, "lift": 0.2, "crouch": 0.3, "pace": 0.9},
    "FA": {"stride": 1.35, "pace": 1.25, "lean": 0.12, **_both(Arm(bend=1.3, swing=1.8))},
    "ST": {"stride": 0.04, **_both(Arm(swing=0.1))},
    "CV": {"turn": 0.7, "tilt": -0.08},
    "UTR": {"lift": 0.3, "lean": 0.22, "stride": 0.9},
    "DTR": {"crouch": 0.15, "lean": -0.14, "stride": 0.8},
    "UTS": {"lift": 0.8, "lean": 0.16, "stride": 0.55, "crouch": 0.15},
    "DTS": {"lift": 0.1, "lean": -0.06, "stride": 0.5, "crouch": 0.5},
    "CF": {"lean": -0.05, **_both(Arm(-0.45, 1.0, out=0.4, forearm_out=-0.45))},
    "FD": {"wobble": 0.08, "right": Arm(1.7, 1.1, out=0.7, swing=1), "left": Arm(swing=2)},
    "BK": {"left": Arm(0.1, 1.6, forearm_out=-0.3)},
    "HVBG": {"tilt": -0.12, "right": Arm(0, 0.05, out=0.3), "left": Arm(out=0.5, swing=0.7)},
    "BX": _both(Arm(0.25, 1.3)),
    "HVBX": {"lean": -0.14, "stride": 0.7, **_both(Arm(0.35, 0.55))},
    "TC": {"right": Arm(-0.45, 0.1, out=0.2)},
    "UB": {"left": Arm(0.3, 1.7, forearm_out=-0.4)},
}


def manner_of(factors: Sequence[str], random: np.random.Generator) -> Manner:
    """The combined effect of the factors, with a little random variation."""
    manner = Manner()
    for factor, changes in _MANNERS.items():
        if factor in factors:
            manner = replace(manner, **changes)
    return replace(
        manner,
        stride=manner.stride * random.uniform(0.95, 1.05),
        lean=manner.lean + random.uniform(-0.015, 0.015),
    )


class Skeleton(NamedTuple):
    """Positions by frame: `(T, 3)`, or `(2, T, 3)` for a left and right pair. The floor is z=0."""

    pelvis: Floats
    neck: Floats
    head: Floats
    shoulder: Floats
    elbow: Floats
    wrist: Floats
    hip: Floats
    knee: Floats
    ankle: Floats
    toe: Floats


def skeleton(walker: Walker, manner: Manner, start: float) -> Skeleton:
    """One cycle, from phase `start`. A leg's phase is 0 as its heel lands."""
    count = round(walker.cycle / manner.pace)
    phase = start + np.linspace(0, 2 * np.pi, count, endpoint=False) + np.array([[0], [np.pi]])
    side = SIDES[:, None]

    moving = min(1.0, 2 * manner.stride)
    lift = (manner.lift + 0.2 * moving) * _pulse(phase, 1.65)
    thigh = walker.stride * manner.stride * np.cos(phase) + lift + 0.03 + manner.crouch / 2
    bend = moving * (walker.knee * _pulse(phase, 1.4) + 0.15 * _pulse(phase, 0.3))
    shin = thigh - bend - manner.crouch - 1.2 * manner.lift * _pulse(phase, 1.65) - 0.03
    hip = side[..., None] * walker.hips * X + np.zeros((count, 1))
    knee = hip + walker.leg * 0.51 * _downward(thigh, side * walker.stance)
    ankle = knee + walker.leg * 0.49 * _downward(shin, side * walker.stance)
    foot = shin * (0.55 + 0.4 * _pulse(phase, 1.25)) + 1.35
    toe = ankle + 0.16 * _downward(foot, side * 0.12)

    tilt = manner.tilt + manner.wobble * np.sin(phase[LEFT])
    lean = walker.stoop + manner.lean + 0.015 * moving * np.cos(2 * phase[LEFT])
    spine = -_downward(-lean, -tilt)
    neck = walker.trunk * spine
    head = neck + (walker.head + 0.065) * -_downward(-1.3 * lean - 0.1, -tilt / 2)

    arms = [
        arm._replace(bend=walker.elbow) if arm.bend is None else arm
        for arm in (manner.left, manner.right)
    ]
    forward, flex, out, forearm_out, freedom = np.array(arms).T[..., None]
    swing = -walker.swing * freedom * np.cos(phase)
    across = walker.shoulders * side[..., None] * _downward(0 * tilt, np.pi / 2 - tilt)
    shoulder = neck - 0.04 * spine + across + 0.04 * swing[..., None] * Y
    upper = forward + swing - 0.08
    elbow = shoulder + walker.arm * 0.53 * _downward(upper, side * out)
    wrist = elbow + walker.arm * 0.47 * _downward(upper + flex + 0.35 * swing, side * forearm_out)

    floor = (np.minimum(ankle, toe)[..., 2].min(axis=0) - 0.04)[:, None] * Z
    joints = (0 * neck, neck, head, shoulder, elbow, wrist, hip, knee, ankle, toe)
    return Skeleton(*(joint - floor for joint in joints))


def _pulse(phase: Floats, peak: float) -> Floats:
    """A smooth bump of height 1, once a cycle, at `peak` half-turns."""
    return np.exp(2.4 * (np.cos(phase - peak * np.pi) - 1))


def _downward(forward: Floats, right: Floats) -> Floats:
    """The unit vector that points down, swung forward and to the right by these angles."""
    vector = np.empty((*forward.shape, 3))
    vector[..., 0] = np.sin(right)
    vector[..., 1] = np.cos(right) * np.sin(forward)
    vector[..., 2] = -np.cos(right) * np.cos(forward)
    return vector
