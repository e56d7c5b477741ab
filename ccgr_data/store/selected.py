"""The rows that a selection takes from a store."""

from collections.abc import Iterable
from functools import cache

import numpy as np

from ccgr_data.catalog.presets import DRAWS
from ccgr_data.catalog.selection import Selection
from ccgr_data.errors import UsageError
from ccgr_data.store.format.index import Rows
from ccgr_data.store.store import Store


def select_rows(
    store: Store, modalities: Iterable[str], selection: Selection
) -> tuple[dict[str, Rows], dict[str, int]]:
    """For each modality, the rows of the selected sequences that have all the modalities.

    Also returns, for each modality that some selected sequences lack, how many do.
    """
    tables, stored = {}, cache(store.codes)
    if selection.values.get("preset", [None])[0] in DRAWS:
        stored()  # now, so that two indexes are never in memory at once
    for modality in modalities:
        rows = store.rows(modality)
        try:
            keep = selection.mask(rows["code"].copy(), store.manifest.people, stored)
        except UsageError as error:
            raise UsageError(f"{error} (Looking at {modality} in {store.location}.)") from None
        tables[modality] = rows if keep.all() else rows.compress(keep)
    if len(tables) == 1:
        return tables, {}
    copies = np.bincount(np.concatenate([rows["code"] for rows in tables.values()]))
    if copies.max() < len(tables):
        raise UsageError(
            f"The selection is empty. No sequence has all of {', '.join(tables)}. "
            "Take them one at a time."
        )
    selected = int(np.count_nonzero(copies))
    return (
        {name: rows.compress(copies[rows["code"]] == len(tables)) for name, rows in tables.items()},
        {name: selected - len(rows) for name, rows in tables.items() if len(rows) < selected},
    )
