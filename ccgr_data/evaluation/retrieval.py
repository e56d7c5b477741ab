"""Ranking a gallery that may hold several true matches: the whole of it, or view by view.

A first pass over the gallery finds each probe's true matches, and a second counts the wrong
entries that are as near. Nothing is sorted, and memory does not grow with the gallery.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.ranks import Rank
from ccgr_data.evaluation.distances import (
    CACHE_BYTES,
    Points,
    block_rows,
    distances,
    factors,
    read_block,
    tie_limit,
    to_device,
)
from ccgr_data.evaluation.report.intervals import Floats
from ccgr_data.evaluation.report.scores import Columns, Score
from ccgr_data.evaluation.test_set import Indices

T = TypeVar("T")
#: Turns the numbers of gallery points into their keys.
Namer = Callable[[Indices], pa.Array]

_CMC_RANKS = 100


class Entries(NamedTuple):
    """Some of the points, with the numbers of each one's subject and view."""

    points: Points
    numbers: Indices
    subjects: NDArray[np.integer]
    views: NDArray[np.integer]

    @classmethod
    def of_one_view(
        cls, points: Points, numbers: Indices, subjects: NDArray[np.integer]
    ) -> "Entries":
        return cls(points, numbers, subjects, np.zeros_like(numbers))

    def take(self, which: Indices) -> "Entries":
        return Entries(self.points, self.numbers[which], self.subjects[which], self.views[which])

    def blocks(self) -> Iterator["Entries"]:
        """In the order of their views. The entries of a block are all of one view."""
        step = block_rows(self.points.values)
        for view in np.unique(self.views):
            rows = np.flatnonzero(self.views == view)
            yield from (self.take(rows[at : at + step]) for at in range(0, len(rows), step))


class Tile(NamedTuple):
    """A block of probes against a block of gallery entries."""

    gallery: Entries
    distances: Tensor  # (probes, entries)
    is_match: Tensor  # (probes, entries)
    probe_errors: Tensor  # (probes,)
    gallery_errors: Tensor  # (entries,)

    @property
    def view(self) -> int:
        return int(self.gallery.views[0])


Tiles = Callable[[], Iterable[Tile]]


def rank_probes(
    probes: Entries,
    gallery: Entries,
    rank_block: Callable[[Entries, Entries, Tiles], Tensor],
    dtype: torch.dtype,
    rank: Rank,
    *,
    other_views_only: bool = False,
) -> Floats:
    """A row of `rank_block`'s results for each probe. The ranks share the probes."""
    device, size = probes.points.device, len(gallery.numbers)

    def read_gallery() -> Iterator[tuple[Entries, Tensor, Tensor]]:
        for some in gallery.blocks():
            block = read_block(some.points, some.numbers, dtype)
            yield some, factors(block, left=False), block.rounding_error

    def tiles(some: Entries) -> Iterator[Tile]:
        block = read_block(some.points, some.numbers, dtype)
        left, subjects = factors(block, left=True), to_device(some.subjects, device)[:, None]
        for entries, right, errors in gallery_blocks():
            if other_views_only and entries.views[0] == some.views[0]:
                continue
            is_match = subjects == to_device(entries.subjects, device)
            yield Tile(entries, distances(left, right), is_match, block.rounding_error, errors)

    gallery_blocks = _cached_if_small(read_gallery, size * gallery.points.values * dtype.itemsize)
    order = np.argsort(probes.views, kind="stable")
    share = probes.take(np.array_split(order, rank.world_size)[rank.rank])
    results = []
    with progress("Scoring", len(share.numbers), show=rank.rank == 0) as advance:
        for some in share.blocks():
            tile_bytes = len(some.numbers) * size * dtype.itemsize
            found = rank_block(some, gallery, _cached_if_small(partial(tiles, some), tile_bytes))
            results.append(found.cpu().numpy())
            advance(len(some.numbers))
    shares = rank.gather(results)
    return np.concatenate([block for blocks in shares for block in blocks])[np.argsort(order)]


def _cached_if_small(make: Callable[[], Iterator[T]], size: int) -> Callable[[], Iterable[T]]:
    """A function that gives `make`'s items at each call. They take `size` bytes in all."""
    return make if size > CACHE_BYTES else list(make()).copy


def whole_gallery(
    probes: Entries, gallery: Entries, tiles: Tiles, *, skip_own_view: bool = False
) -> Tensor:
    """Retrieval, in the columns that `retrieval_columns` reads. Ranks count from 1.

    With `skip_own_view`, a probe's true matches in its own view are left out of the gallery.
    """
    device, count = probes.points.device, len(probes.numbers)
    most = int(np.bincount(gallery.subjects).max())
    # The tie limit of each true match, from near to far.
    limits = torch.full((count, most), torch.inf, dtype=torch.float64, device=device)
    true, wrong = _Nearest(limits), _Nearest(limits)
    for tile in tiles():
        if skip_own_view and tile.view == probes.views[0]:
            continue
        near = tile.distances.masked_fill(~tile.is_match, torch.inf)
        true.update(near, tile.gallery)
        near, columns = near.topk(min(most, near.shape[1]), largest=False)
        found = tie_limit(near, tile.probe_errors[:, None] + tile.gallery_errors[columns])
        limits = torch.cat([limits, found], 1).topk(most, largest=False).values

    # passed[p, k] counts the wrong entries that come just before probe p's k-th match.
    passed = limits.new_zeros(count, most + 1)
    for tile in tiles():
        before = torch.searchsorted(limits.to(tile.distances.dtype), tile.distances)
        passed.scatter_add_(1, before, (~tile.is_match).double())
        wrong.update(tile.distances.masked_fill(tile.is_match, torch.inf), tile.gallery)

    is_match = limits.isfinite()
    matches, nth = is_match.sum(1), is_match.cumsum(1)
    places = passed.cumsum(1)[:, :-1] + nth
    last = places.gather(1, (matches[:, None] - 1).clamp(min=0))[:, 0]
    precision = 100 * ((nth / places * is_match).sum(1) / matches)
    return torch.stack([places[:, 0], precision, matches, last, true.number, wrong.number], 1)


def retrieval_columns(results: Floats, name: Namer) -> Columns:
    """`whole_gallery`'s results as columns, which are null for a probe with no true match."""
    rank, _, matches, last, true, wrong = np.nan_to_num(results).astype(np.int64).T
    columns = {
        "rank": pa.array(rank),
        "average_precision": pa.array(results[:, 1]),
        "matches": pa.array(matches),
        "last_rank": pa.array(last),
        "nearest": name(np.where(rank == 1, true, wrong)),
        "nearest_true": name(true),
        "nearest_wrong": name(wrong),
    }
    rows = pa.array(np.arange(len(rank)), mask=matches == 0)
    return {field: column.take(rows) for field, column in columns.items()}


def cmc_scores(ranks: NDArray[np.integer], gallery: int) -> Iterator[Score]:
    """From the rank of each probe's first true match, the share that have one by each rank."""
    steps = range(1, min(gallery, _CMC_RANKS) + 1)
    for step, found in zip(steps, np.searchsorted(np.sort(ranks), steps, "right"), strict=True):
        yield Score(f"rank{step}", float(100 * (found / len(ranks))), by="cmc", name=str(step))


def view_by_view(probes: Entries, gallery: Entries, tiles: Tiles) -> Tensor:
    """(probes, views, 4): two ranks of the first true match, and the nearest true and wrong entry.

    The first rank counts ties against the probe, and the second in its favour, so the two differ
    only where rounding decides. Both are infinite in a view that lacks the probe's subject.
    """
    shape = len(probes.numbers), int(gallery.views.max()) + 1, 2
    limits = torch.full(shape, torch.inf, dtype=torch.float64, device=probes.points.device)
    true, wrong = ([_Nearest(limits) for _ in range(shape[1])] for _ in range(2))
    for tile in tiles():
        matches = tile.distances.masked_fill(~tile.is_match, torch.inf)
        near, columns = true[tile.view].update(matches, tile.gallery)
        upper = tie_limit(near, tile.probe_errors + tile.gallery_errors[columns])
        bounds = torch.stack([upper, near - (upper - near).nan_to_num(0)], 1)
        limits[:, tile.view] = limits[:, tile.view].minimum(bounds)

    ranks = torch.ones_like(limits).masked_fill_(limits.isinf(), torch.inf)
    for tile in tiles():
        others = tile.distances.masked_fill(tile.is_match, torch.inf)
        wrong[tile.view].update(others, tile.gallery)
        bounds = limits[:, tile.view, :, None].to(others.dtype)
        ranks[:, tile.view] += (others[:, None] <= bounds).sum(2)
    nearest = [torch.stack([view.number for view in side], 1) for side in (true, wrong)]
    return torch.cat([ranks, torch.stack(nearest, 2)], 2)


def nearest_entries(probes: Entries, gallery: Entries, tiles: Tiles, *, count: int) -> Tensor:
    """The numbers of each probe's `count` nearest gallery points. Ties go to the earlier one."""
    device = probes.points.device
    nearest = torch.empty(len(probes.numbers), 0, dtype=torch.float64, device=device)
    numbers = nearest.long()
    for tile in tiles():
        nearest, order = torch.cat([nearest, tile.distances], 1).sort(stable=True)
        entries = to_device(tile.gallery.numbers, device).expand_as(tile.distances)
        numbers = torch.cat([numbers, entries], 1).gather(1, order[:, :count])
        nearest = nearest[:, :count]
    return numbers


class _Nearest:
    """For each probe, the nearest gallery entry of the tiles so far."""

    def __init__(self, like: Tensor) -> None:
        self._distance = like.new_full((len(like),), torch.inf)
        self.number = like.new_zeros(len(like), dtype=torch.int64)

    def update(self, tile: Tensor, gallery: Entries) -> tuple[Tensor, Tensor]:
        """Returns the least distance in each of the tile's rows, and its column."""
        distance, column = tile.min(1)
        numbers = to_device(gallery.numbers, tile.device)[column]
        self.number = torch.where(distance < self._distance, numbers, self.number)
        self._distance = torch.minimum(distance, self._distance)
        return distance, column
