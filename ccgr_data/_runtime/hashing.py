"""Randomness as a pure function: the same on every machine and in every release."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

_GOLDEN = 0x9E3779B97F4A7C15
# Arrays, since NumPy converts a scalar operand on every call.
_ONE, _STEP, _FIRST_FACTOR, _SECOND_FACTOR, _30, _27, _31 = (
    np.array(n, np.uint64) for n in (1, _GOLDEN, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 30, 27, 31)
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
        if isinstance(part, int):
            state = state + np.array((part + 1) * _GOLDEN % 2**64, np.uint64)
        else:
            state = state + (np.array(part, np.uint64, ndmin=1) + _ONE) * _STEP
        shifted = state >> _30
        state ^= shifted
        state *= _FIRST_FACTOR
        state ^= np.right_shift(state, _27, out=shifted)
        state *= _SECOND_FACTOR
        state ^= np.right_shift(state, _31, out=shifted)
    return state
