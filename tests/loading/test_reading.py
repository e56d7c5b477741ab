"""Slow disks, and stores that change under their readers."""

import errno
import os
import shutil
import threading
import time

import numpy as np
import pytest
import torch

from ccgr_data import CCGR, DataError
from ccgr_data.ingest import ingest
from ccgr_data.store import Location
from tests import servers, trees
from tests.loading.checks import digests, take
from tests.trees import KEYS

needs_nowait = pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="a flag of Linux")


def disk(monkeypatch, refusal, read=os.preadv):
    """Make every read that must not wait fail with this error number."""

    def preadv(descriptor, buffers, offset, flags=0):
        if flags:
            raise OSError(refusal, os.strerror(refusal))
        return read(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", preadv)


@needs_nowait
def test_reads_from_a_network_filesystem_overlap(root, monkeypatch):
    expected, read, waiting, counts = digests(CCGR(root).batches(64)), os.preadv, set(), []

    def slowly(*arguments):
        waiting.add(threading.get_ident())
        time.sleep(0.02)
        counts.append(len(waiting))
        waiting.discard(threading.get_ident())
        return read(*arguments)

    disk(monkeypatch, errno.EOPNOTSUPP, slowly)
    assert digests(CCGR(root).batches(64, threads=1)) == expected
    assert max(counts) > 8


@needs_nowait
@pytest.mark.parametrize("state", ["cold", "partly cold", "a Python without the flag"])
def test_batches_are_the_same_from_any_disk(root, monkeypatch, state):
    expected, read = digests(CCGR(root, frames=2).batches(9)), os.preadv

    def cut_short(descriptor, buffers, offset, flags=0):
        return read(descriptor, [buffers[0][:9]] if flags else buffers, offset)

    if state == "cold":
        disk(monkeypatch, errno.EAGAIN)
    elif state == "partly cold":
        monkeypatch.setattr(os, "preadv", cut_short)
    else:
        monkeypatch.delattr(os, "RWF_NOWAIT")
    assert digests(CCGR(root, frames=2).batches(9)) == expected


@pytest.mark.parametrize("where", ["folder", "s3"])
def test_an_open_dataset_reads_on_after_its_store_is_extended(where, tmp_path, request):
    url, options = tmp_path / "store", None
    if where == "s3":
        url = f"s3://{servers.BUCKET}/extended"
        options = {"endpoint_url": request.getfixturevalue("s3_server")}

    def add(keys):
        tree = trees.write_tree(tmp_path / f"tree-{len(keys)}", keys, ["silhouette"])
        ingest([tree], Location(url, options))

    add(KEYS[5:30])
    plain, cached = (CCGR(url, storage_options=options, cache=c) for c in (False, tmp_path / "c"))
    before = digests(plain), take(cached.identity_batches(2, 1), 1)
    add(KEYS[:5])
    cached.download()
    cached.set_epoch(0)
    assert (digests(plain), take(cached.identity_batches(2, 1), 1)) == before
    add(KEYS[30:32])
    assert digests(plain) == digests(cached) == before[0]


def test_a_sequence_replaced_under_an_open_dataset_is_named(root, tmp_path):
    ds = CCGR(shutil.copytree(root, tmp_path / "store"))
    shutil.rmtree(tmp_path / "store")
    trees.write_tree(tmp_path / "tree", KEYS[:2], ["silhouette"])
    trees.put(tmp_path / "tree", KEYS[0], "silhouette", trees.array_for("", "silhouette"))
    ingest([tmp_path / "tree"], Location(tmp_path / "store"))
    for key in (KEYS[0], KEYS[9]):
        with pytest.raises(DataError, match=f"{key} .* replaced or removed since"):
            ds[key]
    np.testing.assert_array_equal(ds[KEYS[1]]["silhouette"], trees.expected(KEYS[1], "silhouette"))


@pytest.mark.cuda
def test_many_passes_strand_no_gpu_memory(root):
    ds, reserved = CCGR(root, frames=4), []
    for _ in range(40):
        list(ds.batches(64, device="cuda"))
        torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[4]
