"""Telling CCGR-Mini, which has one random view of each walk, from the full set by their keys."""

from collections.abc import Callable

import numpy as np

from ccgr_data.catalog.views import VIEWS
from ccgr_data.errors import UsageError
from ccgr_data.keys import Codes

EDITIONS = {True: "CCGR-Mini", False: "the full set"}
_FLAGS = {True: "--mini", False: "--full"}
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


def merged_edition(
    store: tuple[str, bool | None, Callable[[], Codes]] | None, offered: Codes, asked: bool | None
) -> bool | None:
    """Whether a store is Mini once the `offered` codes are added. None if that is unclear.

    `store` has its root, what its manifest says, and a function that gives its codes.
    """
    if store is None:
        return is_surely_mini(offered) if asked is None else asked
    root, recorded, codes = store
    if not len(offered):  # nothing can be mixed, so this is how a record is corrected
        return recorded if asked is None else asked
    suggested = is_surely_mini(stored := codes())
    recorded = suggested if recorded is None else recorded
    together = np.union1d(stored, offered)
    if recorded is None:
        return is_surely_mini(together) if asked is None else asked
    if asked is None:
        # Second views of Mini's walks show the full set, even when they come one at a time.
        touched = together[np.isin(subject_walks(together), subject_walks(offered))]
        found = is_surely_mini(touched if recorded else offered)
        # If the user overruled what the stored keys suggest, accept more keys like those.
        asked = recorded if found in (None, suggested) else found
    if asked != recorded:
        raise UsageError(
            f"{root} holds {EDITIONS[recorded]}, and this would add {EDITIONS[not recorded]}. They "
            "have different recipes and protocols, so name another root with --to. If these "
            f"sources do belong to {EDITIONS[recorded]}, say {_FLAGS[recorded]}. To correct the "
            f"record, run `ccgr ingest --to {root} {_FLAGS[not recorded]}` with no source."
        )
    return recorded
