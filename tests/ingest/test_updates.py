"""Running ingest again: after a kill, after a change, with more sources, on several ranks."""

import itertools
import json
import shutil
import signal
import time

import numpy as np
import pytest
from filelock import FileLock

from ccgr_data import CCGR, DataError, UsageError
from ccgr_data.ingest import ingest
from ccgr_data.store import Location, Store
from ccgr_data.verify import verify
from tests import processes, servers, trees
from tests.trees import array_for, put, store_files, write_tree

KEYS = trees.KEYS[::7]


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.*") if path.is_file()}


def test_the_source_is_not_changed_and_a_second_run_writes_nothing(tmp_path):
    source, root = write_tree(tmp_path / "tree", KEYS), Location(tmp_path / "store")
    before = stamps(source)
    first = ingest([source], root)
    written = stamps(root.folder)
    second = ingest([source], root)
    assert (second.changed, second.unchanged) == (0, first.changed)
    assert (stamps(source), stamps(root.folder)) == (before, written)


@pytest.mark.parametrize("remote", [False, True])
def test_a_changed_file_is_noticed(tmp_path, request, remote):
    url, options = tmp_path / "store", None
    if remote:
        url = f"s3://{servers.BUCKET}/changed"
        options = {"endpoint_url": request.getfixturevalue("s3_server")}
    source = write_tree(tmp_path / "tree", KEYS, ["silhouette"])
    ingest([source], Location(url, options))
    time.sleep(0.02)
    put(source, KEYS[0], "silhouette", changed := 255 - array_for(KEYS[0], "silhouette"))
    [fault] = trees.faults_of(source, url, storage_options=options)
    assert (fault.key, "--replace" in fault.cause) == (KEYS[0], True)
    kept = CCGR(url, storage_options=options)[0]["silhouette"]
    np.testing.assert_array_equal(kept, array_for(KEYS[0], "silhouette"))
    assert ingest(source, url, storage_options=options, replace=True).changed == 1
    np.testing.assert_array_equal(CCGR(url, storage_options=options)[0]["silhouette"], changed)
    contents = Store(Location(url, options)).contents("silhouette")
    named = {file.path for file in (contents.index, *contents.shards)}
    assert Location(url, options).sizes("silhouette").keys() == named
    assert (contents.codec, "silhouette/0001.tar" in named) == (
        ("zstd", False) if remote else ("lz4", True)
    )
    assert verify(url, storage_options=options).ok


def test_sources_add_up_and_nothing_is_lost(tmp_path, root):
    pieces = [
        (trees.KEYS[::2], ["pose", "silhouette"]),
        (trees.KEYS[:30], ["parsing"]),
        (trees.KEYS[1::2], ["silhouette", "pose"]),
        (trees.KEYS[30:], ["parsing"]),
    ]
    for number, (keys, modalities) in enumerate(pieces):
        ingest([write_tree(tmp_path / f"part{number}", keys, modalities)], Location(tmp_path / "s"))
        shutil.rmtree(tmp_path / "s/.ingest")  # as when a store is copied without hidden files
    ingest([], Location(tmp_path / "s"), people=trees.PEOPLE)
    assert store_files(tmp_path / "s") == store_files(root)


def test_a_file_that_turns_bad_leaves_the_stored_sequence(tmp_path):
    source, root = write_tree(tmp_path / "tree", KEYS), Location(tmp_path / "store")
    ingest([source], root)
    before = store_files(root.folder)
    put(source, KEYS[0], "pose", b"")
    assert len(trees.faults_of([source], root)) == 1
    assert store_files(root.folder) == before


@pytest.mark.parametrize("lost", ["parsing/0001.tar", "parsing/index-*"])
def test_a_deleted_file_is_restored(tmp_path, lost):
    source, root = write_tree(tmp_path / "tree", KEYS), Location(tmp_path / "store")
    ingest([source], root)
    before = store_files(root.folder)
    next(root.folder.glob(lost)).unlink()
    ingest([source], root)
    assert store_files(root.folder) == before


def test_mending_a_shard_keeps_all_that_can_be_kept(tmp_path):
    keys, root = trees.KEYS[:3], Location(tmp_path / "store")
    ingest([write_tree(tmp_path / "all", keys, ["pose"])], root)
    shard, offsets = root.folder / "pose/0001.tar", Store(root).rows("pose")["offset"]
    data = bytearray(shard.read_bytes())
    data[offsets[0]] = data[offsets[1]] = 0
    shard.write_bytes(data)
    [fault] = trees.faults_of([write_tree(tmp_path / "first", keys[:1], ["pose"])], root)
    assert (fault.key, "is lost" in fault.cause) == (keys[1], True)
    assert [sample["key"] for sample in CCGR(root.folder, modality="pose")] == keys[::2]


def test_shards_are_not_overwritten_when_the_manifest_is_lost(tmp_path, tree):
    ingest([tree], Location(tmp_path / "store"))
    (tmp_path / "store/manifest.json").unlink()
    with pytest.raises(DataError, match="has lost its manifest"):
        ingest([write_tree(tmp_path / "part", KEYS)], Location(tmp_path / "store"))


class KilledError(BaseException):
    pass


def test_stopping_before_any_write_leaves_a_whole_store_and_the_next_run_finishes(
    tmp_path, monkeypatch
):
    old_keys, new_keys = trees.KEYS[:2], [*trees.KEYS[:3], trees.KEYS[-1]]
    ingest([write_tree(tmp_path / "old", old_keys, ["pose"])], Location(tmp_path / "before"))
    source = write_tree(tmp_path / "new", new_keys, ["pose"])
    ingest([source], Location(tmp_path / "after"))
    for allowed in itertools.count():
        root = Location(shutil.copytree(tmp_path / "before", tmp_path / f"store{allowed}"))
        writes = itertools.count()

        def dying(method, allowed=allowed, writes=writes):
            def write(*arguments):
                if next(writes) >= allowed:
                    raise KilledError
                return method(*arguments)

            return write

        with monkeypatch.context() as patch:
            for name in ("writing", "remove", "move"):
                patch.setattr(Location, name, dying(getattr(Location, name)))
            try:
                ingest([source], root)
                break
            except KilledError:
                pass
        keys = [sample["key"] for sample in CCGR(root.folder, modality="pose", split="all")]
        assert keys in (old_keys, new_keys)
        ingest([source], root)
        assert store_files(root.folder) == store_files(tmp_path / "after")
    assert allowed >= 8


@pytest.mark.parametrize("remote", [False, True])
def test_a_killed_replacement_is_no_part_of_a_plain_ingest(tmp_path, request, monkeypatch, remote):
    root = Location(tmp_path / "store")
    if remote:
        options = {"endpoint_url": request.getfixturevalue("s3_server")}
        root = Location(f"s3://{servers.BUCKET}/killed-replacement", options)
    ingest(write_tree(tmp_path / "old", KEYS, ["pose"]), root)
    before = Store(root).manifest
    for key in KEYS:
        put(tmp_path / "new", key, "pose", np.ones((4, 56)))

    def kill(*arguments, **options):
        raise KilledError

    with monkeypatch.context() as patch, pytest.raises(KilledError):
        patch.setattr("ccgr_data.ingest.write.update.Update.commit", kill)
        ingest(tmp_path / "new", root, replace=True)
    assert len(trees.faults_of(tmp_path / "new", root)) == len(KEYS)
    assert Store(root).manifest == before


def test_a_killed_process_is_carried_on_from(tmp_path):
    keys = [f"{subject:04d}/BG/L1-000" for subject in range(1, 600)]
    source, store = write_tree(tmp_path / "tree", keys, ["silhouette"]), tmp_path / "store"
    process = processes.start("-m", "ccgr_data", "ingest", source, "--to", store)
    while not (store / ".ingest/silhouette/0005.json").exists():
        assert process.poll() is None
    process.send_signal(signal.SIGKILL)
    process.communicate()
    [done] = (path.stat().st_mtime_ns for path in store.glob("silhouette/0005*"))
    ingest([source], Location(store))
    assert (store / "silhouette/0005.tar").stat().st_mtime_ns == done
    assert CCGR(store).table["key"].to_pylist() == keys
    assert not list(store.rglob("*.partial"))


def test_ranks_share_the_subjects(tmp_path, tree, root):
    processes.torchrun(2, "-m", "ccgr_data", "ingest", tree, "--to", tmp_path / "store")
    ingest([], Location(tmp_path / "store"), people=trees.PEOPLE)
    assert store_files(tmp_path / "store") == store_files(root)


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_nothing_is_written_into_someone_elses_folder(tmp_path, tree, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises((UsageError, DataError), match=r"not .* store"):
        ingest([tree], Location(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_the_store_cannot_be_inside_the_source(tree):
    with pytest.raises(UsageError, match="inside the source"):
        ingest([tree], Location(tree / "store"))


def test_two_runs_cannot_write_at_once(tmp_path, tree):
    (tmp_path / ".ingest").mkdir()
    with FileLock(tmp_path / ".ingest/lock"), pytest.raises(UsageError, match="Another ingest"):
        ingest([tree], Location(tmp_path))


def test_synthetic_and_real_never_mix(tmp_path, tree):
    made_up = write_tree(tmp_path / "tree", KEYS)
    (made_up / "SYNTHETIC.txt").touch()
    ingest([made_up], Location(tmp_path / "store"))
    assert CCGR(tmp_path / "store").synthetic
    with pytest.raises(UsageError, match="Synthetic and real"):
        ingest([tree], Location(tmp_path / "store"))


def test_tables_and_partitions_can_be_added_later(ccgr, tmp_path, tree, monkeypatch):
    monkeypatch.setenv("CCGR_ROOT", str(tmp_path / "store"))
    assert ccgr("ingest", tree).code == 0
    with pytest.raises(UsageError, match="--demographics"):
        CCGR(gender="female")
    (tmp_path / "people.csv").write_text("id;age;gender\n002;31;F\n")
    (tmp_path / "mini.json").write_text(json.dumps({"GALLERY_SET": ["601-BGCR1-over.avi"]}))
    options = ["--demographics", tmp_path / "people.csv", "--partition", tmp_path / "mini.json"]
    assert ccgr("ingest", *options).code == 0
    ds = CCGR(gender="female")
    assert (ds.subjects, ds.gallery) == ((2,), ("0601/BG-TC/overhead",))


def test_a_partition_with_another_split_is_refused(ccgr, tmp_path, tree):
    (tmp_path / "mine.json").write_text(json.dumps({"TRAIN_SET": ["1", "700"]}))
    result = ccgr("ingest", tree, "--to", tmp_path / "s", "--partition", tmp_path / "mine.json")
    assert (result.code, "subject 700 in train" in result.err) == (2, True)
