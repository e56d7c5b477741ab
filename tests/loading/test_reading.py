"""Joined decoding, slow disks, and stores that change under their readers."""

import errno
import io
import itertools
import os
import shutil
import sys
import threading
import time
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ccgr_data import CCGR, DataError
from ccgr_data._runtime import linux
from ccgr_data.catalog.keys import parse_key
from ccgr_data.ingest import ingest
from ccgr_data.store import Location, Store, joined
from ccgr_data.store.format.codecs import CODECS
from ccgr_data.store.format.index import ROW
from ccgr_data.store.format.members import encode_array
from ccgr_data.store.io import local as disk
from ccgr_data.store.packed import Packed
from tests import servers, trees
from tests.loading.checks import digests, take
from tests.trees import KEYS


@pytest.fixture(scope="module", params=CODECS)
def store(request, tree, tmp_path_factory):
    location = Location(tmp_path_factory.mktemp(request.param))
    ingest([tree], location, codec=request.param, people=trees.PEOPLE)
    return Store(location)


def decode_many(store, members, lengths, picks=None):
    rows = np.zeros(len(members), ROW)
    rows["code"], rows["frames"] = list(map(parse_key, KEYS[: len(members)])), lengths
    groups = store.decode_many(
        "parsing", rows, Packed.of(members), picks, lambda frames: frames[..., 1:]
    )
    return [clip for group in groups for clip in group]


@pytest.mark.parametrize("frames", [None, 4, (1, 9)])
def test_batches_are_the_same_however_members_are_grouped(store, root, monkeypatch, frames):
    arguments = {"modality": ["silhouette", "pose"], "frames": frames, "crop": True}
    results = []
    for group_bytes in (1, 9000, 2**20):
        monkeypatch.setattr(joined, "_GROUP_BYTES", group_bytes)
        results.append(digests(CCGR(store.location.folder, **arguments).batches(20)))
    assert results == [digests(CCGR(root, **arguments).batches(20))] * 3


@given(
    st.lists(
        st.tuples(st.integers(1, 5), st.sampled_from([(7, 5), (7, 5), (2, 9)])),
        min_size=1,
        max_size=6,
    )
)
def test_members_of_any_shapes_give_their_own_frames(store, shapes):
    random = np.random.default_rng(0)
    arrays = [random.integers(0, 256, (length, *frame), np.uint8) for length, frame in shapes]
    members = [encode_array(array, store.codec("parsing")) for array in arrays]
    picks = np.array([random.integers(0, len(array), 3) for array in arrays])
    clips = decode_many(store, members, list(map(len, arrays)), picks)
    for clip, array, own in zip(clips, arrays, picks, strict=True):
        np.testing.assert_array_equal(clip, array[own, :, 1:])


@given(st.lists(st.binary(max_size=4), max_size=5), st.slices(5))
def test_packed_members_are_sliced_as_a_list_is(members, which):
    part = Packed.of(members)[which]
    assert [part[number] for number in range(-len(part), 0)] == list(part) == members[which]
    assert part.data == b"".join(members[which])


@pytest.mark.parametrize("fault", ["cut", "junk", "length", "header", "size", "shape"])
def test_a_bad_member_among_joined_ones_is_named(store, fault):
    codec, array = store.codec("parsing"), np.ones((3, 6, 64), np.uint8)
    good, npy = encode_array(array, codec), io.BytesIO()
    np.save(npy, array)
    bad = {
        "cut": lambda: good[:-9],
        "junk": lambda: b"junk" * 9,
        "length": lambda: encode_array(array[:2], codec),
        "header": lambda: codec.compress(bytes(1280)),
        "size": lambda: codec.compress(npy.getvalue()[:-1]),
        "shape": lambda: codec.compress(npy.getvalue().replace(b"(3, 6, 64)", b"(9, 6, 64)")),
    }[fault]()
    with pytest.raises(DataError, match=rf"{KEYS[1]} in .*parsing/0001\.tar"):
        decode_many(store, [good, bad, good], [3, 3, 3])


def cannot_tell(*_):
    raise OSError(errno.EOPNOTSUPP, "as on a network filesystem")


def test_slow_reads_are_made_many_at_once(root, monkeypatch):
    expected, read_into = digests(CCGR(root).batches(64)), disk._read_into
    readers = set()

    def slowly(*arguments):
        readers.add(threading.current_thread())
        time.sleep(0.005)
        return read_into(*arguments)

    monkeypatch.setattr(disk, "_read_into", slowly)
    monkeypatch.setattr(disk, "read_without_waiting", cannot_tell)
    assert digests(CCGR(root).batches(64, threads=1)) == expected
    assert len(readers) > 8


@pytest.mark.skipif(sys.platform != "linux", reason="a call of Linux")
def test_a_python_without_the_flag_reads_as_one_with_it(tmp_path, monkeypatch):
    """Conda's is one."""
    (tmp_path / "file").write_bytes(b"0123456789")

    def outcome(offset):
        buffer = memoryview(bytearray(4))
        with (tmp_path / "file").open("rb") as file:
            try:
                return linux.read_without_waiting(file.fileno(), buffer, offset), bytes(buffer)
            except OSError as error:
                return error.errno

    expected = list(map(outcome, (3, 8, 2**33)))
    assert expected[0] in ((4, b"3456"), errno.EOPNOTSUPP, errno.ENOSYS)
    monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)
    assert list(map(outcome, (3, 8, 2**33))) == expected


@pytest.fixture
def advised(monkeypatch):
    """The ranges that the kernel is told of. The clock stands still."""
    if sys.platform != "linux":
        pytest.skip("only Linux takes the advice")
    ranges = []
    monkeypatch.setattr(disk, "perf_counter", lambda: 0)
    monkeypatch.setattr(os, "posix_fadvise", lambda _, *span: ranges.append(span[:2]))
    return ranges


@pytest.mark.parametrize("state", ["warm", "unknown", "quick disk", "slow disk", "partly cold"])
def test_ranges_are_announced_and_waited_for_only_when_needed(root, monkeypatch, advised, state):
    store = Store(Location(root))
    rows = store.rows("pose")[:20]
    expected, waits = list(store.read("pose", rows)), []
    advised.clear()

    def read(descriptor, buffer, offset):
        if state == "slow disk" or (state == "quick disk" and not advised):
            raise BlockingIOError
        return disk._read_into(descriptor, buffer[:9] if state == "partly cold" else buffer, offset)

    monkeypatch.setattr(disk, "read_without_waiting", cannot_tell if state == "unknown" else read)
    monkeypatch.setattr(disk, "waiting", lambda: nullcontext(waits.append(True)))
    assert list(store.read("pose", rows)) == expected
    cold = [] if state in ("warm", "unknown") else rows[["offset", "size"]].tolist()
    assert set(advised) == set(cold)
    assert bool(waits) == (state in ("slow disk", "partly cold"))


@pytest.mark.parametrize(
    ("microseconds", "slow"),
    [([20], False), ([150, 10, 10], False), ([50_000] + [10] * 20, False), ([300], True)],
    ids=["slow system calls", "waits for the GIL", "long pauses", "a network"],
)
def test_only_reads_that_stay_slow_are_announced(root, monkeypatch, advised, microseconds, slow):
    store = Store(Location(root))
    rows = np.resize(store.rows("pose")[:20], 128)
    clock = itertools.accumulate(itertools.cycle(microseconds))
    monkeypatch.setattr(disk, "perf_counter", lambda: next(clock) / 1e6)
    monkeypatch.setattr(disk, "read_without_waiting", cannot_tell)
    advised.clear()
    store.read("pose", rows)
    assert bool(advised) == slow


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
