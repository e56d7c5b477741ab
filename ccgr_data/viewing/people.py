"""The paper's Figure 6: subjects by age group and gender."""

from typing import TYPE_CHECKING

import numpy as np

from ccgr_data._runtime.figures import new_figure
from ccgr_data.errors import UsageError
from ccgr_data.viewing.summary import Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Light, dark and hatched, so that they can be told apart in greyscale too.
_STYLES = {"female": ("#f4b860", ""), "male": ("#27598f", ""), "unknown": ("white", "////")}


def draw_people(summary: Summary) -> "Figure":
    """Bars for the selected subjects. Unknown ages and genders get bars only if there are any."""
    if not summary.ages:
        raise UsageError(f"Only CCGR's stores have ages and genders; got {summary.dataset}.")
    if summary.ages["unknown"] == summary.genders["unknown"] == summary.subjects:
        raise UsageError(
            f"{summary.root} has no age or gender for these subjects. "
            "Add a subject table with `ccgr ingest --to ROOT --demographics FILE`."
        )
    groups = [group for group, count in summary.ages.items() if count or group != "unknown"]
    genders = [gender for gender, count in summary.genders.items() if count]
    figure = new_figure(5.2, 3.2)
    axes = figure.add_subplot()
    width = 0.8 / len(genders)
    for number, gender in enumerate(genders):
        colour, hatch = _STYLES[gender]
        bars = axes.bar(
            np.arange(len(groups)) + (number + 0.5) * width - 0.4,
            [summary.genders_by_age[group][gender] for group in groups],
            width,
            label=f"{gender} ({summary.genders[gender]:,})",
            color=colour,
            hatch=hatch,
            edgecolor="black",
            linewidth=0.6,
        )
        axes.bar_label(bars, padding=1, fontsize=9)
    axes.set_xticks(range(len(groups)), groups)
    axes.set(xlabel="Age group (years)", ylabel="Subjects")
    axes.locator_params("y", integer=True)
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    if summary.synthetic:
        axes.set_title("Synthetic walkers, not CCGR data", fontsize=10)
    figure.legend(loc="outside upper center", ncols=len(genders), frameon=False)
    return figure
