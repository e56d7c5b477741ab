"""CCGR's keys, such as `"0001/BG/L1-090"`. Their codes are the same in every store and release."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ccgr_data.catalog.covariates import COVARIATES, WALKS, walk
from ccgr_data.catalog.subjects import LAST_SUBJECT, subject_id
from ccgr_data.catalog.views import VIEWS, view
from ccgr_data.errors import UsageError
from ccgr_data.keys import Codes, KeySpace, Texts

#: The sizes that the dataset's authors publish.
PUBLISHED_SEQUENCES = {"CCGR": 1_580_617, "CCGR-Mini": 47_884}

#: For each walk, the position of its covariate in `COVARIATES`.
COVARIATE_IDS = np.array([[c.name for c in COVARIATES].index(w.covariate) for w in WALKS], np.int64)


class Grid(KeySpace):
    """Every subject, walk and view, in catalog order. A subject's number is its ID."""

    def __init__(self) -> None:
        subjects: Sequence[str] = [f"{subject:04d}" for subject in range(LAST_SUBJECT + 1)]
        super().__init__(subjects, [walk.name for walk in WALKS], [view.name for view in VIEWS])

    def __reduce__(self) -> Any:
        return "GRID"

    def parse(self, key: str) -> int:
        """The code for `"0601/BG-TC/L1-090"`, or for the download's `"601-BGCR1-90_3.avi"`."""
        parts = re.split(r"[/\\]", key)
        if len(parts) == 1:
            parts = key.split("-")
        if len(parts) != 3:
            raise UsageError(f"A key is subject/walk/view, like '0001/BG/L1-090'; got {key!r}.")
        return code_of(*parts)

    def parse_all(self, keys: Texts) -> Codes:
        codes = super().parse_all(keys)
        subject_id(codes.min(initial=CELLS) // CELLS)  # refuses subject 0, which only fills a place
        return codes

    def ids(self, codes: Codes) -> Codes:
        return codes

    def runs(self, codes: Codes) -> Codes:
        subjects, walks, _ = self.unpack(codes)
        return subjects * len(COVARIATES) + COVARIATE_IDS[walks]

    def describe(self, code: int) -> dict[str, int | str]:
        subject, walk_number, view_number = self.unpack(code)
        return {
            "subject": subject,
            "covariate": WALKS[walk_number].covariate,
            "walk": WALKS[walk_number].name,
            "view": VIEWS[view_number].name,
        }


GRID = Grid()
#: The (walk, view) pairs of one subject.
CELLS = GRID.cells
pack, unpack = GRID.pack, GRID.unpack
format_key, format_keys = GRID.format, GRID.format_all
parse_key, parse_keys = GRID.parse, GRID.parse_all


def code_of(subject: object, walk_name: object, view_name: object) -> int:
    """The code for three names, ours or the download's."""
    return pack(subject_id(subject), walk(walk_name).number, view(view_name).number)
