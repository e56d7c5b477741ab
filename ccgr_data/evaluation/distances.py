"""Distances that do not suffer from the cancellation in |a|² + |b|² - 2ab.

`a` and `b` are blocks of points: (points, parts, channels).
"""

from itertools import product

import torch
from torch import Tensor

from ccgr_data.evaluation.points import TIE, UNDERFLOW, block_rows

#: A matrix product gives about this many distances in the time that one takes on its own.
PRODUCT_GAIN = 16


def paired(a: Tensor, b: Tensor, i: Tensor, j: Tensor, dtype: torch.dtype) -> Tensor:
    """The distance from each `a[i]` to its `b[j]`, by subtraction in `dtype`."""
    # Steps that stay in a core's cache, or that fill a GPU.
    values = (1 << 17) * torch.get_num_threads() if a.is_cpu else 1 << 24
    step = max(1, values // a[0].numel())
    lengths = a.new_empty((len(i), a.shape[1]), dtype=dtype)
    for left, right, out in zip(i.split(step), j.split(step), lengths.split(step), strict=True):
        difference = a.index_select(0, left).to(dtype).sub_(b.index_select(0, right))
        torch.linalg.vector_norm(difference, dim=2, out=out)
    return lengths.sum(1, dtype=torch.float64)


def paired_bounds(a: Tensor, b: Tensor, i: Tensor, j: Tensor) -> tuple[Tensor, Tensor]:
    """Narrow limits on the distance from each `a[i]` to its `b[j]`, in the points' own type."""
    _, parts, channels = a.shape
    distance = paired(a, b, i, j, a.dtype)
    # A rounding for each addition, halved by the square root.
    error = distance * ((channels + 16) * torch.finfo(a.dtype).eps / 4 * 1.01) + parts * UNDERFLOW
    return distance - error, distance + error


def exact(a: Tensor, b: Tensor, wanted: Tensor) -> Tensor:
    """The (len(a), len(b)) distances in float64, right to a tenth of a tie where `wanted`."""
    out = torch.zeros_like(wanted, dtype=torch.float64)
    step = block_rows(a[0].numel())
    for top, left in product(range(0, len(a), step), range(0, len(b), step)):
        rows, columns = slice(top, top + step), slice(left, left + step)
        _fill(out[rows, columns], a[rows], b[columns], wanted[rows, columns].clone())
    return out


def _fill(out: Tensor, a: Tensor, b: Tensor, wanted: Tensor) -> None:
    """Use products while many pairs are wanted, and subtraction for the rest.

    A product is accurate only for pairs that are far apart for their distance from the origin.
    So each round moves the origin to a point that still has work, which settles its whole cluster.
    Collapsed embeddings then cost one round for each cluster, instead of one step for each pair.
    """
    while True:
        pivot = wanted.sum(1).argmax()
        columns = wanted[pivot].nonzero()[:, 0]
        rows = wanted[:, columns].any(1).nonzero()[:, 0]
        block = rows[:, None], columns
        pending = wanted[block]
        if pending.sum() <= pending.numel() / PRODUCT_GAIN + 2 * (len(rows) + len(columns)):
            break
        origin = a[pivot].double()
        low, high = _product_bounds(a[rows].double().sub_(origin), b[columns].double().sub_(origin))
        out[block] = torch.where(pending, (low + high) / 2, out[block])
        wanted[block] = pending & (high - low > high * (TIE / 10))
        wanted[pivot] = False  # it is the origin, so nothing cancelled
    i, j = wanted.nonzero().T
    out[i, j] = paired(a, b, i, j, torch.float64)


def _product_bounds(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    share = (a.shape[2] + 8) * torch.finfo(a.dtype).eps
    low, high = a.new_zeros(2, len(a), len(b))
    for left, right in zip(a.unbind(1), b.unbind(1), strict=True):
        norms = left.square().sum(1, keepdim=True) + right.square().sum(1)
        squares = torch.addmm(norms, left, right.T, alpha=-2)
        low += squares.add(norms, alpha=-share).clamp_min_(0).sqrt_()
        high += squares.add_(norms, alpha=share).sqrt_()
    return low, high
