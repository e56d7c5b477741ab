"""Every cell against every other, a tile of several cells by several at a time.

A cell has one place for each subject, so the true matches of two cells lie on a diagonal. A probe's
rank is the count of entries at least as near as its match, so nothing is sorted, and one tile of
distances serves both directions. The host only queues work, and reads the result at the end.
"""

import math
import os
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.ranks import Rank
from ccgr_data.evaluation.distances import (
    CACHE_BYTES,
    PointBlock,
    Points,
    distances,
    factors,
    read_block,
    tie_limit,
    to_device,
)
from ccgr_data.evaluation.report.scores import RANKS
from ccgr_data.evaluation.test_set import Indices, Mask

#: The points on one side of a tile, unless they would hold more than _SIDE_VALUES.
TILE_SIDE = {"cpu": 1200, "cuda": 3600}
_SIDE_VALUES = 1 << 24
_TILE_BYTES = 2 << 30  # left free on a GPU

_SAMPLE_SIDE = 1600
#: float32 is used if at most this share of a sample's outcomes differ from float64's.
FLOAT32_TOLERANCE = 3e-4


class Side(NamedTuple):
    """Several cells, as one side of a tile."""

    factors: Tensor
    rounding_error: Tensor  # (cells, subjects)
    present: Tensor  # (cells, subjects)


def count_hits(
    points: Points, members: Indices, wanted: Mask, columns: Indices, dtype: torch.dtype, rank: Rank
) -> NDArray[np.uint8]:
    """This rank's share of each probe's hits: (cells, columns, RANKS, subjects).

    `members[cell, subject]` is a point's number, or -1. `wanted[probe cell, gallery cell]` says
    which pairs count. The hits against a gallery cell are added up in its entry of `columns`.
    """
    device, (cells, subjects) = points.device, members.shape
    size = _cells_per_side(points, subjects, TILE_SIDE[device.type])
    starts = range(0, cells, size)
    groups = [slice(start, start + size) for start in starts]
    needed = np.triu(
        np.logical_or.reduceat(np.logical_or.reduceat(wanted | wanted.T, starts), starts, 1)
    )
    waiting = np.flatnonzero(needed.any(1))[rank.rank :: rank.world_size].tolist()

    counts, column_of = to_device(wanted, device)[..., None, None], to_device(columns, device)
    shape = cells, int(columns.max()) + 1, len(RANKS), subjects
    hits = torch.zeros(shape, dtype=torch.uint8, device=device)

    def add(probes: slice, galleries: slice, found: Tensor) -> None:
        hits[probes].index_add_(1, column_of[galleries], (found & counts[probes, galleries]).byte())

    budget = _memory_for_cells(device)
    with progress("Scoring", int(needed[waiting].sum()), show=rank.rank == 0) as advance:
        # Each pass keeps as many groups as fit, and compares them with all the later ones.
        while waiting:
            held: dict[int, Side] = {}
            for number in range(waiting[0], len(groups)):
                used = sum(side.factors.nbytes for side in held.values())
                keep = waiting[:1] == [number] and (not held or used < budget)
                if not (keep or needed[list(held), number].any()):
                    continue
                block, present = _read(points, members[groups[number]], dtype)
                if keep:
                    held[waiting.pop(0)] = _side(block, present, left=True)
                right = _side(block, present, left=False)
                for other in (other for other in held if needed[other, number]):
                    forward, backward = _tile_hits(held[other], right)
                    add(groups[other], groups[number], forward)
                    if other != number:
                        add(groups[number], groups[other], backward)
                    advance(1)
    return hits.cpu().numpy()


def float32_is_accurate(points: Points, members: Indices) -> bool:
    """Score a sample of cells in both precisions. A grid as small as the sample uses float64."""
    size = _cells_per_side(points, members.shape[1], _SAMPLE_SIDE)
    if len(members) <= 2 * size:
        return False
    first, second = np.random.default_rng(0).permutation(members)[: 2 * size].reshape(2, size, -1)
    found = []
    for dtype in (torch.float32, torch.float64):
        left = _side(*_read(points, first, dtype), left=True)
        right = _side(*_read(points, second, dtype), left=False)
        found.append(torch.cat(_tile_hits(left, right)))
    outcomes = len(RANKS) * size * np.count_nonzero(np.stack([first, second]) >= 0)
    return int((found[0] != found[1]).sum()) <= FLOAT32_TOLERANCE * int(outcomes)


def _tile_hits(left: Side, right: Side) -> tuple[Tensor, Tensor]:
    """(probe cells, gallery cells, RANKS, subjects), with the left as probes and then the right."""
    tile = distances(left.factors, right.factors).view(
        *left.rounding_error.shape, *right.rounding_error.shape
    )
    limit = tie_limit(
        tile.diagonal(dim1=1, dim2=3), left.rounding_error[:, None] + right.rounding_error
    )
    matched = (left.present[:, None] & right.present)[:, :, None]
    flags = torch.empty_like(tile)  # floats are summed much faster than booleans
    forward = torch.le(tile, limit.mT[..., None], out=flags).sum(3).mT
    backward = torch.le(tile, limit[:, None], out=flags).sum(1)
    forward, backward = (
        torch.stack([place <= k for k in RANKS], 2) & matched for place in (forward, backward)
    )
    return forward, backward.transpose(0, 1)


def _read(points: Points, members: Indices, dtype: torch.dtype) -> tuple[PointBlock, Tensor]:
    block = read_block(points, members.clip(0).ravel(), dtype)
    present = to_device(members >= 0, points.device)
    # An empty place gets a length beyond any point's, so that it is never near a probe.
    block.squares.masked_fill_(~present.view(1, -1, 1), torch.finfo(dtype).max ** 0.7)
    return block, present


def _side(block: PointBlock, present: Tensor, *, left: bool) -> Side:
    return Side(factors(block, left=left), block.rounding_error.view_as(present), present)


def _cells_per_side(points: Points, subjects: int, side: int) -> int:
    return max(1, min(side, _SIDE_VALUES // points.values) // subjects)


def _memory_for_cells(device: torch.device) -> float:
    if device.type == "cpu":
        return CACHE_BYTES
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    usable = min(free + torch.cuda.memory_reserved(device), allowed)
    sharers = math.ceil(int(os.environ.get("LOCAL_WORLD_SIZE", 1)) / torch.cuda.device_count())
    return 0.8 * (usable - torch.cuda.memory_allocated(device)) / sharers - _TILE_BYTES
