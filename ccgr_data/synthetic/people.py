"""Made-up people, each with a build, a gait and an outfit of their own."""

from dataclasses import dataclass

import numpy as np

from ccgr_data.catalog.subjects import AGE_GROUPS, LAST_TRAIN_SUBJECT, Gender

SUBJECTS = (*range(1, 11), *range(LAST_TRAIN_SUBJECT + 1, LAST_TRAIN_SUBJECT + 9))


@dataclass(frozen=True)
class Walker:
    """Lengths are in metres at a height of about 1.7, since alignment hides the true height."""

    subject: int
    age: int
    gender: Gender
    # Build
    leg: float
    trunk: float
    arm: float
    head: float
    shoulders: float
    hips: float
    girth: float
    belly: float
    # Gait, in radians
    stride: float
    knee: float
    swing: float
    elbow: float
    stoop: float
    stance: float
    cycle: int  # frames for two steps
    # Outfit
    hair: str
    sleeves: str
    legwear: str
    hue: float


def make_walker(subject: int, seed: int) -> Walker:
    """The same walker for the same arguments. Each split has all age groups and both genders."""
    random = np.random.default_rng([seed, subject])
    between = random.uniform
    group = AGE_GROUPS[subject % len(AGE_GROUPS)]
    age = int(random.integers(max(group.youngest, 6), min(group.oldest, 70) + 1))
    young, old = max(0, 18 - age) / 12, max(0, age - 50) / 20
    female = subject % 2 == 0
    return Walker(
        subject=subject,
        age=age,
        gender="female" if female else "male",
        leg=between(0.76, 0.92) - 0.08 * young,
        trunk=between(0.46, 0.56),
        arm=between(0.52, 0.62),
        head=between(0.092, 0.108) + 0.025 * young,
        shoulders=between(0.16, 0.21) - 0.02 * female,
        hips=between(0.075, 0.095) + 0.01 * female,
        girth=between(0.95, 1.3) - 0.05 * female,
        belly=between(0.9, 1.15) + 0.1 * old,
        stride=between(0.27, 0.4) - 0.06 * old,
        knee=between(0.8, 1.2),
        swing=between(0.2, 0.55),
        elbow=between(0.15, 0.6),
        stoop=between(-0.03, 0.1) + 0.12 * old,
        stance=between(-0.02, 0.05),
        cycle=int(random.integers(10, 14)),
        hair=str(random.choice(("long", "bun", "short") if female else ("short", "short", "cap"))),
        sleeves=str(random.choice(("short", "long"))),
        legwear=str(random.choice(("trousers", "trousers", "skirt" if female else "shorts"))),
        hue=between(0, 1),
    )
