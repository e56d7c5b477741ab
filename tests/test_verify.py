import hashlib
import io
import json
import shutil
import tarfile
import zlib

import numpy as np
import pytest

from ccgr_data.ingest import ingest
from ccgr_data.store import Location, Store
from ccgr_data.store.format.index import encode_index
from ccgr_data.store.format.shards import Encoded, write_shard
from ccgr_data.verify import verify
from tests import processes, trees
from tests.loading.test_rgb import VIDEO_KEY, avi, person_on_black, put_video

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


def store_wrongly(tree, modality, change):
    """Ingest one sequence, then store `change` of it with a matching index and manifest."""
    folder = tree.with_name("changed")
    ingest([tree], Location(folder), codec="lz4")
    assert verify(folder).ok
    store, manifest = Store(Location(folder)), json.loads((folder / "manifest.json").read_text())
    [row] = rows = store.rows(modality)
    [member], [shape] = store.read(modality, rows), store.frame_shapes(modality, rows)
    sequence = change(Encoded(int(row["code"]), int(row["frames"]), shape, bytes(member)))
    contents = manifest["modalities"][modality]
    [shard] = contents["shards"]
    with (folder / shard["path"]).open("wb") as file:
        written = write_shard(file, store.keys, modality, store.codec(modality), [sequence])
    shard.update(size=written.size, sha256=written.sha256)
    index = encode_index(written.table)
    (folder / contents["index"]["path"]).write_bytes(index)
    contents["index"].update(size=len(index), checksum=zlib.crc32(index))
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda one: one._replace(content_checksum=7), "does not match its content checksum"),
        (lambda one: one._replace(member=flip(bytearray(one.member), -16)), "table of frames"),
        (lambda one: one._replace(member=flip(bytearray(one.member), -12)), "table of frames"),
    ],
    ids=["contents", "offset", "checksum of a frame"],
)
def test_what_a_faulty_writer_would_leave(tmp_path, change, cause):
    trees.put(tmp_path / "tree", FIRST, "silhouette", np.indices((5, 64, 64), np.uint8)[2])
    [(_, key, found)] = faults(store_wrongly(tmp_path / "tree", "silhouette", change))
    assert key == FIRST and cause in found


def test_a_video_whose_tail_is_nuls_as_earlier_releases_stored_it(tmp_path):
    video = avi(person_on_black())
    put_video(tmp_path / "tree", video)
    kept = video[: video.index(b"00dc", (video.index(b"movi") + video.index(b"idx1")) // 2)]
    frames = kept[kept.index(b"movi") :].count(b"00dc")
    damaged = {"member": kept.ljust(len(video), b"\0"), "frames": frames}
    store = store_wrongly(tmp_path / "tree", "rgb", lambda one: one._replace(**damaged))
    [(_, key, cause)] = faults(store)
    assert key == VIDEO_KEY and "NUL" in cause


def test_a_script_needs_no_main_guard_where_processes_are_spawned(root, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import multiprocessing
from ccgr_data.verify import verify
multiprocessing.set_start_method("spawn", force=True)
print(verify({str(root)!r}).ok)
""")
    assert processes.python(tmp_path / "script.py") == "True\n"


def test_threads_find_what_processes_do(store, monkeypatch):
    rewrite(store, lambda data: flip(data, 1600))
    forked = verify(store)
    monkeypatch.setattr("ccgr_data.verify._CAN_FORK", False)
    assert verify(store) == forked and not forked.ok
