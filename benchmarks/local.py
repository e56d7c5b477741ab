"""Ingest, store size and loading from disk, beside their peers."""

import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader

from benchmarks import peers
from benchmarks.baseline import pickle_loader
from benchmarks.harness import bare_zstd, best, drain, judge, per_item, race, seconds, show
from benchmarks.stores import write_full_index
from ccgr_data import CCGR
from ccgr_data._runtime.cores import cores
from ccgr_data.ingest import ingest
from ccgr_data.store import Location, Store

CLIPS: dict[str, Any] = {"frames": 30, "crop": True}


def ingesting(tree: Path, root: Path) -> None:
    files = list(tree.glob("*/*/*/*.pkl"))
    size = sum(len(path.read_bytes()) for path in files)  # also warms the page cache
    taken = seconds(lambda: ingest([tree], Location(root)))
    print(f"    {len(files):,} pickles, {size / 1e6:,.0f} MB, in {taken:.1f} s on {cores()} cores")
    judge(
        "ingest, MB of pickles a second for each core", size / 1e6 / taken / cores(), at_least=100
    )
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


def opening(scratch: Path) -> None:
    write_full_index(scratch / "full-index")
    for filters in ('covariates=["BG", "CL"]', 'split="all"', 'excluding="CL"', 'preset="B1"'):
        command = [sys.executable, "-c", _OPEN.format(filters=filters), scratch / "full-index"]
        runs = [subprocess.check_output(command, text=True).split() for _ in range(3)]
        taken, memory = np.median(np.array(runs, float), axis=0)
        judge(f"open 1,580,617 rows with {filters}, seconds", taken, at_most=0.5)
        judge(f"open 1,580,617 rows with {filters}, peak MB", memory, at_most=150)


def shuffled_pass(root: Path, scratch: Path) -> None:
    store = Store(Location(root))
    members = store.read("silhouette", store.rows("silhouette"))
    peers.write_litdata(list(map(bytes, members)), scratch / "litdata")
    loaders: dict[str, Iterable[Any]] = {
        "ours": CCGR(root, split="all", shuffle=True, **CLIPS).batches(128)
    }
    for workers in range(cores() + 2):
        loaders[f"webdataset, {workers} workers"] = peers.webdataset_loader(root, workers)
        loaders[f"LitData, {workers} workers"] = peers.litdata_loader(scratch / "litdata", workers)
    times = race({name: partial(seconds, partial(drain, one)) for name, one in loaders.items()})
    show({name: len(members) / taken for name, taken in times.items()}, "sequences a second", 1)
    judge("shuffled pass / webdataset", best(times, "webdataset") / times["ours"], at_least=2.5)
    judge("shuffled pass / LitData", best(times, "LitData") / times["ours"], at_least=2)


def identity_batches(tree: Path, root: Path) -> None:
    ds, store = CCGR(root, **CLIPS), Store(Location(root))
    rows, places = (
        store.rows("silhouette"),
        {k: n for n, k in enumerate(ds.table["key"].to_pylist())},
    )
    keys = [batch["key"] for batch in islice(ds.identity_batches(8, 16), 110)]
    members = [store.read("silhouette", rows[[places[key] for key in own]]) for own in keys]
    trials = {
        "ours, float32": per_item(lambda: ds.identity_batches(8, 16, dtype=torch.float32), 100)
    }
    for threads in (1, cores()):
        ours = partial(ds.identity_batches, 8, 16, threads=threads)
        trials[f"ours, uint8, {threads} threads"] = per_item(ours, 100)
        floor = partial(bare_zstd, cycle(members), threads)
        trials[f"bare zstd, {threads} threads"] = per_item(floor, 100)
    for kind in ("float32", "uint8"):
        for workers in (0, 2):
            pickles = partial(pickle_loader, tree, workers, kind == "float32")
            trials[f"pickles, {kind}, {workers} workers"] = per_item(pickles, 40)
    times = race(trials)
    show(times)
    judge("float32 / pickles", best(times, "pickles, float32") / times["ours, float32"], at_least=5)
    print(
        f"       uint8 / pickles: {best(times, 'pickles, uint8') / best(times, 'ours, uint8'):.2f}"
    )
    for threads in (1, cores()):
        ratio = times[f"ours, uint8, {threads} threads"] / times[f"bare zstd, {threads} threads"]
        judge(f"uint8 time / bare zstd, {threads} threads", ratio, at_most=1.25)

    shards, files = list((root / "silhouette").glob("*.tar")), list(tree.glob("*/*/*/*sil*.pkl"))
    cold = {
        "cold: ours, float32": (shards, partial(ds.identity_batches, 8, 16, dtype=torch.float32))
    }
    cold |= {
        f"cold: pickles, {n} workers": (files, partial(pickle_loader, tree, n)) for n in (0, 2)
    }
    show(race({name: partial(_cold, *case) for name, case in cold.items()}, 3))


def _cold(files: list[Path], make: Any) -> float:
    """Seconds a batch, dropping the files from the page cache before every five."""
    os.sync()
    total = 0.0
    for _ in range(4):
        stream = make()
        for path in files:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        total += seconds(partial(drain, stream, 5))
    return total / 20


def memory(root: Path) -> None:
    batches = iter(DataLoader(CCGR(root, **CLIPS).identity_batches(8, 16), None, num_workers=2))

    def resident() -> Iterator[float]:
        """Of the parent and its workers, after each batch."""
        for _ in batches:
            yield sum(process.memory_info().rss for process in processes) / 1e6

    processes = [psutil.Process(), *(psutil.Process(worker.pid) for worker in batches._workers)]
    windows = np.median(np.fromiter(resident(), float, 5000).reshape(10, 500), axis=1)
    print("    resident MB, median of each 500 batches:", *(f"{size:.0f}" for size in windows))
    judge("memory change after 500 batches, %", 100 * np.ptp(windows[1:]) / windows[1], at_most=5)
