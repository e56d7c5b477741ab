"""The easy and hard protocols: which (walk, view) cells meet, and each probe's hits."""

import numpy as np
from numpy.typing import NDArray

from ccgr_data.catalog import VIEWS, WALKS, walk
from ccgr_data.catalog.keys import CELLS, Codes
from ccgr_data.errors import UsageError
from ccgr_data.evaluation.points import Indices, Mask
from ccgr_data.evaluation.tiles import RANKS

NM1, NM2 = walk("NM1").number, walk("NM2").number
#: A probe's hits are added up for each gallery walk, and for NM1 are also kept view by view.
COLUMNS = len(WALKS) + len(VIEWS)

_MOST_CELL_VALUES = 50_000_000


def density(codes: Codes) -> float:
    """The share of the other subjects that a sequence's cell holds: 0.9 in CCGR, 0.03 in Mini."""
    others = len(np.unique(codes // CELLS)) - 1
    return float((np.bincount(codes % CELLS)[codes % CELLS] - 1).mean() / others)


class Grid:
    """Sequences laid out as `tiles.count_hits` takes them. `chosen` says which are probes."""

    def __init__(self, codes: Codes, chosen: Mask, values: int, *, easy: bool) -> None:
        cells = np.unique(codes % CELLS)
        # Cells that never meet lie together, so that whole tiles are skipped.
        walks, views = np.divmod(cells, len(VIEWS))
        cells = cells[np.lexsort((views, easy & (walks != NM1)))]
        walks, views = np.divmod(cells, len(VIEWS))
        row_of = np.zeros(CELLS, np.intp)
        row_of[cells] = np.arange(len(cells))
        subjects, places = np.unique(codes // CELLS, return_inverse=True)
        self._places = row_of[codes % CELLS], places

        width = -(-len(subjects) // 8) * 8  # a GPU's quickest products need a multiple of 8
        self.members: Indices = np.full((len(cells), width), -1)
        self.members[self._places] = np.arange(len(codes))
        self.columns: Indices = np.where(walks == NM1, len(WALKS) + views, walks)
        probes, galleries = np.isin(cells, codes[chosen] % CELLS), (walks == NM1) | (not easy)
        self.wanted: Mask = probes[:, None] & galleries & (views[:, None] != views)

        if not (self.wanted & (walks[:, None] != walks)).any():
            rule = "Easy needs NM1 and probes of another walk" if easy else "Hard needs two walks"
            raise UsageError(
                f"{rule} in different views; got {len(set(walks))} walk(s)"
                f"{'' if NM1 in walks else ' without NM1'} and {len(set(views))} view(s), with "
                f"probes in {len(set(walks[probes]))} walk(s). "
                "Embed or choose more of the test split, or use retrieval."
            )
        if len(subjects) * values > _MOST_CELL_VALUES:
            raise UsageError(
                f"One walk and view holds at most {_MOST_CELL_VALUES:,} values; got "
                f"{len(subjects)} subjects x {values:,}. Use fewer subjects or values."
            )

    def by_sequence(self, hits: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """From the hits of `count_hits` to (sequences, COLUMNS, RANKS)."""
        rows, places = self._places
        found = np.zeros((len(rows), COLUMNS, len(RANKS)), np.uint8)
        found[:, : hits.shape[1]] = hits[rows, :, :, places]
        found[:, NM1] = found[:, len(WALKS) :].sum(1, np.uint8)
        return found
