"""Ingest, the size of a store, opening it, and memory over a long run."""

import subprocess
import sys
from collections.abc import Iterator

import numpy as np
import psutil
from torch.utils.data import DataLoader

from benchmarks.contender import CLIPS
from benchmarks.harness import judge, seconds
from benchmarks.inputs import Inputs
from benchmarks.stores import write_full_index
from ccgr_data import CCGR
from ccgr_data._runtime.cores import cores
from ccgr_data.ingest import ingest
from ccgr_data.store import Location


def ingesting(inputs: Inputs) -> None:
    tree, root = inputs.tree, inputs.scratch / "ingested"
    files = list(tree.glob("*/*/*/*"))
    size = sum(len(path.read_bytes()) for path in files)  # also warms the page cache
    taken = seconds(lambda: ingest([tree], Location(root)))
    print(f"    {len(files):,} files, {size / 1e6:,.0f} MB, in {taken:.1f} s on {cores()} cores")
    judge("ingest, MB of files a second for each core", size / 1e6 / taken / cores(), at_least=100)
    pickles = sum(path.stat().st_size for path in files if "sil" in path.name)
    stored = sum(path.stat().st_size for path in (root / "silhouette").iterdir())
    judge("silhouette pickles / store", pickles / stored, at_least=13)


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
