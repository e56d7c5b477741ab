"""What a store records about itself: its codec, its frame shapes, and whether it is Mini."""

import json
import shutil

import numpy as np
import pytest

from ccgr_data import CCGR, UsageError, catalog
from ccgr_data.catalog.keys import format_key
from ccgr_data.ingest import ingest
from ccgr_data.store import Location, Store
from ccgr_data.verify import verify
from tests import trees
from tests.store.test_format import FORMAT_1, FORMAT_2
from tests.trees import put, store_files, write_tree


def mini_keys(subject):
    return [
        f"{subject:04d}/{walk.name}/{catalog.VIEWS[(7 * walk.number + subject) % 33].name}"
        for walk in catalog.WALKS
    ]


def one_view(subject, view):
    return [f"{subject:04d}/{walk.name}/{view}" for walk in catalog.WALKS]


@pytest.fixture
def add(tmp_path_factory, tmp_path):
    """Ingests keys into one store, and opens it."""

    def run(keys, modality="pose", **options):
        sources = [write_tree(tmp_path_factory.mktemp("part"), keys, [modality])] if keys else []
        assert not ingest(sources, Location(tmp_path / "store"), **options).faults
        return Store(Location(tmp_path / "store"))

    return run


def test_a_store_keeps_its_codec(add):
    add(trees.KEYS[:3], codec="zstd")
    add(trees.KEYS[3:6])
    store = add(trees.KEYS[:6], "parsing")
    assert [contents.codec for contents in store.manifest.modalities.values()] == ["zstd", "zstd"]
    assert verify(store.location.folder).ok
    ds = CCGR(store.location.folder, modality=["parsing", "pose"])
    for sample, key in zip(ds, trees.KEYS[:6], strict=True):
        for modality in ("parsing", "pose"):
            np.testing.assert_array_equal(sample[modality], trees.expected(key, modality))
    with pytest.raises(UsageError, match=r"has zstd; got lz4.*--to"):
        add(trees.KEYS[6:7], codec="lz4")


def test_an_unfinished_store_in_another_codec_is_made_again(tmp_path, tree, root):
    store = Location(tmp_path / "store")
    ingest([tree], store, codec="zstd")
    for published in ("manifest.json", ".ingest/published"):
        (store.folder / published).unlink()
    ingest([tree], store, people=trees.PEOPLE)
    assert store_files(store.folder) == store_files(root)


def test_unknown_modalities_and_codecs_are_passed_over_and_kept(add, tmp_path):
    add(trees.KEYS[:2])
    add(trees.KEYS[:2], "parsing")
    path = tmp_path / "store/manifest.json"
    document = json.loads(path.read_text())
    entries = document["modalities"]
    entries["parsing"]["codec"] = "brotli"
    entries["depth"] = {"anything": [1, 2]}
    path.write_text(json.dumps(document))
    assert list(add(trees.KEYS[2:4]).shards) == ["pose"]
    assert len(CCGR(path.parent, modality="pose")) == 4
    after = json.loads(path.read_text())["modalities"]
    assert (after["depth"], after["parsing"]) == (entries["depth"], entries["parsing"])
    assert (path.parent / entries["parsing"]["index"]["path"]).exists()
    with pytest.raises(UsageError, match="Upgrade"):
        CCGR(path.parent, modality="parsing")
    with pytest.raises(UsageError, match="Upgrade"):
        add(trees.KEYS[:1], "parsing")


@pytest.mark.parametrize(
    ("parts", "records"),
    [
        ([mini_keys(1), mini_keys(2)], [True, True]),
        ([mini_keys(1)[:3], mini_keys(1)[3:]], [None, True]),
        ([mini_keys(1)[:3], trees.KEYS[:20]], [None, False]),
        (
            [one_view(1, "L1-090"), one_view(1, "L1-000"), one_view(2, "L1-000")],
            [None, False, False],
        ),
    ],
)
def test_the_record_waits_until_the_keys_tell(add, parts, records):
    assert [add(keys).manifest.mini for keys in parts] == records


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (mini_keys(5) + mini_keys(6), trees.KEYS[:8]),
        (mini_keys(5) + mini_keys(6), one_view(5, "L1-090")),
        (trees.KEYS[:8], mini_keys(5)),
    ],
)
def test_mini_and_the_full_set_do_not_merge(add, first, second):
    store = add(first)
    before = store_files(store.location.folder)
    for options in ({}, {"mini": not store.manifest.mini}):
        with pytest.raises(UsageError, match="another root with --to"):
            add(second, "parsing", **options)
    assert store_files(store.location.folder) == before
    assert add(second, mini=store.manifest.mini).manifest.mini == store.manifest.mini


def test_the_record_can_be_overruled_and_corrected(add, ccgr, tmp_path):
    assert add(trees.KEYS[:8], mini=True).manifest.mini
    assert add(trees.KEYS[:8], "parsing").manifest.mini
    assert ccgr("ingest", "--to", tmp_path / "store", "--full").code == 0
    assert not Store(Location(tmp_path / "store")).manifest.mini


@pytest.mark.parametrize("old", [FORMAT_1, FORMAT_2])
def test_an_old_format_is_upgraded_when_it_is_written_to(tmp_path, old):
    root = Location(shutil.copytree(old, tmp_path / "store"))
    before = CCGR(old, modality="pose", split="all")
    state = before.state_dict()

    source = write_tree(tmp_path / "new", ["0001/CL/L1-000"], ["pose"])
    (source / "SYNTHETIC.txt").touch()
    ingest(source, root)
    assert (Store(root).manifest.version, verify(root.folder).ok) == (4, True)
    assert len(CCGR(root.folder, modality="pose", split="all")) == 4
    after = CCGR(root.folder, modality="pose", split="all", keys=before.table["key"])
    assert after.contents_digest() == before.contents_digest()
    after.load_state_dict(state)


@pytest.mark.parametrize("codec", ["zstd", "lz4"])
@pytest.mark.parametrize("recorded", [True, False])
def test_frame_shapes(add, tmp_path, monkeypatch, codec, recorded):
    add(trees.KEYS[1:40], "silhouette", codec=codec)
    put(tmp_path / "odd", trees.KEYS[0], "silhouette", np.zeros((40, 128, 128), np.uint8))
    ingest([tmp_path / "odd"], Location(tmp_path / "store"))
    store = Store(Location(tmp_path / "store"))
    if recorded:
        shutil.rmtree(tmp_path / "store/.ingest")
        (tmp_path / "store/silhouette/0001.tar").unlink()
    else:
        monkeypatch.setattr(store, "recorded_frame_shapes", lambda modality: None)
    rows = store.rows("silhouette")
    found = store.frame_shapes("silhouette", rows[::2])
    assert [(shape, list(map(format_key, codes))) for shape, codes in found.items()] == [
        ((6, 64), trees.KEYS[2:40:2]),
        ((128, 128), trees.KEYS[:1]),
    ]
    assert list(store.frame_shapes("silhouette", rows[1:])) == [(6, 64)]
    assert store.frame_shapes("silhouette", rows[:0]) == {}
