"""The walk x walk and view x view matrices, as rows for CSV and as pictures."""

from collections.abc import Mapping
from io import BytesIO
from typing import Any

import numpy as np

from ccgr_data._runtime.extras import require
from ccgr_data.catalog import VIEWS, WALKS

_ORDER = [*(walk.name for walk in WALKS), *(view.name for view in VIEWS)]
_TITLES = {
    "walk_pairs": "Rank-1 by covariate, over all pairs of different views",
    "view_pairs": "Rank-1 by view, NM2 against NM1",
}


def as_rows(matrix: Mapping[str, Mapping[str, float]]) -> list[list[Any]]:
    """A header of galleries, then a row for each probe. None marks a pair that has no score."""
    galleries = sorted(set().union(*matrix.values()), key=_ORDER.index)
    rows = [[probe, *map(row.get, galleries)] for probe, row in matrix.items()]
    return [["probe", *galleries], *rows]


def heat_map(name: str, matrix: Mapping[str, Mapping[str, float]], *, synthetic: bool) -> bytes:
    """A PNG with probes down the side and galleries along the bottom."""
    (_, *galleries), *rows = as_rows(matrix)
    size = [max(7, 3 + 0.16 * len(galleries)), max(4, 2 + 0.16 * len(rows))]
    # A bare Figure needs no display, and leaves the user's pyplot state alone.
    figure = require("matplotlib.figure", "plot").Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(np.array([row[1:] for row in rows], float), vmin=0, vmax=100)
    axes.set_xticks(range(len(galleries)), galleries, rotation=90, fontsize=7)
    axes.set_yticks(range(len(rows)), list(matrix), fontsize=7)
    axes.set(xlabel="gallery", ylabel="probe")
    figure.suptitle(_TITLES[name] + (" (synthetic data)" if synthetic else ""))
    figure.colorbar(image, label="rank-1 (%)", shrink=0.6)
    picture = BytesIO()
    figure.savefig(picture, format="png", dpi=120)
    return picture.getvalue()
