"""Timing this checkout's loader, or another's in a process of its own.

Only the public interface is used here, so that the same code times an earlier release.
"""

import json
import subprocess
import sys
from collections.abc import Iterable
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks.gil import share_under_the_gil
from benchmarks.harness import Trial, forever, wall_and_cpu
from ccgr_data import CCGR, collate

CLIPS: dict[str, Any] = {"frames": 30, "crop": True}
HERE = Path(__file__).parents[1]

_START = """
import errno, os, sys, time
checkout, here, disk = sys.argv[1:]
def slowed(read):
    def as_on_a_network(*arguments):
        if any(arguments[3:]):  # RWF_NOWAIT
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        time.sleep(0.002)
        return read(*arguments)
    return as_on_a_network
if disk == "network":
    os.pread, os.preadv = slowed(os.pread), slowed(os.preadv)
    os.RWF_NOWAIT = 8
if disk == "conda":
    vars(os).pop("RWF_NOWAIT", None)
sys.path.insert(0, checkout)
import ccgr_data
sys.path[0] = here
from benchmarks.contender import serve
serve()
"""


class Job(NamedTuple):
    """`count` batches, after `warm` untimed ones. By default each is 8 x 16 clips of 30 frames."""

    root: str
    count: int
    warm: int = 10
    #: "identity", "pass", "samples", "indexing" or "collate".
    stream: str = "identity"
    modality: str = "silhouette"
    frames: int | None = 30
    shape: tuple[int, int] = (8, 16)
    floats: bool = False
    threads: int | None = None
    workers: int = 0
    cache: str | bool = False
    #: Count only the time for which the GIL is held.
    gil: bool = False


def _batches(job: Job) -> Iterable[Any]:
    ds, size = _open(job.root, job.modality, job.frames, job.cache), job.shape[0] * job.shape[1]
    options = {"threads": job.threads, "dtype": torch.float32 if job.floats else None}
    match job.stream:
        case "identity":
            stream = ds.identity_batches(*job.shape, **options)
            return DataLoader(stream, None, num_workers=job.workers) if job.workers else stream
        case "pass":
            return forever(ds.batches(size, **options))
        case "collate":
            return forever(DataLoader(ds, size, collate_fn=collate, num_workers=job.workers))
        case "samples":
            samples = forever(ds)
        case _:
            samples = map(ds.__getitem__, cycle(np.random.default_rng(0).permutation(len(ds))))
    return zip(*[samples] * size, strict=False)


@cache
def _open(root: str, modality: str, frames: int | None, cache_folder: str | bool) -> CCGR:
    ds = CCGR(root, modality=modality, frames=frames, crop=True, shuffle=True, cache=cache_folder)
    ds.set_epoch(0)  # so that every release reads the same batches in every round
    return ds


class Contender:
    """This checkout, measured in this process."""

    def measure(self, job: Job) -> tuple[float, float]:
        """Seconds a batch, by the clock and of CPU."""
        _open(job.root, job.modality, job.frames, job.cache)
        if not job.gil:
            return wall_and_cpu(lambda: _batches(job), job.count, job.warm)
        times = []
        share = share_under_the_gil(lambda: times.extend(self.measure(job._replace(gil=False))))
        return share * times[0], share * times[1]

    def trial(self, job: Job) -> Trial:
        return lambda: self.measure(job)[0]


class Checkout(Contender):
    """Any checkout, in a process of its own.

    With the `disk` "network", each read of a file first sleeps for 2 ms. With "conda", Python
    cannot ask whether a read would wait, as in conda's builds.
    """

    def __init__(self, folder: Path, disk: str = "local") -> None:
        line = [sys.executable, "-c", _START, folder.resolve(), HERE, disk]
        self._process = subprocess.Popen(
            line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def measure(self, job: Job) -> tuple[float, float]:
        print(json.dumps(job), file=self._process.stdin, flush=True)
        return tuple(json.loads(self._process.stdout.readline()))

    def close(self) -> None:
        # Closing its input would not end it: forked workers have copies of that pipe.
        self._process.terminate()
        self._process.communicate()


def serve() -> None:
    for line in sys.stdin:
        print(json.dumps(Contender().measure(Job(*json.loads(line)))), flush=True)
