"""How long a process holds the GIL, sampled from outside by py-spy."""

import signal
import subprocess
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

_SAMPLES_A_SECOND = 400


def seconds_under_the_gil(pid: int, work: Callable[[], object]) -> float:
    """For how long any thread of that process holds the GIL while `work` runs.

    The process must otherwise be idle. Leave py-spy a core, or it will miss samples.
    """
    with TemporaryDirectory() as folder:
        line = ["py-spy", "record", "--pid", str(pid), "--gil", "--idle", "--nonblocking"]
        line += ["--rate", str(_SAMPLES_A_SECOND), "--format", "raw", "--output", f"{folder}/out"]
        with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as spy:
            spy.stdout.readline()  # it says that it has begun
            work()
            spy.send_signal(signal.SIGINT)
            summary = spy.communicate()[0]
        stacks = Path(folder, "out").read_text().splitlines()
    # py-spy fails to read a stack that changes meanwhile, which only one that holds the GIL does.
    failed = int(summary.rpartition("Errors:")[2])
    return (sum(int(stack.rpartition(" ")[2]) for stack in stacks) + failed) / _SAMPLES_A_SECOND
