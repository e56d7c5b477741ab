"""The paper's Table 4 study: how hard do covariates and views make recognition?

    python -m benchmarks.table4 ROOT --out FOLDER [options of ccgr train]

Trains and scores one model on each of the presets A, B1, B2, B3 and C, and writes table4.json
and table4.png. The same command resumes it, and torchrun spreads it over GPUs.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from ccgr_data import CCGRError, UsageError
from ccgr_data._runtime.extras import require
from ccgr_data._runtime.ranks import current_rank
from ccgr_data.cli import _app
from ccgr_data.training.devices import working_on

GROUPS = ("A", "B1", "B2", "B3", "C")
BARS = {"rank1_easy": "easy", "rank1_hard": "hard", "rank1": "retrieval"}


def study(root: str, out: Path, device: str | None, options: list[str]) -> None:
    figure = require("matplotlib.figure", "plot").Figure(figsize=(6, 3.6), layout="constrained")
    with working_on(device) as chosen:
        for group in GROUPS:
            fixed = [root, f"--preset={group}", f"--out={out / group}", f"--device={chosen}"]
            _app(["train"])(["train", *fixed, *options], standalone_mode=False)
    if current_rank().rank != 0:
        return
    if unscored := [group for group in GROUPS if not (out / group / "scores.json").exists()]:
        raise UsageError(f"No scores for {', '.join(unscored)}; the reason is given above.")
    scores = {group: json.loads((out / group / "scores.json").read_text()) for group in GROUPS}
    recipe = json.loads((out / "C" / "run.json").read_text())["recipe"]
    ranks = {
        group: {name: score[field] for field, name in BARS.items() if score.get(field) is not None}
        for group, score in scores.items()
    }
    synthetic = scores["C"]["synthetic"]
    result = {"recipe": recipe, "synthetic": synthetic, "rank1": ranks}
    (out / "table4.json").write_text(json.dumps(result, indent=2) + "\n")
    title = f"{recipe['model']} on {'synthetic ' if synthetic else ''}{recipe['modality']}"
    plot(figure.subplots(), ranks, title)
    figure.savefig(out / "table4.png", dpi=150)
    print(f"Rank-1 of {title}")
    for group, bars in ranks.items():
        print(f"{group:3}", ", ".join(f"{name} {value:.1f}" for name, value in bars.items()))


def plot(axes: Any, ranks: dict[str, dict[str, float]], title: str) -> None:
    """Rank-1 of each group, with a bar for each protocol that it was scored by."""
    shifts = {"easy": -0.2, "hard": 0.2, "retrieval": 0}
    for name, shift in shifts.items():
        bars = {x + shift: own[name] for x, own in enumerate(ranks.values()) if name in own}
        if bars:
            axes.bar_label(axes.bar(list(bars), list(bars.values()), 0.4, label=name), fmt="%.1f")
    axes.set_xticks(range(len(ranks)), list(ranks))
    axes.set(title=title, ylabel="Rank-1 (%)", ylim=(0, 105))
    axes.figure.legend(loc="outside lower center", ncols=3, frameon=False)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("root")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--device")
    given, options = parser.parse_known_args(arguments)
    try:
        study(given.root, given.out, given.device, options)
    except CCGRError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
