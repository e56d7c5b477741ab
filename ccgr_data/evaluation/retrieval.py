"""The retrieval protocol: each probe against one gallery that may hold several true matches.

It has few distances to find, so it works in float64.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.ranks import Rank
from ccgr_data.evaluation.distances import distances, factors, read_block, tie_limit
from ccgr_data.evaluation.points import Indices, Points, block_rows, upload

#: One probe's result. Ranks count from 1, and the nearest entries are numbers of gallery points.
RESULT = np.dtype(
    [
        ("rank", np.int64),
        ("last_rank", np.int64),
        ("matches", np.int64),
        ("average_precision", np.float64),
        ("nearest_true", np.int64),
        ("nearest_wrong", np.int64),
    ]
)
Results = NDArray[np.void]


class Entries(NamedTuple):
    """Some of the points, and the subject of each."""

    points: Points
    numbers: Indices
    subjects: NDArray[np.integer]

    def take(self, which: Indices | slice) -> "Entries":
        return Entries(self.points, self.numbers[which], self.subjects[which])

    def blocks(self) -> Iterator["Entries"]:
        step = block_rows(self.points.values)
        return (self.take(slice(at, at + step)) for at in range(0, len(self.numbers), step))


def rank_gallery(probes: Entries, gallery: Entries, rank: Rank) -> Results:
    """The results of this rank's run of the probes. Each needs a true match and a wrong one."""
    mine = probes.take(np.array_split(np.arange(len(probes.numbers)), rank.world_size)[rank.rank])
    found = []
    with progress(
        "Scoring", len(mine.numbers) * len(gallery.numbers), show=not rank.rank
    ) as advance:
        for block in mine.blocks():
            found.append(_rank_block(block, gallery))
            advance(len(block.numbers) * len(gallery.numbers))
    rows = torch.cat(found).tolist() if found else []
    return np.array(list(map(tuple, rows)), RESULT)


def result_columns(results: Results, name: Callable[[Indices], pa.Array]) -> dict[str, pa.Array]:
    """The results as a table's columns. `name` turns numbers of gallery points into their names."""
    true, wrong = results["nearest_true"], results["nearest_wrong"]
    entries = {
        "nearest": np.where(results["rank"] == 1, true, wrong),
        "nearest_true": true,
        "nearest_wrong": wrong,
    }
    numbers = ("rank", "average_precision", "matches", "last_rank")
    return {field: pa.array(results[field]) for field in numbers} | {
        field: name(column) for field, column in entries.items()
    }


def _rank_block(probes: Entries, gallery: Entries) -> Tensor:
    """(probes, RESULT's fields). One pass finds the true matches, and one places the rest."""
    device = probes.points.device
    block = read_block(probes.points, probes.numbers, torch.float64)
    left, subjects = factors(block, left=True), upload(probes.subjects, device)[:, None]

    def tiles(entries: Entries) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        for some in entries.blocks():
            other = read_block(some.points, some.numbers, torch.float64)
            tile = distances(left, factors(other, left=False))
            same = subjects == upload(some.subjects, device)
            yield tile, same, block.blur[:, None] + other.blur, upload(some.numbers, device)

    most = int(np.bincount(gallery.subjects)[probes.subjects].max())
    limits = left.new_full((len(subjects), most), torch.inf)  # of the matches, from near to far
    true, wrong = _Nearest(limits), _Nearest(limits)
    relevant = gallery.take(np.flatnonzero(np.isin(gallery.subjects, probes.subjects)))
    for tile, same, blur, numbers in tiles(relevant):
        true.update(tile.masked_fill_(~same, torch.inf), numbers)
        limits = torch.cat([limits, tie_limit(tile, blur)], 1).topk(most, largest=False).values

    # passed[p, k] counts the wrong entries that come just before probe p's k-th match.
    passed = limits.new_zeros(len(limits), most + 1)
    for tile, same, _, numbers in tiles(gallery):
        passed.scatter_add_(1, torch.searchsorted(limits, tile), (~same).double())
        wrong.update(tile.masked_fill_(same, torch.inf), numbers)

    is_match = limits.isfinite()
    matches, nth = is_match.sum(1), is_match.cumsum(1)
    places = passed.cumsum(1)[:, :-1] + nth
    last = places.gather(1, matches[:, None] - 1)[:, 0]
    precision = 100 * ((nth / places * is_match).sum(1) / matches)
    return torch.stack([places[:, 0], last, matches, precision, true.number, wrong.number], 1)


class _Nearest:
    """For each row, the nearest entry of the tiles so far."""

    def __init__(self, like: Tensor) -> None:
        self._distance = like.new_full((len(like),), torch.inf)
        self.number = like.new_zeros(len(like), dtype=torch.int64)

    def update(self, tile: Tensor, numbers: Tensor) -> None:
        distance, column = tile.min(1)
        self.number = torch.where(distance < self._distance, numbers[column], self.number)
        self._distance = torch.minimum(distance, self._distance)
