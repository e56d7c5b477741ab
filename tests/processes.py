"""Running real processes and real ranks from tests."""

import os
import subprocess
import sys
from pathlib import Path

from tests import cudasim
from tests.servers import free_port

REPOSITORY = Path(__file__).parent.parent


def start(*arguments, env=None, interpreter=sys.executable, **options):
    """A child of a process with simulated GPUs has them too."""
    path = cudasim.environment()["PYTHONPATH"] if cudasim.is_active() else str(REPOSITORY)
    return subprocess.Popen(
        [interpreter, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def finish(process):
    """Wait for success, and return stdout."""
    out, err = process.communicate()
    assert process.returncode == 0, err
    return out


def python(*arguments, **options):
    return finish(start(*arguments, **options))


def start_ranks(count, *arguments):
    """One process a rank, with the variables that torchrun sets."""
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(count),
    }
    places = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
    return [start(*arguments, env=shared | place) for place in places]


def ranks(count, *arguments):
    """Wait for all ranks to succeed, and return each one's stdout."""
    return [finish(process) for process in start_ranks(count, *arguments)]


def torchrun(count, *arguments, **options):
    where = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", count, *where]
    return python(*launcher, *arguments, **options)
