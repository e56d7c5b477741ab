"""Checking what a user passes to `evaluate`: keys and a gallery."""

import os
from collections.abc import Iterable

import numpy as np

from ccgr_data.catalog.keys import CELLS, Codes, format_key, parse_key
from ccgr_data.catalog.selection import as_list
from ccgr_data.errors import DataError, UsageError
from ccgr_data.store.partition import read_partition

Gallery = str | os.PathLike[str] | Iterable[str]

METRICS = ("euclidean", "cosine")


def as_texts(values: object) -> list[str]:
    """Names as strings, also when they were saved as bytes."""
    return [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in as_list(values)]


def _parse(keys: Iterable[str]) -> Codes:
    texts = as_texts(keys)
    codes = np.empty(len(texts), np.int32)
    # Each spelling of a subject or a cell is parsed once, which saves seconds on the full test set.
    subjects: dict[str, int] = {}
    cells: dict[str, int] = {}
    for row, key in enumerate(texts):
        subject, _, cell = key.partition("/")
        if not (cell and subject in subjects and cell in cells):
            try:
                subjects[subject], cells[cell] = divmod(parse_key(key), CELLS)
            except UsageError as error:
                raise DataError(f"Key {row} is not a CCGR sequence. {error}") from None
        codes[row] = subjects[subject] * CELLS + cells[cell]
    return codes


def sequence_codes(keys: Iterable[str], count: int) -> Codes:
    """The codes of `count` rows, each of them a different sequence."""
    codes = _parse(keys)
    if len(codes) != count:
        raise DataError(
            f"Each embedding needs one key, but the lengths differ: "
            f"got {count:,} embeddings and {len(codes):,} keys."
        )
    if len(repeated := np.flatnonzero(np.bincount(codes) > 1)):
        first, second = np.flatnonzero(codes == repeated[0])[:2]
        raise DataError(
            f"Each sequence may appear once, but {len(repeated):,} key(s) are repeated, such as "
            f"{format_key(repeated[0])} (rows {first} and {second}). A distributed sampler that "
            "pads its last batch does this; keep one row of each."
        )
    return codes


def read_gallery(gallery: Gallery | None) -> tuple[Codes | None, list[int]]:
    """The gallery's codes, if there is one, and the test subjects, if a partition names them."""
    if gallery is None:
        return None, []
    if not isinstance(gallery, str | os.PathLike):
        return np.unique(_parse(gallery)), []
    partition = read_partition(gallery)
    return (_parse(partition.gallery) if partition.gallery else None), partition.test
