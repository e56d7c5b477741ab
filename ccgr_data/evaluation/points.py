"""Embeddings as points, read a block at a time, in a form that needs only one kind of distance.

Between two points it is always the sum over parts of the Euclidean distance. Flattened embeddings
have one part. So do those for cosine: once each part has unit length, the Euclidean distance
between whole embeddings orders pairs just as the mean cosine distance does.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ccgr_data.catalog.keys import Codes, format_key
from ccgr_data.errors import DataError

Rows = NDArray[np.intp]

#: Eight times the paper's largest embedding. The error bounds of the distances rely on it.
MOST_VALUES = 1 << 17
#: Distances that agree to this share are a tie.
TIE = 1e-9
#: Points are scaled by a power of two to just below 2**_TOP, so that in float32 no sum of squares
#: overflows, and underflow moves no part's distance by as much as UNDERFLOW.
_TOP = 48
UNDERFLOW = 2.0**-52


def block_rows(values: int) -> int:
    """How many points of this many values to work on at once."""
    return min(1024, max(1, (1 << 22) // values))


def as_array(embeddings: Any) -> NDArray[Any] | Tensor:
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


class Points:
    """The embeddings of `rows`, numbered from 0 in that order. `codes` are theirs."""

    def __init__(
        self,
        embeddings: NDArray[Any] | Tensor,
        rows: Rows,
        codes: Codes,
        *,
        cosine: bool,
        flatten: bool,
        device: torch.device,
    ) -> None:
        self._embeddings, self._rows = embeddings, rows
        self._cosine, self._flatten = cosine, flatten
        self.codes, self.device = codes, device
        self.values = math.prod(embeddings.shape[1:])
        narrow = str(embeddings.dtype).endswith("float32") or embeddings.dtype.itemsize < 4
        self.dtype = torch.float32 if narrow and not cosine else torch.float64
        self.largest = self._scan()
        most = 127 if self.dtype == torch.float32 else 1023
        self._scale = 2.0 ** min(_TOP - math.frexp(self.largest)[1], most)

        sample = self.read(np.linspace(0, len(rows) - 1, 31).astype(np.intp))
        #: Products lose least precision near the origin. A median is not moved by a few outliers.
        self.centre = sample.sort(0).values[len(sample) // 2].clone()
        self.parts, self.channels = self.centre.shape
        # Unit vectors are rounded, so parallel embeddings may end up a few ulps apart.
        self._floor = 2.0**-47 * float(sample[0].norm()) if cosine else 8 * UNDERFLOW * self.parts

    def read(self, numbers: Rows) -> Tensor:
        """(points, parts, channels), on the device."""
        block = self._fetch(self._rows[numbers]).to(self.device)
        block = block.reshape(len(block), self.values if self._flatten else block.shape[1], -1).mT
        block = block.to(self.dtype, memory_format=torch.contiguous_format).contiguous()
        block = block.mul_(self._scale)
        if not self._cosine:
            return block
        length = torch.linalg.vector_norm(block, dim=2, keepdim=True)
        # A part that is all zeros gets an axis of its own, at right angles to every other part.
        empty = length == 0
        return torch.cat([block.div_(length + empty), empty], 2).flatten(1).unsqueeze(1)

    def reach(self, distance: Tensor) -> Tensor:
        """The largest distance that ties with this one."""
        return distance * (1 + TIE) + self._floor

    def _fetch(self, rows: Rows) -> Tensor:
        if isinstance(self._embeddings, Tensor):
            block = self._embeddings[torch.from_numpy(rows)]
            return block if block.is_floating_point() else block.to(self.dtype)
        array = self._embeddings[rows]
        usual = array.dtype in (np.float16, np.float32, np.float64)
        return torch.from_numpy(array if usual else array.astype(np.float64))

    def _scan(self) -> float:
        """The largest magnitude. Refuses NaN and infinity."""
        order, step = np.argsort(self._rows), block_rows(self.values)
        sizes = np.empty(len(order))
        for start in range(0, len(order), step):
            numbers = order[start : start + step]
            block = self._fetch(self._rows[numbers]).abs_().flatten(1)
            sizes[numbers] = block.amax(1).double().cpu().numpy()
        if len(bad := np.flatnonzero(~np.isfinite(sizes))):
            raise DataError(
                f"Embeddings must be finite, but {len(bad):,} of {len(sizes):,} hold NaN or "
                f"infinity, such as {format_key(self.codes[bad[0]])} (row {self._rows[bad[0]]}). "
                "Look for a diverged run, or an overflow in float16."
            )
        return float(sizes.max())
