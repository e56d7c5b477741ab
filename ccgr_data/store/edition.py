"""Telling CCGR-Mini, which has one random view of each walk, from the full set by their keys."""

import numpy as np

from ccgr_data.catalog import VIEWS
from ccgr_data.catalog.keys import Codes

# One subject of Mini has about 50 walks, at about 25 different views.
_ENOUGH_WALKS, _ENOUGH_VIEWS = 24, 6


def walks_of(codes: Codes) -> Codes:
    """A number for each code's subject and walk together."""
    return codes // len(VIEWS)


def looks_like_mini(codes: Codes) -> bool:
    """Whether these distinct codes have about one view of a walk, and not always the same."""
    walks, views = _count(codes)
    return len(codes) < 1.5 * walks and views > 1


def is_surely_mini(codes: Codes) -> bool | None:
    """None if the codes could be a part of either: one view, say, or a handful of sequences."""
    walks, views = _count(codes)
    if walks and len(codes) >= 1.5 * walks:
        return False
    return True if walks >= _ENOUGH_WALKS and views >= _ENOUGH_VIEWS else None


def _count(codes: Codes) -> tuple[int, int]:
    """The distinct walks and the distinct views."""
    walks, views = np.bincount(walks_of(codes)), np.bincount(codes % len(VIEWS))
    return int(np.count_nonzero(walks)), int(np.count_nonzero(views))
