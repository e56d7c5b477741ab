"""Only the picked frames are read and decoded, and the batches are those of whole members."""

import os
import shutil
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ccgr_data import CCGR, DataError, Frames, collate
from ccgr_data.catalog.keys import GRID, parse_key
from ccgr_data.ingest import derive, ingest
from ccgr_data.store import Location, Store
from ccgr_data.store.decode import decode_members
from ccgr_data.store.format.codecs import CODECS
from ccgr_data.store.format.index import empty_rows
from ccgr_data.store.format.members import encode_array
from ccgr_data.store.format.packed import Packed
from tests import servers, trees
from tests.fuzzing import mutations
from tests.loading.checks import digests, take

KEYS = trees.KEYS[:3] + trees.KEYS[20:23]


def array_for(key, modality):
    """Small pictures, large ones that compress, and large ones that mostly do not."""
    random = np.random.default_rng(zlib.crc32(key.encode()))
    frames = 9 + KEYS.index(key)
    if modality == "silhouette":
        return random.integers(0, 256, (frames, 64, 4), np.uint8).repeat(16, axis=2)
    shape = (3, 256, 128) if modality == "rgb" else (128, 128)
    array = random.integers(0, 256, (frames, *shape), np.uint8)
    array[slice(None) if modality == "parsing" else slice(KEYS.index(key) % 2), ..., :48] = 0
    return array


def write_tree(folder, keys):
    for key in keys:
        for modality in ("silhouette", "parsing", "rgb"):
            trees.put(folder, key, modality, array_for(key, modality))
    return folder


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    folder = tmp_path_factory.mktemp("picked")
    write_tree(folder / "tree", KEYS)
    for codec in CODECS:
        ingest([folder / "tree"], Location(folder / codec), codec=codec)
    return {name: folder / name for name in (*CODECS, "tree")}


@pytest.mark.parametrize("modality", ["silhouette", "parsing", "rgb"])
@pytest.mark.parametrize("frames", [None, 1, 5, 40, (2, 12), Frames(4, ordered=True)], ids=str)
@pytest.mark.parametrize("crop", [False, True])
def test_every_interface_gives_the_same_under_each_codec(roots, modality, frames, crop):
    def load(codec):
        ds = CCGR(roots[codec], modality=modality, frames=frames, crop=crop, shuffle=True)
        floats = ds.identity_batches(2, 2, dtype=torch.float32)
        return digests(ds), digests(ds.batches(4)), take(floats, 1), digests([ds[KEYS[1]]])

    assert load("lz4") == load("zstd")


@pytest.mark.parametrize("modality", ["silhouette", "parsing", "rgb"])
def test_clips_hold_the_sources_frames(roots, modality):
    [batch] = CCGR(roots["lz4"], modality=modality, frames=Frames(4, ordered=True)).batches(6)
    for key, clip in zip(batch["key"], batch[modality].numpy(), strict=True):
        array = array_for(key, modality)
        assert any(np.array_equal(clip, array[n : n + 4]) for n in range(len(array)))


@pytest.mark.parametrize(
    ("dtype", "frame"),
    [
        ("float16", (64, 96)),
        ("bool", (40, 40)),
        ("complex64", (3,)),
        ("int64", ()),
        ("uint16", (600,)),
    ],
)
def test_a_derived_modality_keeps_its_type_and_its_sources_frames(roots, tmp_path, dtype, frame):
    def noise(frames):
        seeds = [zlib.crc32(each.tobytes()) for each in frames.numpy()]
        values = [np.random.default_rng(seed).normal(0, 3, frame) for seed in seeds]
        return torch.from_numpy(np.abs(values).astype(dtype))

    shutil.copytree(roots["lz4"], root := tmp_path / "store")
    derive(root, "noise", lambda sample: noise(sample["silhouette"]), inputs="silhouette")
    ds = CCGR(root, modality=["silhouette", "noise"], frames=(2, 5))
    for batch in (*ds.batches(6), collate(list(ds))):
        assert batch["noise"].numpy().dtype == dtype
        for n, length in enumerate(batch["noise_length"]):
            clip, expected = batch["noise"][n].numpy(), noise(batch["silhouette"][n, :length])
            np.testing.assert_array_equal(clip[:length], expected)
            assert not clip[length:].any()


def test_rgb_arrays_are_resized_the_same_under_each_codec(roots):
    one, other = (CCGR(roots[c], modality="rgb", frames=2, rgb_size=(8, 6)) for c in CODECS)
    assert digests(one.batches(4)) == digests(other.batches(4))


@pytest.mark.skipif(not hasattr(os, "preadv"), reason="counts POSIX reads")
@pytest.mark.parametrize("modality", ["parsing", "rgb"])
def test_of_large_members_only_the_picked_frames_are_read(roots, monkeypatch, modality):
    ds, read, sizes = CCGR(roots["lz4"], modality=modality, frames=2), os.preadv, []

    def counted(*arguments):
        sizes.append(size := read(*arguments))
        return size

    monkeypatch.setattr(os, "preadv", counted)
    [batch] = ds.batches(6)
    assert 0.5 < sum(sizes) / batch[modality].nbytes < 1.01


@pytest.fixture(scope="module")
def on_s3(roots, s3_server):
    url = f"s3://{servers.BUCKET}/picked"
    ingest([roots["tree"]], Location(url, {"endpoint_url": s3_server}), codec="lz4")
    return url


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(("frames", "by_ranges"), [(2, True), (8, False)])
def test_remote_reads_are_ranges_or_whole_members_by_size(
    roots, on_s3, proxy, tmp_path, cached, frames, by_ranges
):
    arguments = {"modality": "rgb", "frames": frames, "views": ["L1-000", "L2-022"]}
    ds = CCGR(on_s3, storage_options=proxy.options, cache=cached and tmp_path, **arguments)
    ds.set_epoch(0)
    expected = digests(CCGR(roots["lz4"], **arguments).batches(2))
    assert digests(ds.batches(2)) == expected
    fetched = sum(request.size for request in proxy.shard_requests)
    whole = sum(array_for(key, "rgb").nbytes for key in ds.table["key"].to_pylist())
    assert fetched < 0.3 * whole if by_ranges else fetched > 0.9 * whole
    proxy.shard_requests.clear()
    assert digests(ds.batches(2)) == expected
    assert bool(proxy.shard_requests) != cached


def test_frames_are_followed_when_an_ingest_moves_their_member(roots, tmp_path):
    ingest([write_tree(tmp_path / "a", KEYS[1:3])], Location(tmp_path / "store"), codec="lz4")
    ds = CCGR(tmp_path / "store", modality=["parsing", "rgb"], frames=2)
    ds.set_epoch(0)
    before = digests(ds)
    ingest([write_tree(tmp_path / "b", KEYS[:1])], Location(tmp_path / "store"), codec="lz4")
    assert digests(ds) == digests(ds) == before


@pytest.fixture(scope="module")
def copy(roots, tmp_path_factory):
    return shutil.copytree(roots["lz4"], tmp_path_factory.mktemp("damaged") / "store")


@pytest.mark.parametrize("modality", ["silhouette", "parsing", "rgb"])
def test_a_damaged_byte_is_named_or_was_not_used(copy, modality):
    ds, store = CCGR(copy, modality=modality, frames=3), Store(Location(copy))
    [span] = store.spans(modality, store.rows(modality)[:1])
    expected, random, outcomes = digests([ds[KEYS[0]]]), np.random.default_rng(0), []
    ends = [*range(0, 160, 3), *range(span.size - 100, span.size)]  # the headers and the table
    with (copy / span.file.path).open("r+b", buffering=0) as file:
        for place in [*ends, *random.integers(span.size, size=60)]:
            file.seek(span.offset + place)
            [byte] = file.read(1)
            file.seek(-1, os.SEEK_CUR)
            file.write(bytes([byte ^ 1 << random.integers(8)]))
            try:
                assert digests([ds[KEYS[0]]]) == expected
                outcomes.append("unused")
            except DataError as error:
                assert f"{KEYS[0]} from" in str(error)
                outcomes.append("named")
            file.seek(-1, os.SEEK_CUR)
            file.write(bytes([byte]))
    assert outcomes.count("named") > 100
    assert ("unused" in outcomes) == (modality != "silhouette")  # small members are read whole


def decode(root, members, lengths, picks):
    rows = empty_rows(GRID, len(members))
    rows["code"], rows["frames"] = list(map(parse_key, KEYS[: len(members)])), lengths
    store, packed = Store(Location(root)), Packed.of(members)
    groups = decode_members(store, "parsing", rows, packed, picks, lambda frames: frames[..., 1:])
    return [clip for group in groups for clip in group]


@pytest.mark.parametrize("codec", CODECS)
@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([(7, 5), (33, 33), (300, 300)]), min_size=1, max_size=2),
    st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=6),
    st.sampled_from([None, 1, 3, 20]),
)
def test_members_of_any_shape_and_age_give_their_own_frames(roots, codec, shapes, kinds, count):
    random, compressor, arrays, members = np.random.default_rng(0), CODECS[codec], [], []
    for n, (length, is_old) in enumerate(kinds):
        array = random.integers(0, 256, (length, *shapes[n % len(shapes)]), np.uint8)
        array[::2] //= 255
        member = encode_array(array, compressor)
        is_old = is_old and count == 3  # a release before 0.3.0 wrote no tables
        members.append(compressor.compress(compressor.decompress(member)) if is_old else member)
        arrays.append(array)
    picks = count and np.array([random.integers(0, len(array), count) for array in arrays])
    clips = decode(roots[codec], members, list(map(len, arrays)), picks)
    for n, (clip, array) in enumerate(zip(clips, arrays, strict=True)):
        np.testing.assert_array_equal(clip, array[picks[n] if count else slice(None), :, 1:])


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("picks", [None, np.zeros((3, 2), np.intp)], ids=["whole", "clips"])
@pytest.mark.parametrize("fault", ["cut", "junk", "length", "header", "size", "type"])
def test_a_malformed_member_among_good_ones_is_named(roots, codec, picks, fault):
    compressor, array = CODECS[codec], np.ones((3, 32, 64), np.uint8)
    good = encode_array(array, compressor)
    bad = {
        "cut": good[:30],
        "junk": b"junk" * 9,
        "length": encode_array(array[:2], compressor),
        "header": compressor.compress(bytes(1280)),
        "size": compressor.compress(compressor.decompress(good)[:-1]),
        "type": encode_array(array.view(np.int8), compressor),
    }[fault]
    with pytest.raises(DataError, match=rf"{KEYS[1]} in .*parsing/0001\.tar"):
        decode(roots[codec], [good, bad, good], [3, 3, 3], picks)


_GOOD = encode_array(np.arange(3, dtype=np.uint8).repeat(2048).reshape(3, 32, 64), CODECS["lz4"])


@settings(max_examples=400)
@given(mutations(_GOOD))
def test_a_malformed_member_with_a_right_checksum_gives_our_own_error(roots, member):
    try:
        clips = decode(roots["lz4"], [_GOOD, member, _GOOD], [3] * 3, np.array([[2, 0, 1]] * 3))
    except DataError as error:
        assert str(error).startswith(KEYS[1])
    else:
        assert [clip[:, 0, 0].tolist() for clip in clips[::2]] == [[2, 0, 1]] * 2


@given(st.lists(st.binary(max_size=4), max_size=5), st.slices(5))
def test_packed_members_are_sliced_as_a_list_is(members, which):
    part = Packed.of(members)[which]
    assert [part[number] for number in range(-len(part), 0)] == list(part) == members[which]
    assert part.data == b"".join(members[which])
