"""The distances between two blocks of points, from one matrix product for each part.

|a - b|² = |a|² + |b|² - 2ab is the product of the rows (-2a, |a|², 1) and (b, 1, |b|²).
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ccgr_data.evaluation.points import Indices, Points

#: Distances that agree to this share are a tie.
TIE = 1e-9
#: What rounding may add to a squared distance, as a share of the squared lengths that cancel in it.
ROUNDING = {torch.float32: 2.0**-21, torch.float64: 2.0**-47}
#: The products made in one call: few enough for a CPU's cache, or enough to keep a GPU busy.
PRODUCTS_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 28}
_ALIGNMENT = 8  # a GPU's quickest products need aligned rows


class Block(NamedTuple):
    """Points on the device."""

    coordinates: Tensor  # (parts, points, channels)
    squares: Tensor  # (parts, points, 1): the squared lengths
    blur: Tensor  # (points,): how far rounding may seem to move each


def read_block(points: Points, numbers: Indices, dtype: torch.dtype) -> Block:
    coordinates = points.read(numbers, dtype)
    squares = coordinates.square().sum(2, keepdim=True)
    blur = squares.sqrt().sum((0, 2)) * ROUNDING[dtype] ** 0.5 + points.resolution
    return Block(coordinates, squares, blur)


def factors(block: Block, *, left: bool) -> Tensor:
    """The rows of one side of the product: (parts, points, terms)."""
    coordinates = -2 * block.coordinates if left else block.coordinates
    ones = torch.ones_like(block.squares)
    terms = [coordinates, block.squares, ones] if left else [coordinates, ones, block.squares]
    padding = -(coordinates.shape[2] + 2) % _ALIGNMENT if coordinates.is_cuda else 0
    return torch.cat([*terms, ones.new_zeros(*coordinates.shape[:2], padding)], 2)


def distances(left: Tensor, right: Tensor) -> Tensor:
    """From two sides' `factors`, the (left points, right points) distances, summed over parts."""
    step = max(1, PRODUCTS_AT_ONCE[left.device.type] // (left.shape[1] * right.shape[1]))
    sums = map(_sum_of_roots, left.split(step), right.split(step))
    total = next(sums)
    for more in sums:
        total += more
    return total


def tie_limit(distance: Tensor, blur: Tensor) -> Tensor:
    """The largest distance that ties with this one, between points whose blurs add up to `blur`."""
    return torch.hypot(distance * (1 + TIE), blur)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off autocast, TF32 and its CPU counterpart, and then restore the user's settings."""
    # Since torch 2.9 each backend also has a setting of its own, which the general one overwrites.
    backends = (torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None))
    own = [(b, b.fp32_precision) for b in backends if b and hasattr(b, "fp32_precision")]
    try:
        general = torch.get_float32_matmul_precision()
    except RuntimeError:  # the user has set only a backend's own
        general = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(general)
        for backend, precision in own:
            backend.fp32_precision = precision


def _sum_of_roots(left: Tensor, right: Tensor) -> Tensor:
    """Over these parts. Rounding can leave a square just below zero, and its root counts as 0."""
    roots = torch.bmm(left, right.mT).sqrt_()
    # Dropping the NaNs in the sum spares a pass over the squares to clamp them.
    return roots[0].nan_to_num_(0) if len(roots) == 1 else roots.nansum(0)
