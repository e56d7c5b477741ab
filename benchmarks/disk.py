"""Loading from a local path, beside the peers and an earlier release."""

import os
import time
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.baseline import pickle_loader
from benchmarks.contender import Job
from benchmarks.harness import Trial, drain, judge, judge_speed, per_item, race, seconds, show
from benchmarks.inputs import Inputs
from ccgr_data._runtime.cores import cores
from ccgr_data.store import Location, Store

_MANY_CORES_SECONDS = 90


def _contenders(
    inputs: Inputs, shape: str, job: Job, label: str = "", delay: float = 0
) -> dict[str, Trial]:
    return {
        label + name: contender.trial(job._replace(root=str(inputs.store(shape, kind))))
        for name, (contender, kind) in inputs.contenders(delay=delay).items()
    }


def _pickles(
    tree: Path, counts: list[int], batches: int, *, floats: bool = False, delay: float = 0
) -> dict[str, Trial]:
    return {
        f"{'float32: ' * floats}pickles, {workers} workers": per_item(
            partial(pickle_loader, tree, workers, floats, delay), batches, warm=2 * workers + 2
        )
        for workers in counts
    }


def _whole_passes(loaders: dict[str, object], sequences: int) -> dict[str, Trial]:
    """Seconds for each 128 sequences. A first pass, which starts the workers, is not timed."""
    for loader in loaders.values():
        drain(loader)
    return {
        name: lambda loader=loader: seconds(partial(drain, loader)) * 128 / sequences
        for name, loader in loaders.items()
    }


def _warm(inputs: Inputs, shape: str) -> None:
    """Bring the pickles and stores into the page cache, or the first trial of each would pay."""
    stores = [inputs.store(shape, kind) for _, kind in inputs.contenders().values()]
    for folder in (inputs.pickles(shape), *stores):
        for path in filter(Path.is_file, folder.rglob("*")):
            path.read_bytes()


def identity_batches(inputs: Inputs) -> None:
    job, tree = Job("", inputs.count(100)), inputs.pickles("dense")
    _warm(inputs, "dense")
    workers = list(range(cores() + 2))
    trials = _contenders(inputs, "dense", job) | _pickles(tree, workers, inputs.count(50))
    trials |= _contenders(inputs, "dense", job._replace(floats=True), "float32: ")
    trials |= _pickles(tree, [0, cores()], inputs.count(30), floats=True)
    store = Store(Location(inputs.store("dense")))
    rows = np.random.default_rng(0).choice(store.rows("silhouette"), (20, 128))
    members = cycle([store.read("silhouette", batch) for batch in rows])
    trials["bare zstd"] = per_item(partial(peers.bare_zstd, members, cores()), job.count)
    show(times := race(trials, budget=110))
    judge_speed(times, "ours, zstd", "release", 1.25)
    judge_speed(times, "ours, zstd", "pickles", 1)
    judge_speed(times, "ours, lz4", "pickles", 2)


def shuffled_pass(inputs: Inputs) -> None:
    """The peers read the zstd members of each release. The targets are for the earlier one's."""
    loaders, kinds = {}, {kind for _, kind in inputs.contenders(codecs=["zstd"]).values()}
    for kind in sorted(kinds):
        store = Store(Location(root := inputs.store("dense", kind)))
        members = store.read("silhouette", store.rows("silhouette"))
        peers.write_litdata(list(map(bytes, members)), folder := inputs.scratch / f"litdata-{kind}")
        for workers in (0, cores(), cores() + 1):
            name = f"{kind} members, {workers} workers"
            loaders[f"webdataset, {name}"] = peers.webdataset_loader(root, workers)
            loaders[f"LitData, {name}"] = peers.litdata_loader(folder, workers)
    job = Job("", -(-len(members) // 128), warm=0, shuffled_pass=True)
    trials = _contenders(inputs, "dense", job) | _whole_passes(loaders, len(members))
    show(times := race(trials, budget=150))
    judge_speed(times, "ours, lz4", "webdataset, release", 2.5)
    judge_speed(times, "ours, lz4", "LitData, release", 2)


def cold(inputs: Inputs) -> None:
    """The first batches after the files have been dropped from the page cache."""

    def dropping(folder: Path, trial: Trial) -> float:
        time.sleep(0.2)  # for the reads that the last trial left under way
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return trial()

    count, tree, trials = inputs.count(40), inputs.pickles("dense"), {}
    for name, (contender, kind) in inputs.contenders().items():
        root = inputs.store("dense", kind)
        trials[name] = partial(dropping, root, contender.trial(Job(str(root), count, warm=0)))
    for workers in (0, cores(), 4 * cores()):
        trial = per_item(partial(pickle_loader, tree, workers, False), count, warm=0)
        trials[f"pickles, {workers} workers"] = partial(dropping, tree, trial)
    os.sync()  # pages that are not yet written cannot be dropped
    show(times := race(trials, budget=60))
    judge_speed(times, "ours, zstd", "release", 1.7)
    judge_speed(times, "ours, zstd", "pickles", 3)


def slow_reads(inputs: Inputs) -> None:
    """A network filesystem's latency: each read of a file first sleeps for 2 ms."""
    trials = _contenders(inputs, "dense", Job("", inputs.count(40)), delay=0.002)
    trials |= _pickles(inputs.pickles("dense"), [8], inputs.count(40), delay=0.002)
    show(times := race(trials, 3))
    judge("ms a batch with 2 ms added to each read", 1e3 * times["ours, zstd"], at_most=25)


def many_cores(inputs: Inputs) -> None:
    start, job = time.perf_counter(), Job("", inputs.count(150), warm=20)
    inputs.contenders()  # so that their processes start up while the stores are made
    tree, root = inputs.pickles("broad"), inputs.store("broad")
    _warm(inputs, "broad")
    sequences = Store(Location(root)).contents("silhouette").sequences
    one_pass = Job("", -(-sequences // 128), warm=0, shuffled_pass=True)
    trials = _contenders(inputs, "broad", job)
    trials |= _contenders(inputs, "broad", job._replace(floats=True), "float32: ")
    trials |= _contenders(inputs, "broad", one_pass, "pass: ")
    for codec in ("zstd", "lz4"):
        ours, _ = inputs.contenders()[f"ours, {codec}"]
        for threads in sorted({max(1, cores() * eighths // 8) for eighths in (3, 6, 8)}):
            swept = job._replace(root=str(inputs.store("broad", codec)), threads=threads)
            trials[f"{codec}, {threads} threads"] = ours.trial(swept)
    workers = sorted({max(1, cores() // 2), max(1, cores() - 1)})
    trials |= _pickles(tree, workers, job.count)
    trials |= _pickles(tree, workers, inputs.count(90), floats=True)
    loaders = {
        f"pass: webdataset, {count} workers": peers.webdataset_loader(root, count)
        for count in (workers[0], cores())
    }
    trials |= _whole_passes(loaders, sequences)
    print(f"    {cores()} cores; set-up took {time.perf_counter() - start:.0f} s", flush=True)
    show(times := race(trials, 3, budget=_MANY_CORES_SECONDS - (time.perf_counter() - start)))
    for name in ("ours, zstd", "ours, lz4"):
        judge_speed(times, name, "release", 2.5)
        judge_speed(times, name, "pickles", 1)
        judge_speed(times, f"pass: {name}", "pass: webdataset", 1)
        judge_speed(times, f"float32: {name}", "float32: pickles", 3)
