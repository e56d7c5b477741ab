import os

import pytest

from ccgr_data._runtime import cores as module
from ccgr_data._runtime.cores import cores, cpu_quotas

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, [3]),
        ("0::/a/b", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "400000 100000\n"}, [4]),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/x", V1 | {"cpu/cpu.cfs_quota_us": "200000\n"}, [2]),
        ("2:cpu:/", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, []),
    ],
)
def test_container_quotas(tmp_path, groups, files, quotas):
    assert list(cpu_quotas(tmp_path)) == []
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cpu_quotas(tmp_path)) == quotas


SRUN = {"SLURM_CPUS_ON_NODE": "32", "SLURM_STEP_TASKS_PER_NODE": "2(x2),4", "SLURM_NODEID": "2"}


@pytest.mark.parametrize(
    ("affinity", "quotas", "variables", "share"),
    [
        (64, [], {}, 64),
        (64, [8], {"LOCAL_WORLD_SIZE": "4"}, 2),
        (2, [], {"LOCAL_WORLD_SIZE": "4"}, 1),
        (64, [], SRUN, 8),
        (8, [], SRUN, 8),  # bound to its own cores already
        (64, [], SRUN | {"SLURM_NODEID": "1", "LOCAL_WORLD_SIZE": "4"}, 4),
        (8, [], SRUN | {"SLURM_LOCALID": "1", "LOCAL_WORLD_SIZE": "4"}, 8),  # a task for each rank
        (
            8,
            [],
            SRUN | {"SLURM_LOCALID": "1", "LOCAL_WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": ""},
            2,
        ),
        (64, [], {"SLURM_CPUS_ON_NODE": "32", "SLURM_TASKS_PER_NODE": "4"}, 32),  # with no srun
    ],
)
def test_ranks_share_the_cores(monkeypatch, affinity, quotas, variables, share):
    monkeypatch.setattr(os, "environ", dict(variables))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: affinity)
    monkeypatch.setattr(module, "cpu_quotas", lambda _: quotas)
    found = cores()
    monkeypatch.undo()
    assert found == share
