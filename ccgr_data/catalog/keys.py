"""Sequence keys (`"0001/BG/L1-090"`) and the integers, called codes, that stand for them.

Codes sort by subject, then walk, then view, which is also the order of a store. An index of
1.6 million sequences is then one int32 array instead of 1.6 million strings.
"""

import re
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ccgr_data.catalog.covariates import WALKS, walk
from ccgr_data.catalog.subjects import subject_id
from ccgr_data.catalog.views import VIEWS, view
from ccgr_data.errors import UsageError

Codes = NDArray[np.int32]
Ints = TypeVar("Ints", int, NDArray[Any])

#: The (walk, view) pairs of one subject.
CELLS = len(WALKS) * len(VIEWS)
_CELL_NAMES = [f"{walk.name}/{view.name}" for walk in WALKS for view in VIEWS]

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
    return f"{code // CELLS:04d}/{_CELL_NAMES[code % CELLS]}"


def parse_key(key: str) -> int:
    """The code for `"0601/BG-TC/L1-090"`, or for the download's `"601-BGCR1-90_3.avi"`."""
    parts = re.split(r"[/\\]", key)
    if len(parts) == 1:
        parts = key.split("-")
    if len(parts) != 3:
        raise UsageError(f"A key is subject/walk/view, like '0001/BG/L1-090'; got {key!r}.")
    return code_of(*parts)
