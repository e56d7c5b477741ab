"""Ranks, workers and epochs: the faults that other loaders shipped."""

import copy
import json
import os
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from ccgr_data import CCGR
from tests import processes
from tests.loading.checks import digests, keys
from tests.trees import TRAIN_KEYS


@pytest.mark.parametrize(("world_size", "workers"), [(1, 3), (2, 2), (4, 0), (7, 0)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_and_workers_share_the_selection(root, world_size, workers, shuffle):
    shares = [
        keys(DataLoader(ds, None, num_workers=workers))
        for rank in range(world_size)
        for ds in [CCGR(root, shuffle=shuffle, rank=rank, world_size=world_size)]
    ]
    seen = [key for share in shares for key in share]
    assert set(seen) == set(TRAIN_KEYS)
    if shuffle:  # 7 ranks is more than there are shards
        assert {len(share) for share in shares} == {-(-len(TRAIN_KEYS) // world_size)}
    else:
        assert len(seen) == len(TRAIN_KEYS)


@pytest.mark.parametrize("shuffle", [False, True])
def test_more_ranks_than_sequences(root, shuffle):
    streams = [CCGR(root, subjects=3, shuffle=shuffle, rank=r, world_size=5) for r in range(5)]
    counts = [1] * 5 if shuffle else [1, 1, 0, 0, 0]
    assert [len(list(ds)) for ds in streams] == counts
    assert [len(list(ds.batches(4))) for ds in streams] == counts
    assert [len(ds.batches(4)) for ds in streams] == counts


def epoch(root, number):
    ds = CCGR(root, frames=3, shuffle=True)
    ds.set_epoch(number)
    return digests(ds)


def test_epochs_differ_in_order_and_clips_and_are_not_seed_plus_epoch(root):
    first, second = epoch(root, 0), epoch(root, 1)
    assert [key for key, _ in first] != [key for key, _ in second]
    assert sorted(first) != sorted(second)
    assert digests(CCGR(root, frames=3, shuffle=True, seed=1)) != second


@pytest.mark.parametrize(
    ("context", "persistent"), [("fork", False), ("fork", True), ("spawn", True), ("spawn", False)]
)
def test_each_pass_differs_until_set_epoch_pins_it(root, context, persistent):
    ds = CCGR(root, frames=3, shuffle=True)
    loader = DataLoader(
        ds, None, num_workers=2, multiprocessing_context=context, persistent_workers=persistent
    )
    for number in range(2):
        torch.manual_seed(0)  # the loader's own seed is no help
        assert digests(loader) == epoch(root, number)
    ds.set_epoch(7)
    assert digests(loader) == digests(ds) == epoch(root, 7)


def test_passes_are_counted_across_loaders_of_any_size(root):
    ds = CCGR(root, frames=3, shuffle=True)
    for number, workers in enumerate([0, 3, 1, 0, 2]):
        torch.manual_seed(0)
        assert digests(DataLoader(ds, None, num_workers=workers)) == epoch(root, number)
    next(iter(DataLoader(ds, None, num_workers=2)))
    assert digests(DataLoader(copy.deepcopy(ds), None, num_workers=2)) == epoch(root, 6)
    assert digests(ds) == epoch(root, 6)


def test_a_worker_never_joins_a_finished_pass_whose_loader_had_the_same_seed(root):
    ds = CCGR(root, frames=3, shuffle=True)
    for number, workers in enumerate([1, 2, 1, 1, 1, 1, 2, 2]):
        torch.manual_seed(0)
        late = {"worker_init_fn": lambda worker, n=number: time.sleep(0.05 * (worker == (n > 1)))}
        assert digests(DataLoader(ds, None, num_workers=workers, **late)) == epoch(root, number)


def test_a_peek_on_one_rank_does_not_make_the_shares_overlap(root):
    first, second = (CCGR(root, shuffle=True, rank=rank, world_size=2) for rank in range(2))
    next(iter(first))
    assert set(keys(first) + keys(second)) == set(TRAIN_KEYS)
    assert keys(first) != keys(first)


def test_two_loaders_at_once_each_make_a_whole_pass(root):
    loader = DataLoader(CCGR(root, shuffle=True), None, num_workers=2)
    for samples in zip(*zip(loader, loader, strict=True), strict=True):
        assert sorted(keys(samples)) == sorted(TRAIN_KEYS)


def test_a_new_batch_stream_each_epoch_still_differs(root):
    ds = CCGR(root, shuffle=True)
    assert digests(ds.batches(8)) != digests(ds.batches(8))


RANKS = """
import json, os, sys
import torch.distributed as dist
from torch.utils.data import DataLoader
from ccgr_data import CCGR

if __name__ == "__main__":
    ds, everything = CCGR(sys.argv[1]), CCGR(sys.argv[1], world_size=1)
    from_variables = [sample["key"] for sample in ds]
    dist.init_process_group("gloo")
    del os.environ["RANK"], os.environ["WORLD_SIZE"]  # only the process group knows now
    loader = DataLoader(ds, None, num_workers=1, multiprocessing_context="spawn")
    print(json.dumps([from_variables, [sample["key"] for sample in loader], len(list(everything))]))
    dist.destroy_process_group()
"""


def test_ranks_are_found_by_gloo_processes_and_their_spawned_workers(root, tmp_path):
    (tmp_path / "job.py").write_text(RANKS)
    first, second = map(json.loads, processes.ranks(2, tmp_path / "job.py", root))
    assert first[0] + second[0] == first[1] + second[1] == TRAIN_KEYS
    assert first[2] == second[2] == len(TRAIN_KEYS)


def test_ranks_forked_from_one_dataset_count_their_own_epochs(root):
    ds = CCGR(root, frames=3, shuffle=True)
    context = torch.multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    for _ in range(2):
        rank = context.Process(
            target=lambda: results.put(digests(DataLoader(ds, None, num_workers=1)))
        )
        rank.start()
        rank.join()
        assert results.get() == epoch(root, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="looks in /dev/shm")
def test_a_killed_job_leaves_nothing_in_shared_memory(root):
    script = f"""
from torch.utils.data import DataLoader
from ccgr_data import CCGR
batches = iter(DataLoader(CCGR({str(root)!r}).batches(4), None, num_workers=2))
kept = list(zip(range(99), batches))
print(flush=True)
input()
"""
    job = processes.start("-c", script, stdin=-1, start_new_session=True)
    job.stdout.readline()
    mapped = Path(f"/proc/{job.pid}/maps").read_text().splitlines()
    names = [line.split()[5] for line in mapped if "/dev/shm/" in line]
    os.killpg(job.pid, 9)
    job.communicate()
    assert names
    assert not any(Path(name).exists() for name in names)
