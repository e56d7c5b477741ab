"""How much of CCGR a store holds."""

from collections.abc import Iterable
from typing import Any

from ccgr_data.catalog.keys import CELLS, PUBLISHED_SEQUENCES
from ccgr_data.catalog.subjects import SUBJECTS


def grid_coverage(sequences: int, subjects: Iterable[int]) -> dict[str, Any]:
    percent = 100 * sequences
    return {
        "percent_of_grid": percent / (len(SUBJECTS) * CELLS),
        "percent_of_published": {name: percent / n for name, n in PUBLISHED_SEQUENCES.items()},
        "subjects_not_in_catalog": sorted(set(subjects) - {subject.id for subject in SUBJECTS}),
    }
