"""The README's chart and table, from the rows that the sections have recorded."""

import json

from benchmarks.inputs import Inputs
from benchmarks.races import RESULTS

# Readable on both a light and a dark page.
_TEXT, _BAR = "#7d8590", "#2f81f7"


def draw(inputs: Inputs) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    if not (path := inputs.kept / RESULTS).exists():
        print("not run: no section with a peer has been run")
        return
    results = json.loads(path.read_text())
    ratios = {title: row["peer"] / row["ours"] for title, row in results.items()}
    print("| work | ours, ms a batch | the peer at its best | ratio |\n|---|---|---|---|")
    for title, row in results.items():
        times = f"{1e3 * row['ours']:.1f} | {1e3 * row['peer']:.1f}"
        print(f"| {title} | {times} | {ratios[title]:.1f}x |")

    colours = dict.fromkeys(["text.color", "axes.labelcolor", "ytick.color"], _TEXT)
    with matplotlib.rc_context({**colours, "font.size": 10, "svg.hashsalt": "ccgr"}):
        figure = Figure(figsize=(7.5, 0.6 + 0.28 * len(ratios)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(list(ratios), list(ratios.values()), 0.7, color=_BAR)
        axes.bar_label(bars, fmt="%.1fx", padding=4)
        axes.axvline(1, color=_TEXT, linewidth=1, linestyle=":")
        axes.set(xticks=[], xlabel="Times as fast as the peer at its best (dotted line)")
        axes.invert_yaxis()
        axes.margins(x=0.1, y=0.02)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        figure.savefig(
            chart := inputs.kept / "speed.svg", transparent=True, metadata={"Date": None}
        )
    print(f"    Wrote {chart}")
