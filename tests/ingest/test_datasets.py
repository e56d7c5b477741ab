"""Stores of datasets other than CCGR: their names, partitions and shards, and joint ones."""

import json
import pickle
import shutil
import tarfile
from urllib.parse import unquote

import numpy as np
import pytest
import torch
import webdataset
from hypothesis import given
from hypothesis import strategies as st

from ccgr_data import CCGR, DataError, GaitDataset, UsageError
from ccgr_data.datasets import Partition
from ccgr_data.ingest import derive, ingest
from ccgr_data.keys import KeySpace
from ccgr_data.store import Location, Store
from ccgr_data.store.format.shards import tar_key
from ccgr_data.verify import verify
from tests import processes, servers, trees
from tests.trees import silhouettes_for, store_files, write_named_tree

SUBJECTS = ["001", "002", "074", "075", "124"]
CONDITIONS, VIEWS = ["bg-01", "nm-01", "nm-02"], ["000", "090"]
ODD = ["007", "7", "A. N. Other", "__x__", "100% ok", "张三", "x" * 120]


@pytest.fixture(scope="module")
def casia(tmp_path_factory):
    folder = tmp_path_factory.mktemp("casia")
    keys = write_named_tree(folder / "tree", SUBJECTS, CONDITIONS, VIEWS)
    ingest(folder / "tree", folder / "store", dataset="CASIA-B")
    return folder / "tree", folder / "store", keys


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr("ccgr_data.store.layout._SEQUENCES_A_SHARD", 10)


def assert_holds(root, keys, **options):
    ds = GaitDataset(root, split="all", **options)
    assert ds.table["key"].to_pylist() == keys
    for sample in ds:
        assert "{subject}/{condition}/{view}".format(**sample) == sample["key"]
        np.testing.assert_array_equal(sample["silhouette"], silhouettes_for(sample["key"]))
    assert verify(root, storage_options=options.get("storage_options")).ok


def test_a_known_dataset_has_its_own_names_partition_and_protocol(casia):
    _, store, keys = casia
    assert_holds(store, keys)
    ds = GaitDataset(store, conditions=["nm-*"], views="090", frames=4, crop=True)
    assert (ds.subjects, ds.qualified_subjects[0]) == (("001", "002", "074"), "casia-b:001")
    assert (ds.dataset.title, ds.dataset.protocol.name) == ("CASIA-B", "casia-b")
    sample = ds["002/nm-02/090"]
    assert sample.pop("silhouette").shape == (4, 64, 44)
    names = {"key": "002/nm-02/090", "subject": "002", "condition": "nm-02", "view": "090"}
    assert sample == {**names, "label": 1, "condition_id": 2, "view_id": 1}
    assert GaitDataset(store, split="test").subjects == ("075", "124")
    assert GaitDataset(store, split="all", subjects="002-075").subjects == ("002", "074", "075")
    assert GaitDataset(store, **ds.filters).table["key"] == ds.table["key"]
    assert len(Store(Location(store)).shards["silhouette"]) == 1


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"subjects": 1}, "Unknown subject '1'.*001"),
        ({"conditions": "cl-*"}, "Unknown condition"),
        ({"covariates": "BG"}, "is CCGR's"),
        ({"keys": "001/nm-01"}, "subject/condition/view"),
        ({"subjects": "075"}, "matches none"),
    ],
)
def test_a_wrong_filter_is_named(casia, filters, message):
    with pytest.raises(UsageError, match=message):
        GaitDataset(casia[1], **filters)


def test_each_class_opens_what_it_can(casia, root):
    with pytest.raises(UsageError, match=r"holds CASIA-B, not CCGR.*GaitDataset"):
        CCGR(casia[1])
    options = {"frames": 3, "seed": 5, "modality": "pose"}
    general, ccgr = (
        GaitDataset(root, conditions="BG*", **options),
        CCGR(root, containing="BG", **options),
    )
    one, other = (next(iter(ds.identity_batches(2, 2))) for ds in (general, ccgr))
    assert torch.equal(one["pose"], other["pose"]) and one["condition"] == other["walk"]
    assert one["subject"] == [f"{subject:04d}" for subject in other["subject"].tolist()]


def test_names_are_free_text(ccgr, tmp_path):
    keys = write_named_tree(tmp_path / "tree", ODD, ["1.5 m", "走"], ["a.b"])
    partition = tmp_path / "split.json"
    partition.write_text(json.dumps({"TRAIN_SET": ODD[:4], "TEST_SET": ODD[4:]}))
    store, options = tmp_path / "store", ["--dataset=My lab", "--partition", partition]
    assert ccgr("ingest", tmp_path / "tree", "--to", store, *options).code == 0
    assert_holds(store, keys)
    [shard] = store.glob("silhouette/*.tar")
    samples = list(webdataset.WebDataset(str(shard), shardshuffle=False))
    assert [unquote(sample["__key__"]) for sample in samples] == keys
    assert sorted({json.loads(sample["json"])["subject"] for sample in samples}) == sorted(ODD)
    with tarfile.open(shard) as tar:
        assert "张三/走/a%2Eb.json" in tar.getnames()
    counts = json.loads(ccgr("info", store, "--json", "--subjects=A. N. Other,007").out)
    assert (counts["dataset"], counts["subjects"]) == ("My lab", 2)
    assert "1.5 m" in ccgr("info", store, "--out", tmp_path / "coverage.png").out
    before = store_files(store)
    shutil.rmtree(store / ".ingest")
    next(store.glob("silhouette/*.parquet")).unlink()
    ingest([], store, partition=partition)
    assert store_files(store) == before


NAMES = st.text(st.characters(exclude_characters="/", exclude_categories=["C"]), min_size=1)


@given(st.lists(st.tuples(NAMES, NAMES, NAMES).map("/".join), min_size=1, unique=True))
def test_any_keys_keep_their_text_and_their_ids(texts):
    keys = KeySpace.of(texts)
    codes = keys.parse_all(texts)
    assert keys.format_all(codes).to_pylist() == list(map(keys.format, codes)) == texts
    alone = KeySpace.of(texts[:1])
    assert keys.ids(codes)[0] == alone.ids(alone.parse_all(texts[:1]))[0]
    assert all(unquote(name := tar_key(text)) == text and "." not in name for text in texts)


def test_a_store_that_grows_keeps_its_shards_clips_and_states(tmp_path, small_shards):
    old = write_named_tree(tmp_path / "old", ["010", "020", "030"], CONDITIONS, VIEWS)
    ingest(tmp_path / "old", store := tmp_path / "store", dataset="casia-b")
    options = {"keys": old, "frames": 2, "shuffle": True}
    ds, opened = GaitDataset(store, **options), GaitDataset(store)
    state, clips = ds.state_dict(), [sample["silhouette"] for sample in ds]
    first = (store / "silhouette/0001.tar").read_bytes()
    new = write_named_tree(tmp_path / "new", ["005", "015", "030"], ["aa"], ["045"])
    assert ingest(tmp_path / "new", store).changed == 2
    assert (store / "silhouette/0001.tar").read_bytes() == first
    assert_holds(store, sorted(old + new))
    again = GaitDataset(store, **options)
    again.load_state_dict(state)
    assert all(torch.equal(a["silhouette"], b) for a, b in zip(again, clips, strict=True))
    np.testing.assert_array_equal(opened[old[-1]]["silhouette"], silhouettes_for(old[-1]))


def test_ranks_s3_the_cache_and_derive(casia, s3_server, tmp_path):
    tree, store, keys = casia
    processes.ranks(
        2, "-m", "ccgr_data", "ingest", tree, "--dataset=casia-b", "--to", tmp_path / "s"
    )
    assert store_files(tmp_path / "s") == store_files(store)
    url, options = f"s3://{servers.BUCKET}/casia", {"storage_options": {"endpoint_url": s3_server}}
    ingest(store, url, **options)
    GaitDataset(url, cache=tmp_path / "cache", split="all", **options).download()
    assert_holds(url, keys, cache=tmp_path / "cache", **options)
    derive(url, "area", lambda sample: sample["silhouette"].sum((1, 2)), inputs="sil", **options)
    ingest(url, tmp_path / "back", **options)
    back = GaitDataset(tmp_path / "back", modality=["silhouette", "area"], split="all")
    assert [torch.equal(s["area"], s["silhouette"].sum((1, 2))) for s in back] == [True] * len(keys)
    assert next(iter(back.webdataset()))["__url__"].endswith("silhouette/0001.tar")


def test_derive_fills_shards_whose_subjects_interleave(tmp_path, small_shards):
    for name, subjects in (("a", ["010", "030"]), ("b", ["005", "020"])):
        write_named_tree(tmp_path / name, subjects, CONDITIONS, VIEWS)
        ingest(tmp_path / name, tmp_path / "store", dataset="casia-b")
    derive(tmp_path / "store", "area", lambda s: s["silhouette"].sum((1, 2)), inputs="sil")
    ds = GaitDataset(tmp_path / "store", modality=["silhouette", "area"])
    assert [torch.equal(s["area"], s["silhouette"].sum((1, 2))) for s in ds] == [True] * 24


@pytest.mark.parametrize("start", ["002", "075/bg-01", "075/bg-01/090"])
def test_a_packed_folder_is_a_gap_until_it_is_unpacked(casia, tmp_path, start):
    tree = shutil.copytree(casia[0], tmp_path / "tree")
    archive = shutil.make_archive(tree / start, "gztar", tree / start)
    shutil.rmtree(tree / start)
    [fault] = ingest(tree, tmp_path / "store", dataset="casia-b", skip_bad=True).faults
    assert "still packed" in fault.cause
    assert [gap.key for gap in verify(tmp_path / "store").gaps] == [start]
    shutil.unpack_archive(archive, tree / start, filter="data")
    ingest(tree, tmp_path / "store")
    assert_holds(tmp_path / "store", casia[2])
    assert not verify(tmp_path / "store").gaps


def test_an_unfinished_download_is_a_gap_until_it_ends(casia, tmp_path):
    tree = shutil.copytree(casia[0], tmp_path / "tree")
    [path] = (tree / casia[2][3]).iterdir()
    part = path.rename(f"{path}.part")
    assert ingest(tree, tmp_path / "store", dataset="casia-b", skip_bad=True).faults
    part.rename(path)
    ingest(tree, tmp_path / "store")
    assert not verify(tmp_path / "store").gaps


def put(tree, key, name, array):
    (tree / key).mkdir(parents=True, exist_ok=True)
    (tree / key / name).write_bytes(pickle.dumps(array))


def test_a_failed_ingests_shards_are_no_part_of_another_dataset(tmp_path):
    key, lab = "00001train/00/a", Partition(train=("00001train",))
    put(tmp_path / "tree", key, "a.pkl", silhouettes_for(key).repeat(2, 1).repeat(2, 2))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("ccgr_data.ingest.write.update.commit", lambda *_: 1 / 0)
        ingest(tmp_path / "tree", tmp_path / "store", dataset="grew")
    assert list(tmp_path.glob("store/silhouette/0*"))
    ingest(tmp_path / "tree", tmp_path / "store", dataset="lab", partition=lab)
    assert GaitDataset(tmp_path / "store")[0]["silhouette"].shape[1] == 64


def test_ratios_serve_masks_and_rgb_and_are_an_input_of_fitted_rgb(tmp_path):
    tree, store, keys = tmp_path / "tree", tmp_path / "store", ["000/U0_D0/1", "001/U0_D0/1"]
    for key in keys:
        frames = len(masks := silhouettes_for(key))
        put(tree, key, "1-sils.pkl", masks.repeat(2, 1).repeat(2, 2))
        put(tree, key, "1-rgbs.pkl", np.ones((frames, 3, 32, 32), np.uint8))
        put(tree, key, "1-ratios.pkl", np.full(frames, 0.4))
    ingest(tree, store, dataset="ccpg", files="*[0-9]-sils.pkl")
    fit = {"rgb_size": (16, 8), "rgb_fit": "frame", "picture": True}
    derive(store, "small", lambda sample: sample["rgb"], inputs="rgb", **fit)
    put(tree, keys[1], "1-ratios.pkl", np.full(frames, 0.2))
    ingest(tree, store, files="*[0-9]-sils.pkl", replace=True)
    assert GaitDataset(store, modality="small").table["key"].to_pylist() == keys[:1]


def test_a_joint_store_grows_evenly_and_never_keeps_a_test_subject(casia, tmp_path):
    lab, joint = tmp_path / "lab", tmp_path / "joint"
    ingest(casia[0], lab, dataset="lab", partition=Partition(train=("001", "002")))
    ingest(lab, joint, dataset="joint")
    ingest(casia[0], lab, partition=Partition(train=("001",), test=("002",)))
    with pytest.raises(UsageError, match="trains on lab:002"):
        ingest(lab, joint)
    derive(joint, "area", lambda s: s["silhouette"].sum((1, 2)), inputs="sil")
    with pytest.raises(UsageError, match=r"Only some datasets .* would have area"):
        ingest(casia[1], joint)


def test_a_bad_file_is_a_gap_until_it_is_mended(casia, tmp_path):
    tree, key = shutil.copytree(casia[0], tmp_path / "tree"), casia[2][3]
    [path] = (tree / key).iterdir()
    path.write_bytes(b"")
    report = ingest(tree, tmp_path / "store", dataset="casia-b", skip_bad=True)
    assert [gap.key for gap in (*report.faults, *verify(tmp_path / "store").gaps)] == [key, key]
    path.write_bytes(pickle.dumps(silhouettes_for(key)))
    ingest(tree, tmp_path / "store")
    assert store_files(tmp_path / "store") == store_files(casia[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give --dataset: casia-b"),
        ({"dataset": "sustech1k"}, r"needs --partition: its SUSTech1K\.json"),
        ({"dataset": "gait3d"}, r"Gait3D\.json"),
        ({"dataset": "casia"}, "not one of.*casia-b.*needs --partition"),
        ({"dataset": "../up"}, "no / or :"),
        ({"dataset": "lab", "partition": Partition(train=["1"], test=["075"])}, "Leading zeros"),
        ({"dataset": "lab", "partition": Partition(train=["001"], test=["001"])}, "in both"),
        ({"dataset": "grew"}, "Leading zeros|names none"),
        ({"dataset": "casia-b", "mini": True}, "does not take --mini"),
    ],
)
def test_what_is_missing_is_asked_for(casia, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        ingest(casia[0], tmp_path / "store", **options)
    assert not store_files(tmp_path)


def test_a_dataset_is_not_advised_into_its_own_folder(casia):
    with pytest.raises(DataError, match=f"--dataset NAME.*\n.*ingest {casia[0]} --to ROOT"):
        GaitDataset(casia[0])


def test_two_datasets_never_share_a_store_by_accident(casia, root, tmp_path):
    store = shutil.copytree(casia[1], tmp_path / "store")
    for sources, options in [(root, {}), (casia[0], {"dataset": "casia-b*"})]:
        with pytest.raises(UsageError, match="holds CASIA-B, and this would add"):
            ingest(sources, store, **options)
    with pytest.raises(UsageError, match="Name it with --dataset"):
        ingest([root, store], tmp_path / "both")
    with pytest.raises(UsageError, match="the same people"):
        ingest([casia[1], store], tmp_path / "both", dataset="both")


def test_a_joint_store_has_the_training_subjects_under_their_datasets(casia, root, tmp_path):
    report = ingest([root, casia[1]], tmp_path / "both", dataset="both")
    ds, ccgr = GaitDataset(tmp_path / "both", split="all"), CCGR(root)
    assert ds.subjects == ds.qualified_subjects == GaitDataset(tmp_path / "both").subjects
    assert ds.subjects == GaitDataset(casia[1]).qualified_subjects + ccgr.qualified_subjects
    assert (report.dataset, ds.dataset.joins) == ("both", ("ccgr", "casia-b"))
    for sample in ds:
        dataset, _, key = sample["key"].partition(":")
        expected = trees.expected(key, "silhouette") if dataset == "ccgr" else silhouettes_for(key)
        np.testing.assert_array_equal(sample["silhouette"], expected)
    ingest(casia[1], tmp_path / "in-turn", dataset="both")
    ingest([root, casia[1]], tmp_path / "in-turn")
    assert GaitDataset(tmp_path / "in-turn").contents_digest() == ds.contents_digest()
    ingest(tmp_path / "both", tmp_path / "copy")
    assert store_files(tmp_path / "copy") == store_files(tmp_path / "both")
