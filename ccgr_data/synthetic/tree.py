"""The synthetic walkers as files, laid out like the full download."""

import os
import pickle
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from ccgr_data.catalog import VIEWS, WALKS
from ccgr_data.synthetic.people import SUBJECTS, Walker, make_walker
from ccgr_data.synthetic.recording import Recording

#: Raise this whenever the output changes: stores made from it are kept under this number.
VERSION = 3

_FROM_EVERY_VIEW = ("NM1", "NM2", "BG", "CL")
_FEW_VIEWS = ("L1-090", "L2-135")
_MOST_THREADS = 2  # much of the work holds the GIL


def write_tree(
    folder: Path,
    seed: int = 0,
    *,
    subjects: Sequence[int] = SUBJECTS,
    rgb_views: Collection[str] = _FEW_VIEWS,
) -> None:
    """Write the walkers' pickles, `subjects.csv`, and the marker `SYNTHETIC.txt`.

    NM1, NM2, BG and CL are seen from all 33 views, and every other walk from two. Those four
    also have RGB, from `rgb_views`.
    """
    walkers = [make_walker(subject, seed) for subject in subjects]
    folder.mkdir(parents=True, exist_ok=True)
    # First, so that not even a half-written tree can pass for real data.
    (folder / "SYNTHETIC.txt").write_text(
        f"Synthetic walkers (version {VERSION}, seed {seed}), not CCGR data. "
        "Their ages and genders are made up.\n"
    )
    rows = "".join(f"{walker.subject},{walker.age},{walker.gender}\n" for walker in walkers)
    (folder / "subjects.csv").write_text(f"subject,age,gender\n{rows}")
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        list(pool.map(partial(_write_walker, folder, seed, rgb_views), walkers))


def _write_walker(folder: Path, seed: int, rgb_views: Collection[str], walker: Walker) -> None:
    for walk in WALKS:
        recording = Recording(walker, walk, seed)
        every_view = walk.name in _FROM_EVERY_VIEW
        for view in (view for view in VIEWS if every_view or view.name in _FEW_VIEWS):
            place = folder / str(walker.subject) / walk.folder / view.folder
            place.mkdir(parents=True, exist_ok=True)
            camera = view.folder.removesuffix(".avi")
            arrays = recording.sequence(view, rgb=every_view and view.name in rgb_views)
            for tag, values in arrays.items():
                name = f"{camera}{tag}-{walker.subject}-{walk.folder}.pkl"
                with (place / name).open("wb") as file:
                    pickle.dump(values, file, protocol=5)
