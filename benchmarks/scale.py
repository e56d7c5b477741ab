"""Synthetic trees of GREW's and OU-MVLP's shapes: ingest, opening, and identity batches.

    python -m benchmarks.scale [grew] [ou-mvlp] [--share 0.25] [--keep FOLDER]

The files are hard links to the pickles of a few hundred synthetic walks, so all of a tree is in
memory. Each store takes about 4 GB.
"""

import argparse
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from torch.utils.data import DataLoader

from benchmarks.baseline import IdentitySampler, Pickles, collate
from benchmarks.contender import CLIPS, HERE
from benchmarks.harness import judge, judge_speed, per_item, race, seconds, show
from benchmarks.inputs import run_ingest
from benchmarks.races import warm_trial
from ccgr_data import CCGR, GaitDataset
from ccgr_data._runtime.cores import cores
from ccgr_data.datasets import DATASETS

#: Frames in a sequence. GREW's are longer, which would favour us, as we decode 30 of any length.
FRAMES = {"grew": 60, "ou-mvlp": 25}
_WALKS = 256
_OPEN = """
import sys, time
from ccgr_data import GaitDataset
start = time.perf_counter()
GaitDataset(sys.argv[1], frames=30)
print(time.perf_counter() - start)
"""


def keys_of(dataset: str, share: float) -> Iterator[str]:
    partition, random = DATASETS[dataset].partition, np.random.default_rng(0)
    train, test = (some[: round(share * len(some))] for some in (partition.train, partition.test))
    if dataset == "ou-mvlp":
        views = [f"{angle:03d}" for angle in (*range(0, 91, 15), *range(180, 271, 15))]
        yield from (
            f"{s}/{c}/{view}" for s in (*train, *test) for c in ("00", "01") for view in views
        )
        return
    folders = [f"{subject}/00" for subject in train for _ in range(random.integers(4, 7))]
    folders += [f"{subject}/{c}" for subject in test if subject != "probe" for c in ("01", "02")]
    folders += ["probe/03"] * 2 * len(test)
    yield from (f"{folder}/{number:08x}" for number, folder in enumerate(folders))


def write_tree(dataset: str, share: float, folder: Path) -> int:
    """Returns the number of sequences."""
    (originals := folder.with_suffix(".walks")).mkdir(parents=True, exist_ok=True)
    demo = CCGR("demo://", split="all")
    for number in range(_WALKS):
        frames = np.resize(demo[number]["silhouette"].numpy(), (FRAMES[dataset], 64, 64))
        (originals / str(number)).write_bytes(pickle.dumps(frames))
    keys = list(keys_of(dataset, share))
    if not (folder / "SYNTHETIC.txt").exists():
        shutil.rmtree(folder, ignore_errors=True)
        for number, key in enumerate(keys):
            (folder / key).mkdir(parents=True)
            os.link(originals / str(number % _WALKS), folder / key / f"{key.split('/')[2]}.pkl")
        (folder / "SYNTHETIC.txt").touch()
    return len(keys)


def ingesting(dataset: str, share: float, folder: Path) -> float:
    """Seconds a sequence."""
    count = write_tree(dataset, share, folder / "tree")
    shutil.rmtree(folder / "store", ignore_errors=True)
    taken = seconds(
        partial(run_ingest, HERE, folder / "tree", folder / "store", "--dataset", dataset)
    )
    shards = len(list(folder.glob("store/silhouette/*.tar")))
    print(f"    {count:,} sequences in {shards:,} shards took {taken:.1f} s", flush=True)
    return taken / count


def loading(dataset: str, folder: Path) -> None:
    line = [sys.executable, "-c", _OPEN, folder / "store"]
    opening = statistics.median(float(subprocess.check_output(line, cwd=HERE)) for _ in range(3))
    judge(f"{dataset}, seconds to open", opening, at_most=0.5)

    ds, shape = GaitDataset(folder / "store", **CLIPS), DATASETS[dataset].schedule["batch"]
    keys = ds.table["key"].to_pylist()
    paths = [folder / "tree" / key / f"{key.split('/')[2]}.pkl" for key in keys]
    pickles = Pickles(paths, ds.table["label"].to_pylist())
    trials = {
        "ours": warm_trial(folder / "store", per_item(lambda: ds.identity_batches(*shape), 200))
    }
    for workers in (0, cores()):
        loader = DataLoader(
            pickles,
            batch_sampler=IdentitySampler(pickles.labels, *shape),
            collate_fn=partial(collate, floats=False),
            num_workers=workers,
        )
        trials[f"pickles, {workers} workers"] = per_item(loader.__iter__, 100)
    show(times := race(trials, 3))
    judge_speed(times, "ours", "pickles", 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", default=list(FRAMES))
    parser.add_argument("--share", type=float, default=1, help="Of the real number of subjects.")
    parser.add_argument("--keep", type=Path, help="Keep the trees here.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for dataset in given.datasets:
            print(f"\n== {dataset} (synthetic)", flush=True)
            folder = (given.keep or Path(scratch)).resolve() / dataset
            small, whole = (
                ingesting(dataset, share, folder / str(share))
                for share in (given.share / 4, given.share)
            )
            judge(f"{dataset}, time a sequence at 4 times the size", whole / small, at_most=1.2)
            loading(dataset, folder / str(given.share))


if __name__ == "__main__":
    main()
