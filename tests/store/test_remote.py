"""Reading from a real S3 server, through a proxy that counts and breaks requests."""

import itertools
import logging
import random
import shutil
import threading
import traceback
from pathlib import Path
from typing import ClassVar

import fsspec
import numpy as np
import pytest
from torch.utils.data import DataLoader

from ccgr_data import CCGR, DataError
from ccgr_data.store import Location, Store
from ccgr_data.store.io import remote
from ccgr_data.verify import verify
from tests import processes, servers, trees
from tests.loading.checks import digests, take, threads_end


@pytest.fixture
def open_s3(s3_root, proxy):
    def make(**arguments):
        return CCGR(s3_root, **({"storage_options": proxy.options, "cache": False} | arguments))

    return make


@pytest.mark.parametrize("modality", ["silhouette", "parsing"])
def test_every_selected_sequence_comes_back_bit_for_bit(open_s3, modality):
    samples = list(open_s3(modality=modality, covariates=["BG", "CL"]))
    keys = [key for key in trees.TRAIN_KEYS if key.split("/")[1] in ("BG", "CL")]
    assert [sample["key"] for sample in samples] == keys
    for sample in samples:
        np.testing.assert_array_equal(sample[modality], trees.array_for(sample["key"], modality))


def test_the_store_is_the_same_as_a_local_one_and_verifies(s3_root, s3_server, root):
    options = {"endpoint_url": s3_server}
    there, here = Store(Location(s3_root, options)), Store(Location(root))
    assert there.manifest.people == here.manifest.people
    for modality in here.modalities:
        facts = ["code", "frames", "content_checksum"]
        assert there.rows(modality)[facts].tolist() == here.rows(modality)[facts].tolist()
    assert verify(s3_root, storage_options=options).ok


@pytest.mark.parametrize(
    "read",
    [list, lambda ds: list(ds.batches(3)), lambda ds: list(DataLoader(ds, None, num_workers=2))],
)
def test_a_filter_reads_only_its_own_bytes_in_one_request_a_run(open_s3, proxy, read):
    ds = open_s3(covariates=["BG", "NM"])
    read(ds)
    runs = set(zip(*ds.table.select(["subject", "covariate"]).to_pydict().values(), strict=True))
    assert len(runs) >= len(proxy.shard_requests) > 0
    assert all(request.signed_url for request in proxy.shard_requests)
    rows = Store(Location(ds.root, proxy.options)).rows("silhouette")
    for key, offset in zip(trees.KEYS, rows["offset"], strict=True):
        hits = sum(
            f"/{key[:4]}-" in request.path and 0 <= offset - request.start < request.size
            for request in proxy.shard_requests
        )
        assert hits == (key in ds)


def test_gaps_are_bridged_only_where_they_are_selected(open_s3, proxy):
    for filters, bridged in (({}, True), ({"layers": 1}, False)):
        proxy.shard_requests.clear()
        batches = list(open_s3(subjects=1, shuffle=True, **filters).batches(5))
        assert (len(proxy.shard_requests) == len(batches)) == bridged


def test_identity_batches_are_the_same_from_any_root(open_s3, root):
    local = take(CCGR(root, frames=4).identity_batches(3, 4), 5)
    assert take(open_s3(frames=4).identity_batches(3, 4), 5) == local


@pytest.mark.parametrize("fault", servers.FAULTS)
def test_passing_faults_change_nothing(open_s3, proxy, root, fault):
    chance, struck = random.Random(0), set()

    def once_for_a_range(request):
        if request not in struck and chance.random() < 0.3:
            struck.add(request)
            return fault
        return None

    proxy.fault = once_for_a_range
    assert digests(open_s3(shuffle=True).batches(8)) == digests(CCGR(root, shuffle=True).batches(8))
    assert struck


@pytest.mark.parametrize("fault", servers.FAULTS)
def test_lasting_faults_name_the_shard_and_key_and_no_secret(open_s3, proxy, caplog, fault):
    remote.retries.silence, remote.retries.longest = 0.2, 0.2
    caplog.set_level(logging.INFO)
    ds = open_s3()
    ds[0]
    proxy.fault = lambda request: fault
    with pytest.raises(
        DataError, match=r"0002/CL/L1-090 from s3://.*silhouette/0002-.*\.tar"
    ) as caught:
        ds["0002/CL/L1-090"]
    assert len(proxy.shard_requests) <= 2 + 2 * remote.retries.attempts
    error = caught.value
    shown = "".join(traceback.format_exception(error)) + repr(error.__context__) + caplog.text
    assert not any(secret in shown for secret in ("Signature", "dummy-"))


def test_an_outage_is_reported_without_trying_every_request(s3_root, proxy, monkeypatch):
    store = Store(Location(s3_root, proxy.options))
    rows = store.rows("silhouette")[::2]
    monkeypatch.setattr(remote, "CONNECTIONS", 2)
    proxy.fault = lambda _: "503"
    with pytest.raises(DataError, match=f"{trees.KEYS[0]} .* HTTP 503"):
        store.read("silhouette", rows)
    assert len({(request.path, request.start) for request in proxy.shard_requests}) == 2


def test_a_bucket_that_refuses_signed_urls_is_read_through_botocore(open_s3, proxy, root):
    proxy.fault = lambda request: "expired" if request.signed_url else None
    assert digests(open_s3()) == digests(CCGR(root))


def test_workers_forked_after_the_parent_has_read(open_s3):
    ds = open_s3()
    expected = sorted(digests(ds))
    assert sorted(digests(DataLoader(ds, None, num_workers=2, timeout=60))) == expected
    assert sorted(digests(ds)) == expected  # and the parent's connections still work


def test_leaving_during_a_stall_leaves_no_threads(open_s3, proxy):
    remote.retries.silence = 600
    remote.retries.longest = 600
    ds = open_s3()
    ds[0]
    proxy.fault = lambda request: None if "/0001-" in request.path else "stall"
    assert next(iter(ds.batches(20)))["key"] == trees.KEYS[:20]
    assert threads_end()


def test_read_ahead_is_bounded(open_s3, proxy):
    batches = iter(open_s3().identity_batches(1, 1, threads=2))
    list(itertools.islice(batches, 3))
    threading.Event().wait(0.5)
    assert 3 < len(proxy.shard_requests) <= 10


def test_a_program_can_exit_while_it_holds_a_stalled_stream(s3_root, proxy):
    proxy.fault = lambda request: None if "/0001-" in request.path else "stall"
    script = f"""
from ccgr_data import CCGR
batches = iter(CCGR({s3_root!r}, cache=False, storage_options={proxy.options!r}).batches(20))
next(batches)
"""
    processes.python("-c", script)
    assert len(proxy.shard_requests) <= 1 + 4  # none was waited out and tried again


def test_workers_leave_the_users_own_s3_client_alone(s3_root, proxy):
    script = f"""
import gc, s3fs
from torch.utils.data import DataLoader
from ccgr_data import CCGR
s3fs.S3FileSystem(**{proxy.options!r}).ls("ccgr")
ds = CCGR({s3_root!r}, cache=False, storage_options={proxy.options!r})
list(DataLoader(ds, None, num_workers=2, worker_init_fn=lambda _: gc.collect()))
"""
    job = processes.start("-c", script)
    assert ("Traceback" in job.communicate()[1], job.returncode) == (False, 0)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://ccgr/team@lab/store", "s3://ccgr/team@lab/store"),
        ("http://host:80/a@b", "http://host:80/a@b"),
        ("s3://key:sec/ret@ccgr/store", "s3://ccgr/store"),
        ("https://token@host/store?signature=1", "https://host/store"),
    ],
)
def test_a_roots_name_loses_its_credentials_and_nothing_else(url, shown):
    assert str(Location(url)) == shown


def test_verify_works_where_files_cannot_be_listed(root, tmp_path):
    assert verify(f"zip://::{shutil.make_archive(tmp_path / 'store', 'zip', root)}").ok
    with servers.plain_http(root) as url:
        assert verify(url).ok


def test_any_other_filesystem(root):
    fsspec.filesystem("memory").put(str(root), "/store", recursive=True)
    assert digests(CCGR("memory://store", cache=False)) == digests(CCGR(root))


class Buffered(fsspec.AbstractFileSystem):
    """Local files as FTP or WebHDFS would give them, over a connection that is not thread-safe."""

    protocol = "buffered"
    fetched: ClassVar = []
    meeting = None

    def __init__(self, **options):
        super().__init__(**options)
        self.connection = threading.Lock()

    def info(self, path, **_):
        return {"name": path, "size": Path(path).stat().st_size, "type": "file"}


class BufferedFile(fsspec.spec.AbstractBufferedFile):
    def _fetch_range(self, start, end):
        assert self.fs.connection.acquire(blocking=False)
        body = Path(self.path).read_bytes()[start:end]
        Buffered.fetched.append(len(body))
        if Buffered.meeting:
            Buffered.meeting.wait(30)
        self.fs.connection.release()
        return body


@pytest.mark.parametrize(("options", "at_once"), [({}, 4), ({"client": object()}, 1)])
def test_a_buffered_filesystem_fetches_only_the_ranges(root, monkeypatch, options, at_once):
    def open_file(fs, path, mode, cache_type="readahead", **_):
        return BufferedFile(fs, path, mode, cache_type=cache_type)

    monkeypatch.setattr(Buffered, "_open", open_file)
    monkeypatch.setattr(remote.retries, "attempts", 1)
    fsspec.register_implementation("buffered", Buffered, clobber=True)
    filters = {"subjects": [1, 2], "covariates": ["BG", "NM2"], "views": "L1-000"}
    ds = CCGR(f"buffered://{root}", cache=False, storage_options=options, **filters)
    Buffered.fetched.clear()
    monkeypatch.setattr(Buffered, "meeting", threading.Barrier(at_once))
    assert digests(ds) == digests(CCGR(root, **filters))
    assert sorted(Buffered.fetched) == sorted(ds._subset.rows["silhouette"]["size"])


@pytest.mark.skipif(not shutil.which("minio"), reason="moto does not check a signature's region")
def test_a_bucket_in_another_region_keeps_the_signed_path(root, tmp_path):
    with servers.s3_server(tmp_path, "eu-west-2") as endpoint, servers.Proxy(endpoint) as proxy:
        there = {"endpoint_url": endpoint, "client_kwargs": {"region_name": "eu-west-2"}}
        fsspec.filesystem("s3", **there).put(str(root), "ccgr/store", recursive=True)
        ds = CCGR("s3://ccgr/store", cache=False, storage_options=proxy.options)
        assert digests(ds) == digests(CCGR(root))
        assert {request.signed_url for request in proxy.shard_requests} == {True}


def test_a_server_that_ignores_ranges_is_named(root):
    with servers.plain_http(root) as url:
        secret_url = url.replace("://", "://me:hunter2@")
        ds = CCGR(secret_url, cache=False)
        with pytest.raises(DataError, match="ignores Range") as caught:
            ds[0]
    assert "hunter2" not in f"{caught.value} {ds!r} {ds.root} {ds.state_dict()}"


def test_a_missing_store_is_never_a_success(ccgr, s3_server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    for url in (f"s3://{servers.BUCKET}/nothing", "s3://no-bucket/nothing"):
        result = ccgr("verify", url, "--quick")
        assert (result.code, "There is no store" in result.err) == (1, True)
