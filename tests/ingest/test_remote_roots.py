"""Writing to roots that are not folders: one ingest at a time, and nothing left behind."""

import json
import secrets
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ccgr_data import CCGR, DataError, UsageError
from ccgr_data.ingest import ingest
from ccgr_data.ingest.write import lock
from ccgr_data.ingest.write.lock import LEASE, locked
from ccgr_data.store import Location, Store
from ccgr_data.store.urls import local_path
from ccgr_data.verify import verify
from tests import processes, servers, trees
from tests.trees import store_files, write_tree

KEYS = trees.KEYS[:4]


@pytest.fixture
def url(s3_server, monkeypatch):
    monkeypatch.setattr(lock, "RENEWAL", 0.05)
    return f"s3://{servers.BUCKET}/{secrets.token_hex(4)}"


@pytest.fixture
def options(s3_server):
    return {"endpoint_url": s3_server}


@pytest.fixture
def bucket(url, options):
    return Location(url, options)


def keys_at(url, options=None):
    ds = CCGR(url, modality="pose", split="all", storage_options=options, cache=False)
    return [sample["key"] for sample in ds]


def sorted_contents(folder):
    """The bytes of a store's shards and indexes, whatever their names."""
    return sorted(data for name, data in store_files(folder).items() if name != "manifest.json")


def test_racing_processes_lose_nothing(url, options, s3_server, tmp_path):
    shares = [trees.KEYS[n:40:3] for n in range(3)]
    sources = [write_tree(tmp_path / f"part{n}", keys, ["pose"]) for n, keys in enumerate(shares)]
    # Each waits for the others to have started, so that they really meet.
    script = """
import pathlib, sys, time, s3fs
from ccgr_data.cli import main
import ccgr_data.ingest
source = pathlib.Path(sys.argv[1])
source.with_suffix(".ready").touch()
while len(list(source.parent.glob("*.ready"))) < 3:
    time.sleep(0.001)
main(["ingest", str(source), "--to", sys.argv[2], "--full"])
"""
    environment = {"AWS_ENDPOINT_URL": s3_server}
    started = [processes.start("-c", script, source, url, env=environment) for source in sources]
    errors = [process.communicate()[1] for process in started]
    done = [n for n, process in enumerate(started) if process.returncode == 0]
    assert all(n in done or "Another ingest" in errors[n] for n in range(3)), errors
    assert sorted(keys_at(url, options)) == sorted(key for n in done for key in shares[n])
    assert verify(url, storage_options=options).ok


def test_a_living_ingest_keeps_the_root_and_then_frees_it(bucket, tmp_path):
    source = write_tree(tmp_path / "tree", KEYS, ["pose"])
    with locked(bucket), ThreadPoolExecutor() as pool, pytest.raises(UsageError, match="Another"):
        pool.submit(ingest, source, bucket).result()
    assert bucket.size(LEASE) is None
    assert ingest(source, bucket).changed == 1


def test_a_killed_ingest_is_carried_on_from(bucket, url, options, s3_server, tmp_path, monkeypatch):
    keys = [f"{subject:04d}/BG/L1-000" for subject in range(1, 61)]
    source = write_tree(tmp_path / "tree", keys, ["pose"])
    command = ["-m", "ccgr_data", "ingest", source, "--to", url]
    process = processes.start(*command, env={"AWS_ENDPOINT_URL": s3_server})
    while bucket.size(LEASE) is None:
        assert process.poll() is None
    process.kill()
    process.communicate()
    name, ours, _ = bucket.fs.split_path(bucket.path("pose/0007.tar"))
    theirs = ours.replace("/pose", "-other/pose")
    for key in (ours, theirs):
        bucket.fs.call_s3("create_multipart_upload", Bucket=name, Key=key)
    monkeypatch.setattr(lock, "EXPIRY", 0.5)
    ingest(source, bucket)
    assert keys_at(url, options) == keys
    left = {upload["Key"] for upload in bucket.fs.list_multipart_uploads(name)}
    assert left & {ours, theirs} == {theirs}


def test_an_ingest_that_slept_through_its_lease_writes_no_more(bucket, monkeypatch):
    monkeypatch.setattr(lock, "RENEWAL", 3600)
    with locked(bucket) as held:
        bucket.write(LEASE, b"another's")
        monkeypatch.setattr(lock, "EXPIRY", 0)
        with pytest.raises(DataError, match="took over"):
            held.write("pose/0001.tar", b"late")
    assert (bucket.size("pose/0001.tar"), bucket.size(LEASE)) == (None, 9)


def test_a_small_file_is_one_put_and_a_failed_one_leaves_nothing(bucket):
    bucket.write("small", b"data")
    assert "-" not in bucket.fs.info(bucket.path("small"))["ETag"]  # which counts the parts
    with pytest.raises(KeyboardInterrupt), bucket.writing("large") as file:
        file.write(bytes(bucket.fs.default_block_size + 1))
        raise KeyboardInterrupt
    del file
    uploads = bucket.fs.list_multipart_uploads(servers.BUCKET)
    assert (bucket.size("large"), [u for u in uploads if u["Key"].endswith("large")]) == (None, [])


def test_a_filesystem_that_needs_parent_folders(tmp_path, tree, root):
    ingest(tree, f"local://{tmp_path}/new/store", codec="lz4")
    assert sorted_contents(tmp_path / "new/store") == sorted_contents(root)


def test_verify_needs_only_get_object(options, tmp_path):
    fs = Location("s3://public", options).fs
    fs.mkdir("public")
    ingest(write_tree(tmp_path / "tree", KEYS), "s3://public/store", storage_options=options)
    rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject"]}
    policy = {"Version": "2012-10-17", "Statement": [rule | {"Resource": "arn:aws:s3:::public/*"}]}
    fs.call_s3("put_bucket_policy", Bucket="public", Policy=json.dumps(policy))
    anyone = options | {"anon": True}
    assert verify("s3://public/store", storage_options=anyone).ok
    path = Store(Location("s3://public/store", options)).shards["pose"][1].path
    fs.rm_file(f"public/store/{path}")
    [fault] = verify("s3://public/store", storage_options=anyone).faults
    assert (fault.file, fault.cause) == (path, "is missing")


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("index_deleted", [False, True])
@pytest.mark.parametrize("theirs", [KEYS[:2], KEYS[1:], KEYS[::2]])
def test_what_a_race_without_a_lock_left_is_mended(tmp_path, staged, index_deleted, theirs):
    """Another run wrote its shard over ours, and cleared away our staged shard or our index."""
    folder, other = tmp_path / "store", tmp_path / "other"
    ingest(write_tree(tmp_path / "a", KEYS[:2], ["pose"]), folder)
    ingest(write_tree(tmp_path / "b", theirs, ["pose"]), other)
    for name in ("pose/0001.tar", ".ingest/pose/0001.json"):
        shutil.copy(other / name, folder / name)
    manifest = Store(Location(folder)).manifest
    if index_deleted:
        (folder / manifest.modalities["pose"].index.path).unlink()
    text = manifest.model_copy(update={"version": 1}).to_bytes()
    (folder / "manifest.json").write_bytes(text.replace(b".tar", b".staged") if staged else text)

    another = write_tree(tmp_path / "c", ["0002/BG/L1-000"], ["pose"])
    report = ingest(another, f"local://{folder}", skip_bad=True)
    assert keys_at(folder) == [*theirs, "0002/BG/L1-000"]
    if not index_deleted:
        assert [fault.key for fault in report.faults] == [k for k in KEYS[:2] if k not in theirs]
    assert not ingest(tmp_path / "a", f"local://{folder}").faults
    assert set(keys_at(folder)) == {*KEYS[:2], *theirs, "0002/BG/L1-000"}
    assert verify(folder).ok


def test_file_urls_with_a_windows_drive():
    assert local_path("file:///C:/data/ccgr") == Path("C:/data/ccgr")
    assert local_path("file:///data/ccgr") == Path("/data/ccgr")
