"""Members so large that only the picked frames are read: RGB arrays and a network's features."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count

import numpy as np

from benchmarks.contender import Job
from benchmarks.harness import judge, per_item
from benchmarks.inputs import Inputs
from benchmarks.races import cold_trial, headline, our_trials, pickle_trials, run_race
from benchmarks.stores import FEATURES
from ccgr_data._runtime.cores import cores
from ccgr_data._runtime.threads import read_ahead
from ccgr_data.store import Location, Store


def rgb_arrays(inputs: Inputs) -> None:
    """Batches of 32 x 30 frames of 256 x 128, warm and then cold."""
    if inputs.videos is None:
        print("not run: the arrays are made from the AVI files in --videos")
        return
    job = Job("", inputs.count(30), warm=8, modality="rgb", shape=(8, 4))
    trials = our_trials(inputs, "rgb", job)
    trials |= pickle_trials(inputs, "rgb", [0, cores()], inputs.count(8))
    times = run_race(inputs, trials, 3)
    headline(inputs, "RGB arrays", times, "ours, lz4", "pickles", 4)

    root, job = inputs.store("rgb"), job._replace(count=inputs.count(10), warm=0)
    trials = {
        f"cold: {name}": cold_trial(root, contender.trial(job._replace(root=str(root))))
        for name, (contender, _) in inputs.contenders().items()
    }
    trials |= pickle_trials(inputs, "rgb", [0, cores(), 2 * cores()], job.count, cold=True)
    times = run_race(inputs, trials, 3)
    headline(inputs, "RGB arrays, cold", times, "cold: ours, lz4", "pickles", 3)


def features(inputs: Inputs) -> None:
    """Batches of 8 x 30 frames of 512 x 384 float16, beside reading as many bytes and no more."""
    job = Job("", inputs.count(60), warm=10, modality="features", shape=(4, 2))
    trials, store = our_trials(inputs, "features", job), Store(Location(inputs.store("features")))
    frame_bytes, memory = 2 * FEATURES[0] * FEATURES[1], threading.local()

    with ExitStack() as stack:
        files = [
            (stack.enter_context((store.location.folder / shard.path).open("rb")), shard.size)
            for shard in store.shards["features"].values()
        ]

        def read(step: int) -> None:
            if not hasattr(memory, "batch"):
                memory.batch = np.empty((8, 30, frame_bytes), np.uint8)
            random = np.random.default_rng(step)
            for clip in memory.batch:
                file, size = files[random.integers(len(files))]
                numbers = random.choice(size // frame_bytes, 30, replace=size < 30 * frame_bytes)
                for frame, number in zip(clip, numbers.tolist(), strict=True):
                    os.preadv(file.fileno(), [frame], number * frame_bytes)

        def floor() -> Iterator[None]:
            return read_ahead(read, count(), cores(), cores())

        trials["floor: reading the bytes"] = per_item(floor, job.count, job.warm)
        times = run_race(inputs, trials)
    ratio = times["ours, lz4"] / times["floor: reading the bytes"]
    judge("features, our time / that of reading their bytes", ratio, at_most=1.5)
