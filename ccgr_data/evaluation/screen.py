"""Quick limits on distances, from products of points rounded to bfloat16.

The limits always hold, so screening changes the time taken and never a score. For one part:

1. Rounding moves a point by a length that we measure, and a distance by no more than that.
2. Products of bfloat16 numbers are exact in float32, and under TF32 too. Summing them errs by at
   most E = `_summing_error` x (|a|² + |b|²), in any order. We add E, so the result x lies between
   d² and d² + 2E, and d lies between √x - 2E/√x and √x.
3. Where the product comes back as bfloat16, x is off by 2^-8 at most, and √x by half of that.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ccgr_data.evaluation.points import UNDERFLOW, Points, Rows, block_rows

# Covers the rounding of the error terms themselves.
_MARGIN = 1.02


class Screened(NamedTuple):
    """Points, ready to be one side of a product."""

    points: Tensor  # (points, parts, channels), as they were read
    factors: Tensor  # (points, parts, channels + 4): rounded, then the terms that add the norms
    squares: Tensor  # (points, parts): the squared lengths after rounding
    moved: Tensor  # (points,): how far rounding moved each, summed over parts

    def cut(self, start: int, stop: int) -> "Screened":
        return Screened(*(field[start:stop] for field in self))


def product_dtype(points: Points) -> torch.dtype:
    """bfloat16 where it is faster. Not on a GPU, whose library may also sum in bfloat16."""
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    usable = native and torch.backends.mkldnn.is_available() and points.device.type == "cpu"
    return torch.bfloat16 if usable and points.channels >= 32 else torch.float32


def _summing_error(channels: int) -> float:
    # In units of 2^-23 a channel: 2 for a product whose sums are cut off rather than rounded, and
    # 1/2 for the norms. The 96 covers keeping each norm as two bfloat16 numbers.
    return 3 * (channels + 96) * 2.0**-23


def prepare(points: Points, numbers: Rows, *, left: bool) -> Screened:
    """Read these points for the left or the right side of `bounds`."""
    count, parts, channels = len(numbers), points.parts, points.channels
    empty = points.centre.new_empty
    whole = Screened(
        empty(count, parts, channels),
        empty(parts, count, channels + 4, dtype=product_dtype(points)).transpose(0, 1),
        empty(count, parts, dtype=torch.float32),
        empty(count, dtype=torch.float32),
    )
    step = block_rows(points.values * (8 if points.device.type == "cpu" else 1))
    for start in range(0, count, step):
        block = whole.cut(start, start + step)
        centred = block.points.copy_(points.read(numbers[start : start + step])) - points.centre
        rounded = centred.bfloat16().float()
        lengths = vector_norm(rounded, dim=2)
        moved = vector_norm(centred.sub_(rounded), dim=2) + lengths * 2.0**-23  # and centring
        block.moved.copy_(moved.sum(1) * _MARGIN + parts * UNDERFLOW)
        block.squares.copy_(lengths.square_())

        norms = block.squares * (1 + _summing_error(channels)) + UNDERFLOW**2 / 4
        head = norms.bfloat16().float()
        terms, ones = [head, (norms - head).bfloat16().float()], [torch.ones_like(head)] * 2
        block.factors[..., :channels] = rounded.mul_(-2) if left else rounded
        block.factors[..., channels:] = torch.stack(terms + ones if left else ones + terms, 2)
    return whole


def bounds(a: Screened, b: Screened) -> tuple[Tensor, Tensor]:
    """Lower and upper limits on the distance from every point of `a` to every point of `b`."""
    count, parts, channels = a.points.shape
    total = a.squares.new_zeros(count, len(b.points))
    one, least = total.new_ones(()), a.factors.new_empty(parts, count)
    squares, roots = torch.empty_like(total, dtype=least.dtype), torch.empty_like(total)
    bits = torch.int16 if least.dtype == torch.bfloat16 else torch.int32
    for part in range(parts):
        torch.mm(a.factors[:, part], b.factors[:, part].T, out=squares)
        # Positive floats sort as their bits do. On a CPU this, and rsqrt, are the faster ways.
        torch.amin(squares.view(bits), 1, out=least[part].view(bits))
        total.addcdiv_(one, roots.copy_(squares).rsqrt_())

    # 2E/√x, with each row's least x standing in for x, is itself a small matrix product.
    weights = 2 * _summing_error(channels) * _MARGIN * least.T.float().rsqrt()
    own = (weights * a.squares).sum(1) + a.moved
    left = torch.column_stack([weights, own, torch.ones_like(own)])
    right = torch.column_stack([b.squares, torch.ones_like(b.moved), b.moved])
    share = torch.finfo(squares.dtype).eps / 4 * _MARGIN + (parts + 8) * 2.0**-23
    low = torch.addmm(total, left, right.T, beta=1 - share, alpha=-_MARGIN, out=roots)
    high = torch.add(b.moved, total, alpha=1 + share, out=total).add_(a.moved[:, None])
    return low, high
