"""Requests that arrive late, and storage services that behave unlike AWS."""

import itertools
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile

from ccgr_data import CCGRError, DataError, UsageError
from ccgr_data.catalog.keys import format_key
from ccgr_data.ingest import ingest
from ccgr_data.ingest.write import lock
from ccgr_data.store import Location, Store
from ccgr_data.verify import verify
from tests import servers, trees
from tests.trees import put, write_tree

KEYS = trees.KEYS[:4]


def new_url():
    return f"s3://{servers.BUCKET}/{secrets.token_hex(4)}"


def readable_keys(location):
    """Reading checks every member against the index."""
    store = Store(location)
    rows = store.rows("pose")
    store.read("pose", rows)
    return set(map(format_key, rows["code"].tolist()))


class Delay:
    """Holds back a run's writes from the nth onwards, as a stalled network does."""

    def __init__(self, nth):
        self.stalled, self.released = threading.Event(), threading.Event()
        self._early = iter(range(nth))

    def __call__(self, write):
        assert not {"if-match", "if-none-match"} & write.headers.keys()
        if next(self._early, None) is None:
            self.stalled.set()
            self.released.wait()


@pytest.mark.parametrize("second_keys", [KEYS[1:2], KEYS[2:3]], ids=["same source", "another"])
def test_no_late_write_or_delete_harms_the_store(s3_server, tmp_path, monkeypatch, second_keys):
    """Each request of one ingest in turn arrives only after a second ingest has committed."""
    monkeypatch.setattr(lock, "_leased", nullcontext)  # so that nothing warns the first run
    old, first = (write_tree(tmp_path / str(n), [KEYS[n]], ["pose"]) for n in (0, 1))
    second = (
        first if second_keys == KEYS[1:2] else write_tree(tmp_path / "2", second_keys, ["pose"])
    )
    for nth in itertools.count():
        url, delay = new_url(), Delay(nth)
        direct = Location(url, {"endpoint_url": s3_server})
        ingest(old, direct)
        with servers.gateway(s3_server, delay) as options, ThreadPoolExecutor() as pool:
            late = pool.submit(ingest, first, Location(url, options))
            try:
                while not (delay.stalled.wait(0.01) or late.done()):
                    pass
                if not delay.stalled.is_set():
                    late.result()
                    break
                ingest(second, direct)
            finally:
                delay.released.set()
        expected = {KEYS[0], *second_keys}
        if error := late.exception():
            assert isinstance(error, DataError) and "took over" in str(error)
        else:
            expected.add(KEYS[1])
        assert readable_keys(direct) - {KEYS[1]} <= expected <= readable_keys(direct), nth
    assert nth >= 8  # the shard, its receipt, the index, the manifest in three steps, two deletes


def test_a_late_receipt_does_not_change_what_is_committed(tmp_path, monkeypatch):
    root, other = Location(tmp_path / "store"), tmp_path / "other"
    ingest(write_tree(tmp_path / "a", KEYS[:1], ["pose"]), other)
    write, theirs = Location.write, (other / ".ingest/pose/0001.json").read_bytes()
    monkeypatch.setattr(
        Location,
        "write",
        lambda at, name, data: write(at, name, theirs if "0001" in name else data),
    )
    ingest(write_tree(tmp_path / "b", KEYS[1:], ["pose"]), root)
    assert readable_keys(root) == set(KEYS[1:])


def ceph(write):
    """Also DigitalOcean Spaces."""
    return (412, "PreconditionFailed") if '"' in write.headers.get("if-match", "") else None


def aliyun_oss(write):
    if {"if-match", "if-none-match"} & write.headers.keys():
        return 400, "NotImplemented"
    # Over HTTPS, these checksums are sent as aws-chunked.
    has_checksum = any("checksum" in name for name in write.headers)
    return (400, "InvalidArgument") if has_checksum else None


class CloudflareR2:
    def __init__(self):
        self.parts = {}

    def __call__(self, write):
        sizes = self.parts.setdefault(write.path, [])
        if "partNumber" in write.query:
            sizes.append(write.size)
        elif "uploadId" in write.query and (len(set(sizes[:-1])) > 1 or sizes[-1] > sizes[0]):
            return 400, "InvalidPart"
        return None


@pytest.mark.parametrize("service", [ceph, aliyun_oss, CloudflareR2()], ids=["Ceph", "OSS", "R2"])
def test_other_s3_services(s3_server, tmp_path, monkeypatch, service):
    monkeypatch.setattr(lock, "RENEWAL", 0.02)
    source, noise = write_tree(tmp_path / "tree", KEYS[:2], ["pose"]), np.random.default_rng(0)
    for key, frames in zip(KEYS, (90, 100, 10), strict=False):  # three unequal parts of over 5 MiB
        put(source, key, "silhouette", noise.integers(0, 256, (frames, 256, 256), np.uint8))
    with servers.gateway(s3_server, service) as options:
        url, options = new_url(), options | {"default_block_size": 5 * 2**20}
        ingest(source, url, storage_options=options)
        more = write_tree(tmp_path / "more", KEYS[2:], ["pose"])
        with lock.locked(Location(url, options)), pytest.raises(UsageError, match="Another"):
            ingest(more, url, storage_options=options)
        ingest(more, url, storage_options=options)
        assert readable_keys(Location(url, options)) == set(KEYS)
        assert verify(url, storage_options=options, quick=True).ok
    if isinstance(service, CloudflareR2):
        assert max(map(len, service.parts.values())) == 3


class Blob(AbstractBufferedFile):
    """As in adlfs, closing it uploads what was written, whatever `autocommit` says."""

    def _upload_chunk(self, final=False):
        Path(self.path).write_bytes(self.buffer.getvalue())
        return False


class AzureLike(LocalFileSystem):
    protocol, cachable = "azurelike", False
    fail_on = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("azurelike://"))

    def _open(self, path, mode="rb", **options):
        if mode == "rb":
            return super()._open(path, mode, **options)
        assert options.get("autocommit", True), "hf:// refuses autocommit=False"
        blob = Blob(self, path, mode, **options)
        if self.fail_on and self.fail_on in path:
            write = blob.write
            blob.write = lambda data: write(data[: len(data) // 2]) / 0
        return blob


@pytest.mark.parametrize("fail_on", ["pose/0001", "index", "manifest"])
def test_a_failed_write_publishes_nothing_on_azure(tmp_path, monkeypatch, fail_on):
    fsspec.register_implementation("azurelike", AzureLike, clobber=True)
    folder, source = tmp_path / "store", write_tree(tmp_path / "b", KEYS, ["pose"])
    ingest(write_tree(tmp_path / "a", KEYS[:1], ["pose"]), f"azurelike://{folder}")
    with monkeypatch.context() as patch, pytest.raises(CCGRError, match="ZeroDivisionError"):
        patch.setattr(AzureLike, "fail_on", fail_on)
        ingest(source, f"azurelike://{folder}")
    assert readable_keys(Location(folder)) == {KEYS[0]}
    ingest(source, f"azurelike://{folder}")
    assert readable_keys(Location(folder)) == set(KEYS)
    assert len(list(folder.glob("pose/*"))) == 2
