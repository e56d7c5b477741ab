"""A DataLoader worker fills its shared memory again, but never under a batch that is in use."""

import os
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from ccgr_data import CCGR, collate
from ccgr_data.loading import shared_memory
from tests.loading.checks import digests

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux reuses the memory")


def file_of(tensor):
    return os.fstat(tensor.untyped_storage()._get_shared_fd()).st_ino


@pytest.fixture(params=sorted(torch.multiprocessing.get_all_sharing_strategies()))
def any_strategy(request):
    usual = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy(request.param)
    yield
    torch.multiprocessing.set_sharing_strategy(usual)


@pytest.mark.usefixtures("any_strategy")
def test_what_is_kept_of_a_batch_never_changes(root):
    def kept(workers):
        stream = CCGR(root, frames=(2, 9)).identity_batches(2, 3)
        batches = islice(DataLoader(stream, None, num_workers=workers), 90)
        return [batch["silhouette"][1:].numpy() for batch in islice(batches, 0, None, 7)]

    for through_workers, plain in zip(kept(2), kept(0), strict=True):
        np.testing.assert_array_equal(through_workers, plain)


def test_padding_is_zero_in_memory_that_was_used_before(root):
    loader = DataLoader(CCGR(root), 3, collate_fn=collate, num_workers=1)
    assert digests(loader) == digests(CCGR(root).batches(3))


def test_workers_do_without_reuse_where_it_is_forbidden(root, monkeypatch):
    def forbidden():
        raise PermissionError

    monkeypatch.setattr(shared_memory, "memory_file", forbidden)
    assert digests(DataLoader(CCGR(root).batches(3), None, num_workers=1)) == digests(
        CCGR(root).batches(3)
    )


@linux_only
def test_a_worker_sends_many_batches_in_a_few_files(root):
    loader = DataLoader(CCGR(root, frames=4).identity_batches(2, 3), None, num_workers=1)
    assert len({file_of(batch["silhouette"]) for batch in islice(loader, 200)}) < 32


@linux_only
def test_batches_that_are_hoarded_leave_few_files_open(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in conda's Python
    hoard = [shared_memory.shared_bytes(5, 8).fill_(number) for number in range(100)]
    assert [data.tolist() for data in hoard] == [[number] * 5 for number in range(100)]
    del hoard
    targets = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    assert 0 < sum("memfd:ccgr" in target for target in targets) <= shared_memory._MOST_FILES
