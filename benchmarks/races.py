"""Setting up a race of loaders on local files, warm or cold, and recording its headline."""

import json
import math
import os
import time
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

from benchmarks.baseline import pickle_loader
from benchmarks.contender import Job
from benchmarks.harness import ROUNDS, Trial, best, judge_speed, per_item, race, show
from benchmarks.inputs import Inputs

RESULTS = "results.json"


def _files(folder: Path) -> Iterable[Path]:
    return filter(Path.is_file, folder.rglob("*"))


def warm_up(folder: Path) -> None:
    """Bring a folder into the page cache, or the first trial would pay for that."""
    buffer = bytearray(2**20)
    for path in _files(folder):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def warm_trial(folder: Path, trial: Trial) -> Trial:
    """The trial, each time after warming the folder: some systems drop idle pages in seconds."""

    def warming() -> float:
        warm_up(folder)
        return trial()

    return warming


def cold_trial(folder: Path, trial: Trial) -> Trial:
    """The trial, each time after the folder has been dropped from the page cache."""
    os.sync()  # pages that are not yet written cannot be dropped

    def dropping() -> float:
        time.sleep(0.2)  # for the reads that the last trial left under way
        for path in _files(folder):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return trial()

    return dropping


def our_trials(
    inputs: Inputs,
    shape: str,
    job: Job,
    kinds: Iterable[str] = ("lz4",),
    release: Iterable[str] = (),
    label: str = "",
    disk: str = "local",
) -> dict[str, Trial]:
    """The job on warm stores, for each of `Inputs.contenders`."""
    trials = {}
    for name, (contender, kind) in inputs.contenders(kinds, release, disk).items():
        root = inputs.store(shape, kind)
        trials[label + name] = warm_trial(root, contender.trial(job._replace(root=str(root))))
    return trials


def pickle_trials(
    inputs: Inputs,
    shape: str,
    counts: Iterable[int],
    batches: int,
    *,
    floats: bool = False,
    delay: float = 0,
    cold: bool = False,
) -> dict[str, Trial]:
    """The usual loader of pickles, with each of these counts of workers."""
    if not inputs.with_peers:
        return {}
    tree, trials = inputs.pickles(shape), {}
    for workers in counts:
        loader = partial(pickle_loader, tree, workers, floats, delay, rgb=shape == "rgb")
        loader()  # lists the tree, which is not timed
        trial = per_item(loader, batches, warm=0 if cold else 2 * workers + 2)
        name = f"{'float32: ' * floats}pickles, {workers} workers"
        trials[name] = (cold_trial if cold else warm_trial)(tree, trial)
    return trials


def run_race(
    inputs: Inputs, trials: Mapping[str, Trial], rounds: int = ROUNDS, budget: float = math.inf
) -> dict[str, float]:
    show(times := race(trials, 1 if inputs.size == "small" else rounds, budget))
    judge_against_others(inputs, times)
    return times


def judge_against_others(inputs: Inputs, times: Mapping[str, float]) -> None:
    """No row of ours should take over a tenth longer than in another checkout."""
    for other in inputs.others:
        for name in (name for name in times if "ours, " in name):
            judge_speed(times, name, name.replace("ours", other.name), 1 / 1.1)


def headline(
    inputs: Inputs, title: str, times: Mapping[str, float], ours: str, peer: str, target: float
) -> None:
    """Judge a row of the main table, and keep it for the chart."""
    judge_speed(times, ours, peer, target)
    if any(name.startswith(peer) for name in times):
        path, name = inputs.kept / RESULTS, peer.rpartition(": ")[2].partition(",")[0]
        results = json.loads(path.read_text()) if path.exists() else {}
        results[f"{title}, against {name}"] = {"ours": times[ours], "peer": best(times, peer)}
        path.write_text(json.dumps(results, indent=1))
