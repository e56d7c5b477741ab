"""Loading silhouettes and poses from a local path, beside the peers and an earlier release."""

import shutil
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import peers
from benchmarks.contender import Job
from benchmarks.harness import Trial, drain, judge, judge_speed, per_item, seconds
from benchmarks.inputs import Inputs
from benchmarks.races import cold_trial, headline, our_trials, pickle_trials, run_race, warm_up
from ccgr_data._runtime.cores import cores
from ccgr_data.store import Location, Store

_MANY_CORES_SECONDS = 90
# Two runs of the same code differ by about this much.
_NO_SLOWER = 0.95


def _sequences(inputs: Inputs, shape: str) -> int:
    return Store(Location(inputs.store(shape))).contents("silhouette").sequences


def _whole_passes(loaders: dict[str, object], sequences: int) -> dict[str, Trial]:
    """Seconds for each 128 sequences. A first pass, which starts the workers, is not timed."""
    for loader in loaders.values():
        drain(loader)
    return {
        name: lambda loader=loader: seconds(partial(drain, loader)) * 128 / sequences
        for name, loader in loaders.items()
    }


def identity_batches(inputs: Inputs) -> None:
    job, workers = Job("", inputs.count(100)), range(cores() + 2)
    trials = our_trials(inputs, "dense", job, ("lz4", "zstd"), ["zstd"])
    trials |= our_trials(inputs, "dense", job._replace(threads=1), label="1 thread: ")
    trials |= our_trials(inputs, "dense", job._replace(floats=True), label="float32: ")
    trials |= pickle_trials(inputs, "dense", workers, inputs.count(40))
    trials |= pickle_trials(inputs, "dense", [0, cores()], inputs.count(25), floats=True)
    if inputs.with_peers:
        warm_up(folder := peers.memory_map(inputs, "dense"))
        trials["floor: a memory map"] = per_item(partial(peers.mapped, folder, cores()), job.count)
    times = run_race(inputs, trials, 3)
    headline(inputs, "Identity batches", times, "ours, lz4", "pickles", 3)
    headline(inputs, "On one thread", times, "1 thread: ours, lz4", "pickles, 0 workers", 1.8)
    headline(inputs, "As float32", times, "float32: ours, lz4", "float32: pickles", 4)


def long_sequences(inputs: Inputs) -> None:
    trials = our_trials(inputs, "long", Job("", inputs.count(100)))
    trials |= pickle_trials(inputs, "long", [0, cores(), cores() + 1], inputs.count(30))
    times = run_race(inputs, trials, 3)
    headline(inputs, "Sequences of 110 frames", times, "ours, lz4", "pickles", 3.5)


def gil(inputs: Inputs) -> None:
    """The time for which a batch holds the GIL, which is what limits many cores."""
    job = Job("", inputs.count(250), threads=1, gil=True)
    times = run_race(inputs, our_trials(inputs, "dense", job, release=["zstd"]), 3)
    judge("ms under the GIL a batch", 1e3 * times["ours, lz4"], at_most=1.2)


def shuffled_pass(inputs: Inputs) -> None:
    """The peers get each kind of member, uncompressed ones too, and the best counts."""
    loaders, sequences = {}, _sequences(inputs, "dense")
    for kind in peers.MEMBERS if inputs.with_peers else ():
        shards, chunks = peers.shards(inputs, "dense", kind), peers.chunks(inputs, "dense", kind)
        for workers in (0, cores()):
            name = f"{kind} members, {workers} workers"
            loaders[f"webdataset, {name}"] = peers.webdataset_loader(shards, kind, workers)
            loaders[f"LitData, {name}"] = peers.litdata_loader(chunks, kind, workers)
    job = Job("", -(-sequences // 128), warm=0, stream="pass")
    trials = _whole_passes(loaders, sequences) | our_trials(inputs, "dense", job, release=["zstd"])
    times = run_race(inputs, trials, 3)
    headline(inputs, "A shuffled pass", times, "ours, lz4", "LitData", 3)
    headline(inputs, "A shuffled pass", times, "ours, lz4", "webdataset", 3)


def _against_the_release(
    inputs: Inputs, shape: str, jobs: dict[str, Job], pairs: dict[str, str]
) -> None:
    """Ours on each kind of store must be no slower than the release on the kind paired with it."""
    trials = {}
    for label, job in jobs.items():
        trials |= our_trials(inputs, shape, job, pairs, set(pairs.values()), f"{label}: ")
    times = run_race(inputs, trials)
    for label in jobs:
        for kind, theirs in pairs.items():
            judge_speed(times, f"{label}: ours, {kind}", f"{label}: release, {theirs}", _NO_SLOWER)


def whole_sequences(inputs: Inputs) -> None:
    job = Job("", inputs.count(25), warm=6, frames=None)
    jobs = {stream: job._replace(stream=stream) for stream in ("pass", "samples", "indexing")}
    _against_the_release(inputs, "dense", jobs, {"lz4": "zstd"})


def old_stores(inputs: Inputs) -> None:
    """Stores that the release made."""
    jobs = {
        "identity": Job("", inputs.count(60)),
        "whole": Job("", inputs.count(20), warm=6, stream="pass", frames=None),
        "indexing": Job("", inputs.count(10), warm=1, stream="indexing"),
    }
    _against_the_release(inputs, "dense", jobs, {"zstd": "zstd", "old-lz4": "old-lz4"})


def poses(inputs: Inputs) -> None:
    job = Job("", inputs.count(100), modality="pose")
    jobs = {"identity": job, "whole": job._replace(stream="pass", frames=None)}
    _against_the_release(inputs, "pose", jobs, {"lz4": "zstd", "zstd": "zstd"})


def data_loader(inputs: Inputs) -> None:
    """Through a DataLoader's workers, whose batches cross shared memory."""
    job = Job("", inputs.count(80), warm=20, workers=2)
    jobs = {
        "identity": job,
        "clips": job._replace(stream="collate", count=inputs.count(60)),
        "whole": job._replace(stream="collate", frames=None, shape=(8, 4)),
    }
    _against_the_release(inputs, "dense", jobs, {"lz4": "zstd"})


def cold(inputs: Inputs) -> None:
    """The first batches after the files have been dropped from the page cache."""
    count, trials = inputs.count(40), {}
    for label, disk in {"": "local", "conda: ": "conda"}.items():
        for name, (contender, kind) in inputs.contenders(release=["zstd"], disk=disk).items():
            root = inputs.store("dense", kind)
            trials[label + name] = cold_trial(root, contender.trial(Job(str(root), count, warm=0)))
    trials |= pickle_trials(inputs, "dense", [0, cores(), 4 * cores()], count, cold=True)
    times = run_race(inputs, trials)
    headline(inputs, "From a cold page cache", times, "ours, lz4", "pickles", 4)


def slow_reads(inputs: Inputs) -> None:
    """A network filesystem's latency: each read of a file first sleeps for 2 ms."""
    job = Job("", inputs.count(40))
    trials = our_trials(inputs, "dense", job, release=["zstd"], disk="network")
    trials |= pickle_trials(inputs, "dense", [8], job.count, delay=0.002)
    times = run_race(inputs, trials, 3)
    judge_speed(times, "ours, lz4", "release", _NO_SLOWER)
    judge_speed(times, "ours, lz4", "pickles", 2)


def other_disks(inputs: Inputs) -> None:
    """Warm files of which the kernel, or conda's Python, cannot say that they are in memory."""
    job = Job("", inputs.count(100))
    trials = our_trials(inputs, "dense", job, release=["zstd"], label="conda: ", disk="conda")
    with TemporaryDirectory(dir="/dev/shm") as memory:
        for name, (contender, kind) in inputs.contenders(release=["zstd"]).items():
            if not (root := Path(memory, kind)).exists():
                shutil.copytree(inputs.store("dense", kind), root)
            trials[f"tmpfs: {name}"] = contender.trial(job._replace(root=str(root)))
        times = run_race(inputs, trials)
    for label in ("conda", "tmpfs"):
        judge_speed(times, f"{label}: ours, lz4", f"{label}: release", _NO_SLOWER)


def many_cores(inputs: Inputs) -> None:
    start, job = time.perf_counter(), Job("", inputs.count(300), warm=inputs.count(20))
    inputs.contenders()  # so that their processes start up while the store is made
    trials = our_trials(inputs, "broad", job)
    trials |= our_trials(inputs, "broad", job._replace(floats=True), label="float32: ")
    for threads in sorted({max(1, cores() * eighths // 8) for eighths in (2, 3, 6, 8)}):
        swept = job._replace(threads=threads)
        trials |= our_trials(inputs, "broad", swept, label=f"{threads} threads: ")
    workers = sorted({max(1, cores() // 2), max(1, cores() - 1)})
    trials |= pickle_trials(inputs, "broad", workers, inputs.count(150))
    trials |= pickle_trials(inputs, "broad", workers, inputs.count(90), floats=True)
    print(f"    {cores()} cores; set-up took {time.perf_counter() - start:.0f} s", flush=True)
    times = run_race(inputs, trials, 3, _MANY_CORES_SECONDS - (time.perf_counter() - start))
    judge_speed(times, "ours, lz4", "pickles", 2)
    judge_speed(times, "float32: ours, lz4", "float32: pickles", 4)
