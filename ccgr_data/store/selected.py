"""The rows that a selection takes from a store."""

from collections.abc import Iterable
from functools import cache, reduce

import numpy as np

from ccgr_data.errors import UsageError
from ccgr_data.keys import distinct
from ccgr_data.selection import Selection
from ccgr_data.store.format.index import Rows
from ccgr_data.store.store import Store


def select_rows(
    store: Store, modalities: Iterable[str], selection: Selection
) -> tuple[dict[str, Rows], dict[str, int]]:
    """For each modality, the rows of the selected sequences that have all the modalities.

    Also returns, for each modality that some selected sequences lack, how many do.
    """
    tables, stored = {}, cache(store.codes)
    if selection.needs_all_codes:
        stored()  # now, so that two indexes are never in memory at once
    for modality in modalities:
        if not len(rows := store.rows(modality)):
            raise UsageError(
                f"All of the {modality} in {store.location} was made from sequences that have been "
                f"replaced since. Make it again with `ccgr derive {modality}`."
            )
        try:
            keep = selection.mask(rows["code"].copy(), stored)
        except UsageError as error:
            raise UsageError(f"{error} (Looking at {modality} in {store.location}.)") from None
        tables[modality] = rows if keep.all() else rows.compress(keep)
    if len(tables) == 1:
        return tables, {}
    codes = [rows["code"] for rows in tables.values()]
    if not len(common := reduce(lambda some, others: some[np.isin(some, others)], codes)):
        raise UsageError(
            f"The selection is empty. No sequence has all of {', '.join(tables)}. "
            "Take them one at a time."
        )
    selected = len(distinct(np.concatenate(codes)))
    return (
        {name: rows.compress(np.isin(rows["code"], common)) for name, rows in tables.items()},
        {name: selected - len(rows) for name, rows in tables.items() if len(rows) < selected},
    )
