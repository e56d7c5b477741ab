"""Making the inputs, ingest, the size of a store, opening it, and memory over a long run."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from torch.utils.data import DataLoader

from benchmarks import peers
from benchmarks.contender import CLIPS, HERE
from benchmarks.harness import judge, judge_speed, race, seconds, show
from benchmarks.inputs import Inputs, run_ingest
from benchmarks.races import warm_up
from benchmarks.stores import write_full_index
from ccgr_data import CCGR
from ccgr_data._runtime.cores import cores


def prepare(inputs: Inputs) -> None:
    """Make the large inputs ahead of time, which is of use with --keep. Nothing is timed."""
    stores = {"dense": ["lz4", "zstd", "old-lz4"], "long": ["lz4"], "pose": ["lz4", "zstd"]}
    stores |= {"features": ["lz4"], "rgb": ["lz4"] * bool(inputs.videos), "mini": ["zstd"]}
    for shape, kinds in stores.items():
        for kind in kinds:
            print(f"    {inputs.store(shape, kind)}", flush=True)
    if inputs.with_peers:
        peers.memory_map(inputs, "dense")
        for kind in peers.MEMBERS:
            peers.shards(inputs, "dense", kind)
            peers.chunks(inputs, "dense", kind)


def ingesting(inputs: Inputs) -> None:
    """`ccgr ingest` with its default settings, start-up included."""

    def timed(checkout: Path, tree: Path) -> float:
        shutil.rmtree(root, ignore_errors=True)
        return seconds(partial(run_ingest, checkout, tree, root))

    def size(folder: Path, pattern: str) -> int:
        return sum(path.stat().st_size for path in folder.rglob(pattern))

    root, trees = inputs.scratch / "ingested", {"the tree": inputs.tree}
    if inputs.videos:
        trees["RGB arrays"] = inputs.scratch / "rgb-arrays"
        shutil.copytree(inputs.pickles("rgb") / "1", trees["RGB arrays"] / "1")
        shutil.copytree(inputs.pickles("rgb") / "2", trees["RGB arrays"] / "2")
    checkouts = {"release": inputs.release} if inputs.release else {}
    for label, tree in trees.items():
        warm_up(tree)
        print(f"    {label}: {size(tree, '*.pkl') / 1e6:,.0f} MB of pickles, on {cores()} cores")
        trials = {n: partial(timed, path, tree) for n, path in (checkouts | {"ours": HERE}).items()}
        show(times := race(trials, 3), "s", 1)
        judge_speed(times, "ours", "release", 1)
        name, tag = ("silhouette", "sil") if tree == inputs.tree else ("rgb", "rgb")
        smaller = size(tree, f"*{tag}*.pkl") / size(root / name, "*")
        show({f"{name} pickles / store": smaller}, "times the bytes", 1)


_OPEN = """
import re, sys, time
from pathlib import Path
from ccgr_data import CCGR
def megabytes(name):
    return int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) / 1e3
before, start = megabytes("VmRSS"), time.perf_counter()
CCGR(sys.argv[1], {filters})
print(time.perf_counter() - start, megabytes("VmHWM") - before)
"""


def opening(inputs: Inputs) -> None:
    scratch = inputs.scratch
    write_full_index(scratch / "full-index")
    for filters in ('covariates=["BG", "CL"]', 'split="all"', 'excluding="CL"', 'preset="B1"'):
        command = [sys.executable, "-c", _OPEN.format(filters=filters), scratch / "full-index"]
        runs = [subprocess.check_output(command, text=True).split() for _ in range(3)]
        taken, memory = np.median(np.array(runs, float), axis=0)
        judge(f"open 1,580,617 rows with {filters}, seconds", taken, at_most=0.5)
        judge(f"open 1,580,617 rows with {filters}, peak MB", memory, at_most=150)


def memory(inputs: Inputs) -> None:
    root = inputs.store("broad")
    batches = iter(DataLoader(CCGR(root, **CLIPS).identity_batches(8, 16), None, num_workers=2))

    def resident() -> Iterator[float]:
        """Of the parent and its workers, after each batch."""
        for _ in batches:
            yield sum(process.memory_info().rss for process in processes) / 1e6

    window = inputs.count(500)
    processes = [psutil.Process(), *(psutil.Process(worker.pid) for worker in batches._workers)]
    windows = np.median(np.fromiter(resident(), float, 10 * window).reshape(10, window), axis=1)
    print(
        f"    resident MB, median of each {window} batches:", *(f"{size:.0f}" for size in windows)
    )
    judge(
        f"memory change after {window} batches, %",
        100 * np.ptp(windows[1:]) / windows[1],
        at_most=5,
    )
