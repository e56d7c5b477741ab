"""Embeddings as points, read a block at a time, in a form that needs only one kind of distance.

Between two points it is always the sum over parts of the Euclidean distance. Flattened embeddings
have one part. So do those for cosine: once each part has unit length, the Euclidean distance
between whole embeddings orders pairs just as the mean cosine distance does.
"""

import copy
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ccgr_data._runtime.cores import cores
from ccgr_data._runtime.devices import Device, compute_device
from ccgr_data.errors import DataError

Indices = NDArray[np.intp]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

#: Eight times the paper's largest embedding. It keeps every sum of squares within float32's range.
MOST_VALUES = 1 << 17
_SAMPLE = 63


def block_rows(values: int) -> int:
    """How many points of this many values to work on at once."""
    return min(1024, max(1, (1 << 22) // values))


def upload(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Copy to the device, without waiting for the work that is queued there."""
    tensor = torch.as_tensor(values)
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def as_array(embeddings: ArrayLike | Tensor) -> NDArray[Any] | Tensor:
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
    if math.prod(shape[1:]) > MOST_VALUES:
        raise DataError(f"An embedding has at most {MOST_VALUES:,} values; got {shape[1:]}.")
    return array


def device_for(embeddings: NDArray[Any] | Tensor, given: Device) -> torch.device:
    """By default the GPU that holds the embeddings, else this rank's, else the CPU."""
    if given is None and isinstance(embeddings, Tensor) and embeddings.is_cuda:
        given = embeddings.device
    return compute_device(given, may_share=True)


class Points:
    """The embeddings of `rows`, numbered from 0 in that order. `name_of` names one in an error.

    Points are moved and scaled so that a typical one lies about 1 from the origin, where products
    lose the least precision. Medians decide what is typical, so an outlier affects no other point.
    """

    def __init__(
        self,
        embeddings: NDArray[Any] | Tensor,
        rows: Indices,
        name_of: Callable[[int], str],
        *,
        cosine: bool,
        flatten: bool,
        device: torch.device,
    ) -> None:
        self._embeddings, self._rows = embeddings, rows
        self._cosine, self._flatten = cosine, flatten
        self.device = device
        self.values = math.prod(embeddings.shape[1:])
        self.largest = self._largest_value(name_of)

        spread = np.linspace(0, len(rows) - 1, _SAMPLE).astype(np.intp)
        sample = self._shaped(spread, torch.float64)
        self._centre = sample.sort(1).values[:, _SAMPLE // 2, None].clone()
        self.parts, _, self.channels = sample.shape
        offsets = (sample - self._centre).abs().amax((0, 2))
        typical = offsets[offsets > 0].median() if offsets.any() else self._centre.abs().max()
        most = 127 if self._fetch(rows[:1]).itemsize <= 4 else 1023
        self._scale = 2.0 ** min(-math.frexp(float(typical))[1], most)
        #: Points this near are the same: rounding leaves parallel unit vectors a little apart.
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
        # An outlier is brought in to where its square is finite. It is still far from the rest.
        farthest = torch.finfo(dtype).max ** 0.25
        return block.clamp_(-farthest, farthest).to(dtype)

    def _shaped(self, numbers: Indices, least: torch.dtype) -> Tensor:
        block = upload(self._fetch(self._rows[numbers]), self.device)
        block = block.reshape(len(block), self.values if self._flatten else block.shape[1], -1)
        dtype = torch.float64 if self._cosine else torch.promote_types(block.dtype, least)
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
            block = self._embeddings[upload(rows, self._embeddings.device)]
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
                f"infinity, such as {name_of(bad[0])} (row {self._rows[bad[0]]}). "
                "Look for a diverged run, or an overflow in float16."
            )
        return float(sizes.max())
