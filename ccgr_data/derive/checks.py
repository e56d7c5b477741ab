"""Telling whether a function is the one that made some results, by running it."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from ccgr_data._runtime.hashing import mix
from ccgr_data.derive.function import Sample
from ccgr_data.keys import Codes, KeySpace, places_by_value
from ccgr_data.modalities import Modality
from ccgr_data.modalities.base import Array
from ccgr_data.modalities.derived import Derived

# Rounding, as between devices, may move floats by this share of their spread, and may change this
# share of the whole numbers that are not 0.
_TOLERANCE = 0.005
_CHECKED_SEQUENCES = 16
_MADE_UP_FRAMES, _PROJECTIONS = 12, 8


def same_results(one: Array, other: Array) -> bool:
    """Whether two results differ by no more than rounding."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    if one.dtype.kind not in "fc":
        return bool(np.count_nonzero(one != other) <= _TOLERANCE * np.count_nonzero(one))
    finite = np.isfinite(one)
    if not np.array_equal(one[~finite], other[~finite], equal_nan=True):
        return False
    values = one[finite].astype(np.result_type(one, np.float64))
    spread = np.linalg.norm(values - values.sum() / max(1, len(values)))
    last_digits = 2 * np.finfo(one.dtype).eps * np.linalg.norm(values)
    return bool(np.linalg.norm(values - other[finite]) <= _TOLERANCE * spread + last_digits)


def sample_of(keys: KeySpace, codes: Codes) -> Codes:
    """A few of the codes, from as many conditions as possible."""
    shuffled = codes[np.argsort(mix(0, codes))]
    turns = np.zeros(len(codes), np.intp)
    for places in places_by_value(keys.unpack(shuffled)[1]).values():
        turns[places] = np.arange(len(places))
    return shuffled[np.argsort(turns, kind="stable")[:_CHECKED_SEQUENCES]]


def fingerprint(
    function: Callable[[Sample], Array], sample: Sample, inputs: Mapping[str, Modality]
) -> tuple[tuple[float, ...], ...]:
    """`Description.fingerprint`, which tells a function from others in any store.

    The function gets `sample` with made-up frames. If it cannot take those, it has none.
    """
    earlier = [
        kind.description.fingerprint
        for kind in inputs.values()
        if isinstance(kind, Derived) and kind.description.function
    ]
    random, made_up = np.random.RandomState(0), dict(sample)  # its numbers never change
    for name, kind in sorted(inputs.items()):
        # The values of a derived input may be class numbers, and all we know of are 0 and 1.
        low, high = (0, 2) if isinstance(kind, Derived) and not kind.is_image else (1, 256)
        values = random.randint(low, high, (_MADE_UP_FRAMES, *sample[name].shape[1:]))
        if kind.is_image:  # with no background, `mask > 0` would be the same everywhere
            values *= random.randint(0, 2, values.shape)
        made_up[name] = torch.from_numpy(values).to(sample[name].dtype)
    try:
        result = np.nan_to_num(function(made_up).real.astype(np.float64), posinf=0, neginf=0)
    except Exception:
        return ()
    if not (np.ptp(result) and all(earlier)):  # a detector finds nothing, whatever its weights
        return ()
    centred = (result.ravel() - result.mean()) / np.sqrt(result.size * _PROJECTIONS)
    projections = (centred @ random.choice([-1.0, 1.0], result.size) for _ in range(_PROJECTIONS))
    summary = tuple(float(f"{value:.6g}") for value in (result.mean(), *projections))
    return (summary, *(part for parts in earlier for part in parts))
