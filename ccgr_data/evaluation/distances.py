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
_ALIGNMENT = 8  # tensor cores need rows of whole 16-byte words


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
    if _suits_tensor_cores(coordinates):
        # With each point split into high + low, only low x low is too small to matter.
        # The small terms come first, so that the running sum does not round them away.
        high, low = _split(coordinates, 2)
        terms, squares = [high, low, high] if left else [low, high, high], _split(block.squares, 3)
    else:
        terms, squares = [coordinates], [block.squares]
    ones = [torch.ones_like(piece) for piece in squares]
    terms += squares + ones if left else ones + squares
    padding = -sum(term.shape[2] for term in terms) % _ALIGNMENT if coordinates.is_cuda else 0
    return torch.cat([*terms, ones[0].new_zeros(*coordinates.shape[:2], padding)], 2)


def distances(left: Tensor, right: Tensor) -> Tensor:
    """From two sides' `factors`, the (left points, right points) distances, summed over parts."""
    step = max(1, PRODUCTS_AT_ONCE[left.device.type] // (left.shape[1] * right.shape[1]))
    sums = map(_sum_of_roots, map(_product, left.split(step), right.split(step)))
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


def _suits_tensor_cores(coordinates: Tensor) -> bool:
    """Whether three bfloat16 products beat one in float32. Their errors cancel over long rows."""
    return (
        coordinates.is_cuda
        and coordinates.dtype == torch.float32
        and coordinates.shape[2] >= 64
        and torch.version.cuda is not None
        and torch.cuda.get_device_capability(coordinates.device) >= (8, 0)
        and torch.__version__ >= "2.8"  # for `out_dtype`
    )


def _split(values: Tensor, count: int) -> list[Tensor]:
    """bfloat16 pieces that add up to `values`, each holding eight more bits."""
    piece = values.bfloat16()
    return [piece] if count == 1 else [piece, *_split(values - piece, count - 1)]


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == torch.bfloat16:
        return torch.bmm(left, right.mT, out_dtype=torch.float32)
    return torch.bmm(left, right.mT)


def _sum_of_roots(squares: Tensor) -> Tensor:
    """Over the parts. Rounding can leave a square just below zero."""
    if len(squares) == 1:
        return squares[0].abs_().sqrt_()
    if squares.is_cuda and squares.dtype == torch.float32:
        # A GPU waits for its memory, and this norm, (Σ √|x|)², passes over it only once.
        return torch.linalg.vector_norm(squares, 0.5, dim=0).sqrt_()
    return squares.abs_().sqrt_().sum(0)
