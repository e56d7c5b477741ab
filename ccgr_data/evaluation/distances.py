"""Distances between embeddings, read a block at a time, from one matrix product for each part.

A distance is always the sum over parts of the Euclidean distance. Flattened embeddings have one
part. So do those for cosine: once each part has unit length, the Euclidean distance between whole
embeddings orders pairs just as the mean cosine distance does.

|a - b|² = |a|² + |b|² - 2ab is the product of the rows (-2a, |a|², 1) and (b, 1, |b|²).
"""

import copy
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ccgr_data._runtime.cores import cores
from ccgr_data._runtime.devices import Device, compute_device, existing_device, upload, without_tf32
from ccgr_data._runtime.names import choose
from ccgr_data.errors import DataError
from ccgr_data.evaluation.report.intervals import Floats
from ccgr_data.evaluation.test_set import Indices

METRICS = ("euclidean", "cosine")
#: The values in one embedding. The limit keeps every sum of squares within float32's range.
MAX_VALUES = 1 << 17
#: The bytes of points or distances that are kept in memory instead of being computed again.
CACHE_BYTES = 512 << 20
_SAMPLE = 63
#: Distances that agree to this relative tolerance are a tie.
TIE = 1e-9
#: What rounding may add to a squared distance, as a share of the squared lengths that cancel in it.
ROUNDING = {torch.float32: 2.0**-21, torch.float64: 2.0**-47}
#: The products made in one call: few enough for a CPU's cache, or enough to keep a GPU busy.
PRODUCTS_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 28}
_ALIGNMENT = 8  # a GPU's quickest products need aligned rows


def block_rows(values: int) -> int:
    """How many points of this many values to work on at once."""
    return min(1024, max(1, (1 << 22) // values))


def to_device(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    return upload(torch.as_tensor(values), device)


def as_array(embeddings: ArrayLike | Tensor, keys: int | None = None) -> NDArray[Any] | Tensor:
    """Check the type and shape of a user's embeddings, without copying them."""
    try:
        array = embeddings.detach() if isinstance(embeddings, Tensor) else np.asarray(embeddings)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"Embeddings are one array or tensor; stack them first. {error}") from None
    if array.is_complex() if isinstance(array, Tensor) else array.dtype.kind not in "fiub":
        raise DataError(f"Embeddings are real numbers; got {array.dtype}.")
    shape = tuple(array.shape)
    if len(shape) not in (2, 3) or 0 in shape:
        raise DataError(
            f"Embeddings are (N, channels, parts) or (N, channels), and not empty; got {shape}."
        )
    if math.prod(shape[1:]) > MAX_VALUES:
        raise DataError(f"An embedding has at most {MAX_VALUES:,} values; got {shape[1:]}.")
    if keys not in (None, len(array)):
        raise DataError(
            "Each embedding needs one key, but the lengths differ: "
            f"got {len(array):,} embeddings and {keys:,} keys."
        )
    return array.cpu() if isinstance(array, Tensor) and not array.is_cuda else array


def device_for(embeddings: NDArray[Any] | Tensor, given: Device) -> torch.device:
    """By default the GPU that holds the embeddings, else this rank's, else the CPU."""
    if given is not None and existing_device(given).type == "mps":
        return torch.device("cpu")  # MPS has no float64, and shares its memory with the CPU
    if given is None and isinstance(embeddings, Tensor) and embeddings.is_cuda:
        given = embeddings.device
    return compute_device(given, may_share=True)


class Points:
    """The embeddings of `rows`, numbered from 0 in that order. `name_of` names a row in errors.

    Points are moved and scaled so that a typical one lies about 1 from the origin, where products
    lose the least precision. Medians decide what is typical, so an outlier affects no other point.
    """

    def __init__(
        self,
        embeddings: NDArray[Any] | Tensor,
        rows: Indices,
        name_of: Callable[[int], str],
        metric: str,
        flatten: bool,
        device: torch.device,
    ) -> None:
        self._embeddings, self._rows, self._flatten = embeddings, rows, flatten
        self._cosine = cosine = choose("metric", metric, METRICS) == "cosine"
        self.device = device
        self.values = math.prod(embeddings.shape[1:])
        self.largest = self._largest_value(name_of)

        spread = np.linspace(0, len(rows) - 1, _SAMPLE).astype(np.intp)
        sample = self._shaped(spread, torch.float64)
        self._centre = sample.sort(1).values[:, _SAMPLE // 2, None].clone()
        self.parts, _, self.channels = sample.shape
        offsets = (sample - self._centre).abs().amax((0, 2))
        typical = offsets[offsets > 0].median() if offsets.any() else self._centre.abs().max()
        max_exponent = 127 if self._fetch(rows[:1]).itemsize <= 4 else 1023
        self._scale = 2.0 ** min(-math.frexp(float(typical))[1], max_exponent)
        #: Points this close are equal: rounding leaves parallel unit vectors a little apart.
        self.resolution = 2.0**-48 * float(sample[0, 0].norm()) * self._scale if cosine else 0.0

    def alongside(
        self, embeddings: NDArray[Any] | Tensor, name_of: Callable[[int], str]
    ) -> "Points":
        """Other embeddings of the same shape, moved and scaled as these are."""
        other = copy.copy(self)
        other._embeddings, other._rows = embeddings, np.arange(len(embeddings))
        other.largest = other._largest_value(name_of)
        return other

    def read(self, numbers: Indices, dtype: torch.dtype) -> Tensor:
        """(parts, points, channels), on the device."""
        block = self._shaped(numbers, dtype)
        block.sub_(self._centre.to(block.dtype)).mul_(self._scale)
        # Outliers are clamped so that their squares are finite. They stay far from the rest.
        farthest = torch.finfo(dtype).max ** 0.25
        return block.clamp_(-farthest, farthest).to(dtype)

    def _shaped(self, numbers: Indices, min_dtype: torch.dtype) -> Tensor:
        block = to_device(self._fetch(self._rows[numbers]), self.device)
        block = block.reshape(len(block), self.values if self._flatten else block.shape[1], -1)
        dtype = torch.float64 if self._cosine else torch.promote_types(block.dtype, min_dtype)
        if not self._cosine:
            return block.permute(2, 0, 1).contiguous().to(dtype)
        block = block.to(dtype)
        largest = block.abs().amax(1, keepdim=True)
        empty = largest == 0
        block.div_(largest + empty)  # first, or the length might overflow
        block.div_(torch.linalg.vector_norm(block, dim=1, keepdim=True) + empty)
        # A part that is all zeros gets an axis of its own, at right angles to every other part.
        return torch.cat([block, empty], 1).flatten(1)[None]

    def _fetch(self, rows: Indices) -> Tensor:
        """A copy of these rows, in a floating-point type."""
        if isinstance(self._embeddings, Tensor):
            block = self._embeddings[to_device(rows, self._embeddings.device)]
            return block if block.is_floating_point() else block.double()
        array = self._embeddings[rows]
        usual = array.dtype in (np.float16, np.float32, np.float64)
        return torch.from_numpy(array if usual else array.astype(np.float64))

    def _largest_value(self, name_of: Callable[[int], str]) -> float:
        """Refuses NaN and infinity."""

        def magnitudes(numbers: Indices) -> Floats:
            block = self._fetch(self._rows[numbers]).abs_()
            return block.flatten(1).amax(1).double().numpy(force=True)

        order, step = np.argsort(self._rows), block_rows(self.values)
        blocks = np.split(order, range(step, len(order), step))
        with ThreadPoolExecutor(min(4, cores())) as pool:
            sizes = np.concatenate(list(pool.map(magnitudes, blocks)))
        if len(bad := order[~np.isfinite(sizes)]):
            raise DataError(
                f"Embeddings must be finite, but {len(bad):,} of {len(sizes):,} hold NaN or "
                f"infinity, such as {name_of(self._rows[bad[0]])} (row {self._rows[bad[0]]}). "
                "Look for a diverged run, or an overflow in float16."
            )
        return float(sizes.max())


class PointBlock(NamedTuple):
    """Points on the device."""

    coordinates: Tensor  # (parts, points, channels)
    squares: Tensor  # (parts, points, 1): the squared lengths
    rounding_error: Tensor  # (points,): a bound on how far rounding moves each point


def read_block(points: Points, numbers: Indices, dtype: torch.dtype) -> PointBlock:
    coordinates = points.read(numbers, dtype)
    squares = coordinates.square().sum(2, keepdim=True)
    error = squares.sqrt().sum((0, 2)) * ROUNDING[dtype] ** 0.5 + points.resolution
    return PointBlock(coordinates, squares, error)


def factors(block: PointBlock, *, left: bool) -> Tensor:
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


def tie_limit(distance: Tensor, rounding_error: Tensor) -> Tensor:
    """The largest distance that ties with this one, given both points' summed rounding error."""
    return torch.hypot(distance * (1 + TIE), rounding_error)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off autocast and TF32, and then restore the user's settings."""
    with without_tf32(), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def _sum_of_roots(left: Tensor, right: Tensor) -> Tensor:
    """The sum over these parts. A square that rounding leaves below zero counts as 0."""
    roots = torch.bmm(left, right.mT).sqrt_()
    # Dropping the NaNs in the sum spares a pass over the squares to clamp them.
    return roots[0].nan_to_num_(0) if len(roots) == 1 else roots.nansum(0)
