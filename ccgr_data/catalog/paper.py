"""The paper's Tables 5, 6 and 7: their rows, and the rank-1 figures that they print.

They are from Zou et al., "Cross-Covariate Gait Recognition: A Benchmark" (AAAI 2024).
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from ccgr_data._runtime.tables import Cell, Table, Total, Value
from ccgr_data.catalog.covariates import COVARIATES, WALKS
from ccgr_data.catalog.views import VIEWS

#: The breakdowns that are matrices, and their titles.
MATRICES = {
    "walk_pairs": "Rank-1 by covariate, over all pairs of different views",
    "view_pairs": "Rank-1 by view, NM2 against NM1",
}
#: The columns of the three tables.
MODELS = ("GaitBase", "DeepGaitV2", "ParsingGait")

#: Tables 5 and 6: each probe walk's rank-1 against NM1.
BY_PROBE = {
    "BK": (65.7, 75.3, 85.5),
    "BG": (64.9, 75.4, 86.1),
    "HVBG": (60.0, 72.3, 84.2),
    "BX": (61.5, 71.6, 83.0),
    "HVBX": (58.7, 69.7, 81.9),
    "TC": (64.1, 73.0, 83.4),
    "UB": (47.2, 60.5, 71.3),
    "CL": (40.4, 53.5, 66.8),
    "UTR": (60.3, 69.5, 80.9),
    "DTR": (60.5, 70.1, 80.2),
    "UTS": (54.9, 66.7, 78.0),
    "DTS": (54.0, 65.4, 76.7),
    "BM": (63.3, 71.4, 82.0),
    "CV": (70.0, 77.3, 86.1),
    "SF": (66.0, 73.2, 83.7),
    "FA": (47.2, 60.7, 74.1),
    "ST": (32.0, 45.0, 60.9),
    "NM1": (76.6, 83.5, 91.3),
    "NM2": (75.3, 82.3, 90.7),
    "CF": (64.9, 74.8, 83.9),
    "FD": (57.1, 68.1, 79.2),
    "MP": (24.0, 32.6, 39.4),
    "CL-UB": (25.2, 37.8, 46.9),
    "HVBX-BG": (52.1, 64.7, 78.3),
    "BG-TC": (58.1, 69.3, 81.3),
    "SF-CL": (36.1, 48.0, 62.8),
    "UTR-BX": (51.0, 62.0, 75.4),
    "DTR-BK": (55.1, 66.0, 77.4),
    "DTS-HVBX": (42.6, 56.1, 69.8),
    "UTS-BG": (46.8, 60.9, 74.5),
    "BM-CL": (35.2, 46.3, 61.8),
    "CV-HVBX": (61.0, 70.8, 82.0),
    "CL-CF": (39.2, 52.7, 65.6),
    "CL-UB-BG": (23.4, 36.1, 44.9),
    "BX-BG-CL": (35.1, 48.8, 60.7),
    "BG-TC-CL": (34.3, 48.5, 63.0),
    "SF-UB-BG": (36.4, 49.4, 62.5),
    "UTR-HVBX-CL": (31.8, 43.1, 55.3),
    "DTR-BK-BG": (49.2, 61.7, 74.9),
    "DTS-HVBX-CL": (26.4, 38.0, 49.1),
    "UTS-BG-CL": (25.1, 37.7, 52.5),
    "BM-CL-BG": (33.0, 44.8, 59.6),
    "CV-BX-BG": (58.8, 69.6, 80.8),
    "UB-BG-FA": (28.0, 41.0, 52.8),
    "CL-UB-BG-FA": (16.2, 27.6, 35.7),
    "BM-CL-BG-BX": (32.2, 43.5, 56.1),
    "BG-TC-CL-CV": (38.0, 51.2, 66.9),
    "DTR-BK-BG-CL": (32.2, 44.9, 56.9),
    "DTS-BX-CL-BG": (25.6, 37.3, 48.9),
    "SF-UB-BG-CL": (20.6, 31.8, 41.9),
    "BG-TC-CL-ST": (11.7, 18.4, 29.4),
    "UTS-UB-BG-CL": (15.8, 26.1, 36.4),
    "BG-TC-CL-CV-UB": (34.1, 35.9, 47.4),
    "UTR-BG-CL-BX-CV": (31.3, 45.2, 58.3),
}

#: Table 7: rank-1 of NM2 at each view against NM1.
BY_VIEW = {
    "L1-000": (80.1, 85.7, 90.6),
    "L1-022": (84.7, 89.5, 93.1),
    "L1-045": (83.7, 89.1, 93.9),
    "L1-067": (79.3, 85.7, 93.6),
    "L1-090": (75.7, 83.7, 93.2),
    "L1-112": (76.9, 84.6, 93.2),
    "L1-135": (81.6, 87.1, 93.7),
    "L1-157": (83.8, 88.6, 92.7),
    "L1-180": (77.4, 83.3, 89.9),
    "L2-000": (79.6, 85.2, 92.0),
    "L2-022": (85.0, 89.8, 93.6),
    "L2-045": (86.0, 90.9, 94.9),
    "L2-067": (82.7, 88.8, 95.0),
    "L2-090": (78.9, 86.4, 94.6),
    "L2-112": (79.1, 86.3, 94.5),
    "L2-135": (82.8, 88.5, 94.5),
    "L2-157": (84.1, 89.9, 93.7),
    "L2-180": (79.5, 85.3, 91.8),
    "L3-000": (74.8, 81.8, 90.6),
    "L3-022": (81.5, 86.7, 93.3),
    "L3-045": (83.9, 88.9, 95.0),
    "L3-067": (82.2, 88.4, 95.1),
    "L3-090": (63.6, 76.3, 92.0),
    "L3-112": (77.3, 84.5, 93.6),
    "L3-135": (81.2, 87.4, 93.9),
    "L3-157": (80.8, 86.3, 93.2),
    "L3-180": (75.9, 83.2, 91.3),
    "L4-000": (64.4, 74.8, 86.0),
    "L4-045": (78.7, 85.2, 92.7),
    "L4-090": (40.8, 60.9, 87.5),
    "L4-135": (73.2, 80.5, 90.6),
    "L4-180": (62.5, 74.0, 86.2),
    "overhead": (2.0, 8.4, 32.0),
}

_PARSING_NOTE = (
    "ParsingGait's column seems to be from the paper's run (67.2 easy), "
    "not from the authors' later correction (71.8)."
)
_MISPRINT_NOTE = "GaitBase's 34.1 on BG-TC-CL-CV-UB is as printed; its column's mean fits 24.1."


class PaperTable(NamedTuple):
    title: str
    breakdown: str  #: the member of a report that has its figures
    groups: dict[str, list[str]]  #: the names of its rows, in groups that each have an average
    published: Mapping[str, tuple[float, ...]]  #: each row's figures for `MODELS`
    notes: list[str]  #: on those figures


def paper_table(number: int, *, retrieval: bool) -> PaperTable:
    """Retrieval has a row for each covariate and not for each walk, and no published figures."""
    groups: dict[str, list[str]] = {}
    if number == 7:
        for view in VIEWS:
            groups.setdefault(f"L{view.layer}", []).append(view.name)
        title = "Table 7: views, rank-1" + ("" if retrieval else " of NM2 against NM1")
        return PaperTable(title, "by_view", groups, {} if retrieval else BY_VIEW, [_PARSING_NOTE])

    mixed = number == 6
    for covariate in (one for one in COVARIATES if (one.group == "mixed") == mixed):
        group = f"{len(covariate.factors)} factors" if mixed else covariate.group
        groups.setdefault(group, []).extend([covariate.name] if retrieval else covariate.walks)
    title = f"Table {number}: {'mixed' if mixed else 'single'} covariates, rank-1"
    if retrieval:
        return PaperTable(title, "by_covariate", groups, {}, [])
    notes = [_PARSING_NOTE, _MISPRINT_NOTE] if mixed else [_PARSING_NOTE]
    return PaperTable(f"{title} against NM1", "by_probe", groups, BY_PROBE, notes)


def layer_table(title: str, by_view: Mapping[str, float], by_layer: Mapping[str, float]) -> Table:
    """A row for each angle and a column for each layer, then `by_layer` or the views' means."""
    views = [view for view in VIEWS if view.name in by_view]
    layers = {view.layer: f"L{view.layer} ({view.pitch}°)" for view in views}
    cells = {(view.angle, view.layer): Value(by_view[view.name]) for view in views}
    angles = sorted({view.angle for view in views}, key=lambda a: 360 if a is None else a)
    rows: list[tuple[Cell, ...]] = [
        ("overhead" if angle is None else f"{angle:g}°", *(cells.get((angle, n)) for n in layers))
        for angle in angles
    ]
    means = [fmean(by_view[view.name] for view in views if view.layer == n) for n in layers]
    rows.append(Total(["all" if by_layer else "average", *map(Value, by_layer.values() or means)]))
    return Table(title, ["angle", *layers.values()], rows)


def matrix_rows(matrix: Mapping[str, Mapping[str, float]]) -> list[Sequence[object]]:
    """A header of galleries, then a row for each probe. None marks a pair that has no score."""
    present = set().union(*matrix.values())
    galleries = [one.name for records in (WALKS, VIEWS) for one in records if one.name in present]
    rows = ([probe, *map(row.get, galleries)] for probe, row in matrix.items())
    return [["probe", *galleries], *rows]
