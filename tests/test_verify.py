import hashlib
import io
import json
import shutil
import tarfile

import pytest

from ccgr_data.verify import verify
from tests import processes, trees

SHARD = "parsing/0003.tar"
FIRST, SECOND = (key for key in trees.KEYS if key.startswith("0003"))


@pytest.fixture
def store(root, tmp_path):
    return shutil.copytree(root, tmp_path / "store")


def rewrite(store, change):
    """Change the shard, and give the manifest its new size and hash."""
    data = change(bytearray((store / SHARD).read_bytes()))
    (store / SHARD).write_bytes(data)
    manifest = json.loads((store / "manifest.json").read_text())
    [entry] = (s for s in manifest["modalities"]["parsing"]["shards"] if s["path"] == SHARD)
    entry.update(size=len(data), sha256=hashlib.sha256(data).hexdigest())
    (store / "manifest.json").write_text(json.dumps(manifest))


def faults(store, **options):
    return [(fault.file, fault.key, fault.cause) for fault in verify(store, **options).faults]


def flip(data, place):
    data[place] ^= 1
    return data


def test_a_store_with_holes_passes_and_reports_coverage(root):
    result = json.loads(processes.python("-m", "ccgr_data.verify", root, "--json"))
    coverage = result["coverage"]["pose"]
    assert (result["ok"], coverage["sequences"], coverage["subjects"]) == (True, len(trees.KEYS), 7)
    assert coverage["percent_of_published"]["CCGR"] == pytest.approx(len(trees.KEYS) / 15806.17)


def test_every_fault_is_listed_by_shard_and_key(ccgr, store):
    (store / SHARD).write_bytes(flip(bytearray((store / SHARD).read_bytes()), 1600))
    (store / "pose/0001.tar").unlink()
    result = ccgr("verify", store)
    assert result.code == 1
    assert [line for line in result.out.splitlines() if line.startswith("FAULT")] == [
        f"FAULT {SHARD} does not match its SHA-256 in the manifest",
        f"FAULT {SHARD} {FIRST} does not match its checksum",
        "FAULT pose/0001.tar is missing",
    ]
    assert faults(store, quick=True) == [("pose/0001.tar", None, "is missing")]


def test_a_shard_cut_at_a_member_boundary(store):
    with tarfile.open(store / SHARD) as tar:
        boundary = tar.getmembers()[2].offset
    (store / SHARD).write_bytes((store / SHARD).read_bytes()[:boundary])
    assert (SHARD, SECOND, "lies past the end of the file") in faults(store)
    assert len(faults(store, quick=True)) == 1


def test_a_bad_header_that_only_a_tar_reader_would_meet(store):
    with tarfile.open(store / SHARD) as tar:
        header = tar.getmembers()[2].offset
    rewrite(store, lambda data: flip(data, header + 3))
    assert faults(store) == [(SHARD, SECOND, "is in the index, but webdataset does not find it")]


def test_a_description_that_disagrees_with_the_index(store):
    rewrite(store, lambda data: data.replace(b'"subject": 3', b'"subject": 4', 1))
    assert faults(store) == [(SHARD, FIRST, "differs between the tar and the index")]


def test_a_member_that_the_index_lacks(store):
    def append(data):
        with tarfile.open(fileobj=(buffer := io.BytesIO(data)), mode="a") as tar:
            tar.addfile(tarfile.TarInfo("0003/ST/overhead.json"))
        return buffer.getvalue()

    rewrite(store, append)
    assert faults(store) == [(SHARD, "0003/ST/overhead", "is in the tar but not in the index")]


def test_a_damaged_index(store):
    [index] = (store / "pose").glob("*.parquet")
    index.write_bytes(flip(bytearray(index.read_bytes()), 50))
    [(file, _, cause)] = faults(store)
    assert (store / file, "checksum" in cause) == (index, True)


@pytest.mark.parametrize("options", [[], ["--quick"], ["--json"]])
def test_a_missing_store_is_never_a_success(ccgr, tmp_path, options):
    result = ccgr("verify", tmp_path, *options)
    assert (result.code, result.out) == (1, "")
    assert "There is no store" in result.err
