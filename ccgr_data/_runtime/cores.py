"""This process's share of the machine's cores."""

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ccgr_data._runtime.ranks import started_by_slurm


def cores() -> int:
    """The cores that this process may keep busy, shared fairly with the machine's other ranks."""
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    tasks = _slurm_tasks()
    # SLURM may or may not have bound each task to its own cores, so only the totals are divided.
    totals = [int(os.environ.get("SLURM_CPUS_ON_NODE") or usable), *cpu_quotas(Path("/"))]
    for_task = min(usable, min(totals) // tasks)
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    # A launcher that starts one task for each rank counts the ranks of the whole node.
    return max(1, for_task // (math.ceil(ranks / tasks) if started_by_slurm() else ranks))


def cpu_quotas(root: Path) -> Iterator[int]:
    """The limit in cores of each control group around this process. Containers set these."""
    with suppress(FileNotFoundError):  # only Linux has them
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:  # version 2
                mount, names = "sys/fs/cgroup", ["cpu.max"]
            elif "cpu" in controllers.split(","):
                mount, names = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            own = Path(group.lstrip("/"))
            for folder in (root / mount / each for each in (own, *own.parents)):
                with suppress(OSError):  # a container sees only some of the levels
                    quota, period = " ".join((folder / name).read_text() for name in names).split()
                    if quota.isdigit():  # "max" and -1 mean no limit
                        yield math.ceil(int(quota) / int(period))


def _slurm_tasks() -> int:
    """How many tasks srun started on this node. It lists them for all nodes, like `4(x2),3`."""
    listed = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = [int(tasks) for tasks, nodes in listed for _ in range(int(nodes or 1))]
    node = int(os.environ.get("SLURM_NODEID") or 0)
    return by_node[node] if node < len(by_node) else 1
