"""Randomness as a pure function: the same on every machine and in every release."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = (
    (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)),
    (np.uint64(27), np.uint64(0x94D049BB133111EB)),
)


def mix(first: int | NDArray[Any], *rest: int | NDArray[Any]) -> Hashes:
    """Hash whole numbers with SplitMix64, broadcasting arrays: `mix(seed, epoch, codes)`.

    If `first` is an array it is taken as the hash so far: `mix(mix(a, b), c) == mix(a, b, c)`.
    """
    if isinstance(first, np.ndarray):
        state = first
    else:
        state, rest = np.zeros(1, np.uint64), (first, *rest)
    for part in rest:
        state = state + (np.array(part, np.uint64, ndmin=1) + np.uint64(1)) * _GOLDEN
        for shift, factor in _ROUNDS:
            state ^= state >> shift
            state *= factor
        state ^= state >> np.uint64(31)
    return state
