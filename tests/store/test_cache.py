import errno
import json
import multiprocessing
import os
import shutil
import stat
import sys
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from ccgr_data import CCGR, UsageError
from ccgr_data.ingest import ingest
from ccgr_data.store import Cache, Location, Store
from ccgr_data.store.io.ranges import Range
from tests import processes, servers, trees
from tests.loading.checks import digests, take


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def cached(s3_root, proxy, folder):
    def make(**arguments):
        return CCGR(s3_root, **({"storage_options": proxy.options, "cache": folder} | arguments))

    return make


def times_each_member_was_fetched(proxy):
    return set(Counter((r.path, r.start) for r in proxy.shard_requests).values())


def test_a_warm_cache_makes_no_shard_requests(cached, proxy, root):
    cached(covariates=["BG", "CL"]).download()
    assert len(proxy.shard_requests) == 5  # one for each subject: the two are neighbours here
    proxy.shard_requests.clear()
    arguments = {"covariates": "CL", "shuffle": True}
    assert digests(cached(**arguments)) == digests(CCGR(root, **arguments))
    assert proxy.shard_requests == []


@pytest.mark.skipif(sys.platform != "linux", reason="claims use Linux's locks")
def test_racing_jobs_fetch_each_byte_once(s3_root, proxy, folder, root):
    proxy.delay = 0.05
    job = f"""
import itertools
from ccgr_data import CCGR
from tests.loading.checks import take
ds = CCGR({s3_root!r}, views="L1-000", cache={str(folder)!r}, storage_options={proxy.options!r})
print("ready", flush=True)
input()
print(take(ds.identity_batches(2, 1), 30))
"""
    jobs = [processes.start("-c", job, stdin=-1) for _ in range(2)]
    for process in jobs:
        process.stdout.readline()
    for process in jobs:
        print(file=process.stdin, flush=True)
    expected = take(CCGR(root, views="L1-000").identity_batches(2, 1), 30)
    assert [processes.finish(process).strip() for process in jobs] == [str(expected)] * 2
    assert times_each_member_was_fetched(proxy) == {1}


@pytest.mark.parametrize("damage", [lambda data: data[:2000], lambda data: data[::-1]])
def test_a_torn_mirror_is_fetched_again(cached, folder, root, damage):
    cached().download()
    for mirror in Cache(folder).mirrors():
        mirror.write_bytes(damage(mirror.read_bytes()))
    assert digests(cached()) == digests(CCGR(root))


def test_two_stores_with_the_same_keys_do_not_collide(cached, s3_server, folder, tmp_path):
    key, url = trees.KEYS[0], f"s3://{servers.BUCKET}/twin"
    trees.put(tmp_path / "tree", key, "silhouette", 255 - trees.array_for(key, "silhouette"))
    ingest([tmp_path / "tree"], Location(url, {"endpoint_url": s3_server}))
    twin = CCGR(url, cache=folder, storage_options={"endpoint_url": s3_server})
    for _ in range(2):
        assert (cached()[key]["silhouette"] + twin[key]["silhouette"] == 255).all()


def test_the_cache_is_private_and_keeps_to_its_cap(cached, folder, root):
    assert digests(cached(cache_size="60kB", shuffle=True).batches(2)) == digests(
        CCGR(root, shuffle=True).batches(2)
    )
    assert 0 < Cache(folder).used() <= 60_000
    assert all(stat.S_IMODE(p.stat().st_mode) & 0o077 == 0 for p in (folder, *folder.iterdir()))
    with pytest.raises(UsageError, match="capped at 60"):
        cached(cache_size="60kB").download()


def test_a_full_cache_makes_room_from_what_has_been_unused_longest(cached, folder, proxy):
    folder.mkdir()
    others = [folder / f"{number:064}.mirror" for number in range(4)]
    for days, mirror in enumerate(others, 1):
        mirror.write_bytes(b"x" * 2**19)
        os.utime(mirror, (time.time() - days * 86400,) * 2)
    ds = cached(cache_size=2**21)
    list(ds)
    assert [mirror.exists() for mirror in others] == [True, True, True, False]
    proxy.shard_requests.clear()
    list(ds)
    assert (proxy.shard_requests, Cache(folder).used() <= 2**21) == ([], True)


def test_a_selection_larger_than_the_cache_evicts_none_of_itself(cached, folder):
    def run(seed):
        list(cached(cache_size="100kB", shuffle=True, seed=seed).batches(2))
        return {
            mirror: mirror.read_bytes().count(b"\x28\xb5") for mirror in Cache(folder).mirrors()
        }

    first = run(0)
    for mirror in first:
        os.utime(mirror, (0, 0))
    second = run(1)
    assert first
    assert all(second[mirror] >= members for mirror, members in first.items())


def test_what_a_job_beside_us_is_using_stays(cached, folder):
    list(cached(modality="parsing"))
    other_job = cached(modality="parsing")
    shards = other_job._subset.store.shards["parsing"]
    theirs = [folder / f"{shards[subject].sha256}.mirror" for subject in other_job.subjects]
    for mirror in theirs:
        os.utime(mirror, (0, 0))
    ours = cached(cache_size=Cache(folder).used())
    time.sleep(0.02)  # a file's times are coarser than the clock
    list(other_job)
    list(ours)
    assert all(mirror.exists() for mirror in theirs)


@pytest.mark.parametrize(("filters", "whole"), [({}, True), ({"layers": 1}, False)])
def test_a_shard_that_a_batch_wants_much_of_takes_one_request(cached, proxy, root, filters, whole):
    ours, local = cached(subjects=[1, 2], **filters), CCGR(root, subjects=[1, 2], **filters)
    assert take(ours.identity_batches(2, 5), 20) == take(local.identity_batches(2, 5), 20)
    shards = Store(Location(ours.root, proxy.options)).shards["silhouette"]
    sizes = sorted(request.size for request in proxy.shard_requests)
    assert (sizes == sorted(shards[subject].size for subject in (1, 2))) == whole


def test_workers_do_not_spend_their_parents_allowance(folder, root):
    cache, shard = Cache(folder, 2**23), Store(Location(root)).shards["pose"][1]
    cache.write(Range(shard, 0, 1, []), b"x")
    (folder / f"{'0' * 64}.mirror").write_bytes(b"x" * 2**23)  # another job fills the cache
    used = cache.used()
    write = (Range(shard, 2**20, 2**20 + 1, []), b"x")
    worker = multiprocessing.get_context("fork").Process(target=cache.write, args=write)
    worker.start()
    worker.join()
    assert (worker.exitcode, cache.used()) == (0, used)


def test_the_default_cap_is_half_of_the_free_disk(cached, folder, monkeypatch):
    def small_disk(_):
        return SimpleNamespace(free=100_000 - Cache(folder).used())

    monkeypatch.setattr(shutil, "disk_usage", small_disk)
    list(cached(shuffle=True).batches(2))
    assert 20_000 < Cache(folder).used() <= 50_000


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_does_not_stop_the_stream(cached, root, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Cache, "_open", refuse)  # root may write to any folder
    assert digests(cached()) == digests(CCGR(root))
    with pytest.raises(UsageError, match="full or read-only"):
        cached().download()


def test_the_command_shows_and_clears_only_our_files(ccgr, cached, folder):
    cached().download()
    (folder / "notes.txt").write_text("mine")
    assert json.loads(ccgr("cache", "--folder", folder, "--json").out)["files"] == 6
    assert "0 bytes in 0 files" in ccgr("cache", "--folder", folder, "--clear").out
    assert (folder / "notes.txt").exists()
