"""Telling CCGR-Mini, which has one random view of each walk, from the full set by their keys."""

import numpy as np

from ccgr_data.catalog import VIEWS
from ccgr_data.catalog.keys import Codes

# One subject of Mini has about 50 walks, at about 25 different views.
_ENOUGH_WALKS, _ENOUGH_VIEWS = 24, 6


def subject_walks(codes: Codes) -> Codes:
    """For each code, a number that identifies its subject and walk."""
    return codes // len(VIEWS)


def looks_like_mini(codes: Codes) -> bool:
    """Whether these distinct codes have about one view for each walk, and several views in all."""
    walks, views = _count(codes)
    return len(codes) < 1.5 * walks and views > 1


def is_surely_mini(codes: Codes) -> bool | None:
    """None if the codes could come from either: a single view, say, or a handful of sequences."""
    walks, views = _count(codes)
    if walks and len(codes) >= 1.5 * walks:
        return False
    return True if walks >= _ENOUGH_WALKS and views >= _ENOUGH_VIEWS else None


def _count(codes: Codes) -> tuple[int, int]:
    """The numbers of distinct walks and of distinct views."""
    walks, views = np.bincount(subject_walks(codes)), np.bincount(codes % len(VIEWS))
    return int(np.count_nonzero(walks)), int(np.count_nonzero(views))
