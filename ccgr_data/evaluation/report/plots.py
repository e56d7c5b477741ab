"""A report's plots: the walk x walk and view x view matrices, and the CMC curve."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ccgr_data._runtime.figures import new_figure
from ccgr_data.catalog.paper import MATRICES, matrix_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def heat_map(
    name: str, matrix: Mapping[str, Mapping[str, float]], caveats: Sequence[str]
) -> "Figure":
    """Probes go down the side and galleries along the bottom."""
    (_, *galleries), *rows = matrix_rows(matrix)
    figure = new_figure(max(7, 3 + 0.16 * len(galleries)), max(4, 2 + 0.16 * len(rows)))
    axes = figure.subplots()
    image = axes.imshow(np.array([row[1:] for row in rows], float), vmin=0, vmax=100)
    axes.set_xticks(range(len(galleries)), list(map(str, galleries)), rotation=90, fontsize=7)
    axes.set_yticks(range(len(rows)), list(matrix), fontsize=7)
    axes.set(xlabel="gallery", ylabel="probe")
    figure.suptitle(MATRICES[name])
    axes.set_title("\n".join(caveats), fontsize=8)
    figure.colorbar(image, label="rank-1 (%)", shrink=0.6)
    return figure


def cmc_curve(cmc: Sequence[float], caveats: Sequence[str]) -> "Figure":
    """The share of probes that find a true match by each rank."""
    figure = new_figure(5, 3.6)
    axes = figure.subplots()
    axes.plot(range(1, len(cmc) + 1), cmc, "k.-", markersize=4, linewidth=1, clip_on=False)
    ticks = [rank for rank in (1, 2, 5, 10, 20, 50, 100) if rank <= len(cmc)]
    axes.set(xscale="log", ylim=(0, 100), xlabel="rank", ylabel="probes matched (%)")
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.set_xticks([], minor=True)
    axes.grid(color="0.85")
    figure.suptitle("Cumulative match characteristic")
    axes.set_title("\n".join(caveats), fontsize=8)
    return figure
