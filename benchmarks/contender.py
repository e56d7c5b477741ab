"""Timing this checkout's loader, or another's in a process of its own.

Only the public interface is used here, so that the same code times an earlier release.
"""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.harness import Trial, forever, wall_and_cpu
from ccgr_data import CCGR

CLIPS: dict[str, Any] = {"frames": 30, "crop": True}
HERE = Path(__file__).parents[1]

_START = """
import errno, os, sys, time
checkout, here, delay = sys.argv[1:]
def slowed(read):
    def as_on_a_network(*arguments):
        if any(arguments[3:]):  # RWF_NOWAIT
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        time.sleep(float(delay))
        return read(*arguments)
    return as_on_a_network
if float(delay):
    os.pread, os.preadv = slowed(os.pread), slowed(os.preadv)
    os.RWF_NOWAIT = 8  # without it, as in conda, reads would go around os.preadv
sys.path.insert(0, checkout)
import ccgr_data
sys.path[0] = here
from benchmarks.contender import serve
serve()
"""


class Job(NamedTuple):
    """`count` batches of 128 x 30 frames, after `warm` untimed ones."""

    root: str
    count: int
    warm: int = 10
    shuffled_pass: bool = False
    floats: bool = False
    threads: int | None = None
    cache: str | bool = False


class Contender:
    """This checkout, measured in this process."""

    def measure(self, job: Job) -> tuple[float, float]:
        """Seconds a batch, by the clock and of CPU."""
        ds = _open(job.root, job.cache)
        options = {"threads": job.threads, "dtype": torch.float32 if job.floats else None}
        if job.shuffled_pass:
            return wall_and_cpu(lambda: forever(ds.batches(128, **options)), job.count, job.warm)
        return wall_and_cpu(lambda: ds.identity_batches(8, 16, **options), job.count, job.warm)

    def trial(self, job: Job) -> Trial:
        return lambda: self.measure(job)[0]


class Checkout(Contender):
    """Any checkout, with `delay` seconds added to each of its reads of a local file."""

    def __init__(self, folder: Path, delay: float = 0) -> None:
        line = [sys.executable, "-c", _START, folder.resolve(), HERE, str(delay)]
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


@cache
def _open(root: str, cache_folder: str | bool) -> CCGR:
    ds = CCGR(root, shuffle=True, cache=cache_folder, **CLIPS)
    ds.set_epoch(0)  # so that every release reads the same batches in every round
    return ds


def serve() -> None:
    for line in sys.stdin:
        print(json.dumps(Contender().measure(Job(*json.loads(line)))), flush=True)
