"""The keys of a set of embeddings, as users give them, checked and turned into codes."""

from collections.abc import Sequence

import numpy as np

from ccgr_data.catalog.keys import GRID
from ccgr_data.errors import DataError, UsageError
from ccgr_data.keys import Codes, KeySpace
from ccgr_data.selection import as_list


def as_texts(values: object) -> list[str]:
    """Names as strings, also when they were saved as bytes."""
    return [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in as_list(values)]


def number_keys(keys: Sequence[str], *, ccgr: bool) -> tuple[KeySpace, Codes]:
    """Each key's code, in CCGR's grid or among the keys' own names. None may appear twice."""
    for row, key in enumerate(() if ccgr else keys):
        if len(names := key.split("/")) != 3 or not all(names):
            raise DataError(
                f"A key is subject/condition/view, like 075/nm-01/090; key {row} is {key!r}."
            )
    space = GRID if ccgr else KeySpace.of(keys)
    codes = parse_keys(space, keys)
    distinct, counts = np.unique(codes, return_counts=True)
    if len(repeated := distinct[counts > 1]):
        first, second = np.flatnonzero(codes == repeated[0])[:2]
        raise DataError(
            f"Each sequence may appear once, but {len(repeated):,} key(s) are repeated, such as "
            f"{space.format(repeated[0])} (rows {first} and {second}). A distributed sampler that "
            "pads its last batch does this; keep one row of each."
        )
    return space, codes


def parse_keys(space: KeySpace, keys: Sequence[str]) -> Codes:
    """Each spelling of a subject or a cell is parsed once, which saves seconds on the full set."""
    codes = np.empty(len(keys), space.dtype)
    subjects: dict[str, int] = {}
    cells: dict[str, int] = {}
    for row, key in enumerate(keys):
        subject, _, cell = key.partition("/")
        if not (cell and subject in subjects and cell in cells):
            try:
                subjects[subject], cells[cell] = divmod(space.parse(key), space.cells)
            except UsageError as error:
                raise DataError(
                    f"Key {row} is not a CCGR sequence. {error} For another dataset, name its "
                    "protocol when scoring, and give a Provenance with `dataset` when saving."
                ) from None
        codes[row] = subjects[subject] * space.cells + cells[cell]
    return codes
