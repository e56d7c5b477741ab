"""Sequence keys (`"0001/BG/L1-090"`) and the integers, called codes, that stand for them.

Codes sort by subject, then walk, then view, which is also the order of a store. An index of
1.6 million sequences is then one int32 array instead of 1.6 million strings.
"""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ccgr_data.catalog.covariates import WALKS, walk
from ccgr_data.catalog.subjects import LAST_SUBJECT, subject_id
from ccgr_data.catalog.views import VIEWS, view
from ccgr_data.errors import UsageError

Codes = NDArray[np.int32]
Ints = TypeVar("Ints", int, NDArray[Any])

#: The (walk, view) pairs of one subject.
CELLS = len(WALKS) * len(VIEWS)
#: A key is `SUBJECT_NAMES[code // CELLS] + CELL_NAMES[code % CELLS]`.
SUBJECT_NAMES = [f"{subject:04d}" for subject in range(LAST_SUBJECT + 1)]
CELL_NAMES = [f"/{walk.name}/{view.name}" for walk in WALKS for view in VIEWS]

#: The sizes that the dataset's authors publish.
PUBLISHED_SEQUENCES = {"CCGR": 1_580_617, "CCGR-Mini": 47_884}


def pack(subject: Ints, walk_number: Ints, view_number: Ints) -> Ints:
    return (subject * len(WALKS) + walk_number) * len(VIEWS) + view_number


def unpack(code: Ints) -> tuple[Ints, Ints, Ints]:
    """(subject, walk number, view number) of one code or an array of them."""
    return code // CELLS, code // len(VIEWS) % len(WALKS), code % len(VIEWS)


def code_of(subject: object, walk_name: object, view_name: object) -> int:
    """The code for three names, ours or the download's."""
    return pack(subject_id(subject), walk(walk_name).number, view(view_name).number)


def format_key(code: int) -> str:
    return f"{code // CELLS:04d}{CELL_NAMES[code % CELLS]}"


def format_keys(codes: Codes) -> pa.Array:
    """`format_key` for an array, with no Python object for each key."""
    subjects, cells = np.divmod(codes, CELLS)
    parts = pa.array(SUBJECT_NAMES).take(subjects), pa.array(CELL_NAMES).take(cells)
    return pc.binary_join_element_wise(*parts, "")


def parse_key(key: str) -> int:
    """The code for `"0601/BG-TC/L1-090"`, or for the download's `"601-BGCR1-90_3.avi"`."""
    parts = re.split(r"[/\\]", key)
    if len(parts) == 1:
        parts = key.split("-")
    if len(parts) != 3:
        raise UsageError(f"A key is subject/walk/view, like '0001/BG/L1-090'; got {key!r}.")
    return code_of(*parts)


def parse_keys(keys: Sequence[str] | pa.Array | pa.ChunkedArray) -> Codes:
    """`parse_key` for many keys. Only those in another spelling than ours are parsed one by one."""
    texts = keys.cast(pa.string()) if hasattr(keys, "cast") else pa.array(keys, pa.string())
    subjects, cells = (
        pc.index_in(pc.utf8_slice_codeunits(texts, *span), pa.array(names)).fill_null(-1).to_numpy()
        for span, names in [((0, 4), SUBJECT_NAMES), ((4, 2**30), CELL_NAMES)]
    )
    codes: Codes = subjects * CELLS + cells
    others = np.flatnonzero((subjects < 1) | (cells < 0))
    codes[others] = [parse_key(str(key)) for key in texts.take(others).to_pylist()]
    return codes
