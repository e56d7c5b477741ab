"""The easy and hard protocols: every (walk, view) cell against every other, and the averages."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.ranks import Rank
from ccgr_data.catalog import VIEWS, WALKS, View, Walk, walk
from ccgr_data.catalog.keys import CELLS, Codes
from ccgr_data.errors import UsageError
from ccgr_data.evaluation.doubts import RANKS
from ccgr_data.evaluation.points import Points, Rows
from ccgr_data.evaluation.screen import prepare, product_dtype
from ccgr_data.evaluation.tile import Cells, count_hits

Floats = NDArray[np.float64]

NM1, NM2 = walk("NM1").number, walk("NM2").number

#: The bytes of cells that are held while the others stream past.
HELD_BYTES = 512 << 20
#: The pairs in one tile: few enough for a CPU's cache, or enough to keep a GPU busy.
TILE_PAIRS = {"cpu": 1 << 20, "cuda": 6 << 20}
_MOST_CELL_VALUES = 50_000_000


def density(codes: Codes) -> float:
    """The share of the other subjects that a sequence's cell holds: 0.9 in CCGR, 0.03 in Mini."""
    others = len(np.unique(codes // CELLS)) - 1
    return float((np.bincount(codes % CELLS)[codes % CELLS] - 1).mean() / others)


def check_grid(codes: Codes, values: int, *, easy: bool) -> None:
    """Refuse sequences that would give no score, and cells too large to hold."""
    sizes = np.bincount(codes % CELLS)
    walks, views = np.divmod(np.flatnonzero(sizes), len(VIEWS))
    galleries = walks == NM1 if easy else slice(None)
    if not ((walks[:, None] != walks[galleries]) & (views[:, None] != views[galleries])).any():
        rule = "Easy needs NM1 and another walk" if easy else "Hard needs two walks"
        raise UsageError(
            f"{rule} in different views; got {len(set(walks))} walk(s)"
            f"{'' if NM1 in walks else ' without NM1'} and {len(set(views))} view(s). "
            "Embed more of the test split, or use retrieval."
        )
    if sizes.max() * values > _MOST_CELL_VALUES:
        raise UsageError(
            f"One walk and view holds at most {_MOST_CELL_VALUES:,} values; got {sizes.max()} "
            f"subjects x {values:,}. Score fewer subjects, or smaller embeddings."
        )


def grid_hits(points: Points, rank: Rank, *, easy: bool) -> NDArray[np.int16]:
    """This rank's share of the hits: (RANKS, probe cell, gallery cell)."""
    cell_of = points.codes % CELLS
    cells, first = _schedule(np.unique(cell_of), easy)
    order = np.argsort(cell_of, kind="stable")
    groups = np.split(order, np.cumsum(np.bincount(cell_of)))
    members = [groups[cell] for cell in cells]

    width = max(map(len, members))
    itemsize = points.dtype.itemsize + product_dtype(points).itemsize
    held = max(1, HELD_BYTES // (width * points.parts * (points.channels + 6) * itemsize))
    tile = max(1, TILE_PAIRS[points.device.type] // width**2)
    mine = range(rank.rank, len(cells), rank.world_size)

    hits = np.zeros((len(RANKS), CELLS, CELLS), np.int16)
    total = sum(len(cells) - first[one] for one in mine)
    with progress("Scoring", total, show=rank.rank == 0) as advance:
        for start in range(min(first), len(cells), held):
            stop = min(start + held, len(cells))
            block = _read(points, members[start:stop], left=True)
            for one in (one for one in mine if first[one] < stop):
                cell = _read(points, [members[one]], left=False)
                for begin in range(max(start, first[one]), stop, tile):
                    end = min(begin + tile, stop)
                    found = count_hits(points, block.cut(begin - start, end - start), cell)
                    back, forth = found.transpose(0, 1).cpu().numpy()
                    hits[:, cells[one], cells[begin:end]] = forth
                    hits[:, cells[begin:end], cells[one]] = back
                    advance(end - begin)
                del cell
            del block  # before the next is read
    return hits


def _schedule(cells: NDArray[Any], easy: bool) -> tuple[NDArray[Any], list[int]]:
    """An order of the cells, and where each one's partners begin, so that each pair comes once."""
    walks, views = np.divmod(cells, len(VIEWS))
    if easy:
        first = np.maximum(np.arange(len(cells)) + 1, np.count_nonzero(walks != NM1))
        return cells[np.argsort(walks == NM1, kind="stable")], first.tolist()
    order = np.argsort(views, kind="stable")  # pairs within one view are never scored
    return cells[order], np.searchsorted(views[order], views[order], side="right").tolist()


def _read(points: Points, members: Sequence[Rows], *, left: bool) -> Cells:
    sizes = np.array([len(numbers) for numbers in members])
    padded = np.stack([np.resize(numbers, sizes.max()) for numbers in members])
    subjects = points.codes[padded] // CELLS * (np.arange(sizes.max()) < sizes[:, None])
    screened = prepare(points, padded.ravel(), left=left)
    return Cells(screened, torch.from_numpy(subjects).to(points.device, torch.int64))


def grid_scores(hits: NDArray[Any], codes: Codes, *, easy: bool) -> dict[str, Any]:
    """The figures of a `GridReport`. NaN marks what there is no data for, and no mean counts it."""
    shape = len(WALKS), len(VIEWS)
    sizes = np.bincount(codes % CELLS, minlength=CELLS).reshape(shape)
    present = sizes > 0
    galleries = present & (np.arange(len(WALKS))[:, None] == NM1) if easy else present
    # (rank, probe walk, probe view, gallery walk, gallery view)
    hits = hits.reshape(len(RANKS), *shape, *shape)
    probes = np.maximum(sizes, 1)[..., None]

    # Over pairs of different views: all the pairs, less those of one view.
    other_views = hits.sum(4) - np.einsum("rpvgv->rpvg", hits)
    view_pair_count = np.outer(present.sum(1), galleries.sum(1)) - 1 * present @ galleries.T
    totals = (100 * other_views / probes).sum(2)
    walk_pairs = totals / np.where(view_pair_count, view_pair_count, np.nan)
    by_gallery = _mean(np.where(np.eye(len(WALKS)), np.nan, walk_pairs), 1)

    scored = present[NM2, :, None] & present[NM1] & ~np.eye(len(VIEWS), dtype=bool)
    view_pairs = np.where(scored, 100.0 * hits[0, NM2, :, NM1] / probes[NM2], np.nan)
    scores: dict[str, Any] = {
        "by_probe": _named(WALKS, walk_pairs[0, :, NM1]),
        "by_gallery": _named(WALKS, by_gallery[0]),
        "by_view": _named(VIEWS, _mean(view_pairs, 1)),
        "walk_pairs": _named_rows(WALKS, walk_pairs[0]),
        "view_pairs": _named_rows(VIEWS, view_pairs),
    }
    for rank, row in zip(RANKS, by_gallery, strict=True):
        scores[f"rank{rank}_easy"] = _named(WALKS, row).get("NM1")
        scores[f"rank{rank}_hard"] = None if easy else float(_mean(row, 0))
    return scores


def _mean(values: Floats, axis: int) -> Floats:
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / np.isfinite(values).sum(axis)


def _named(records: Sequence[Walk | View], values: Floats) -> dict[str, float]:
    return {r.name: float(values[r.number]) for r in records if np.isfinite(values[r.number])}


def _named_rows(records: Sequence[Walk | View], values: Floats) -> dict[str, dict[str, float]]:
    return {r.name: row for r in records if (row := _named(records, values[r.number]))}
