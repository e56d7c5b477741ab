import io
import pickle
import shutil
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
import webdataset as wds
from torch.utils.data import DataLoader

import ccgr_data
from ccgr_data import CCGR, DataError, Frames, UsageError, catalog, collate
from ccgr_data.ingest import ingest
from ccgr_data.store import Location
from tests import processes, trees
from tests.loading.checks import digest, digests, keys
from tests.trees import KEYS, TRAIN_KEYS, array_for, expected, put

ALL = ["silhouette", "parsing", "pose"]


def test_stored_values_come_back_exactly(root):
    samples = list(CCGR(root, modality=ALL, split="all"))
    assert keys(samples) == KEYS
    for sample in samples:
        for modality in ALL:
            wanted = torch.from_numpy(expected(sample["key"], modality))
            torch.testing.assert_close(sample[modality], wanted, rtol=0, atol=0)


def test_dir_lists_the_public_names():
    assert {"CCGR", "collate", "evaluate"} < set(dir(ccgr_data))
    assert all(hasattr(ccgr_data, name) for name in dir(ccgr_data))


@pytest.mark.parametrize("mini", [False, True])
def test_a_dataset_knows_whether_it_is_mini(tmp_path, mini):
    ingest([trees.write_tree(tmp_path / "tree", KEYS[:1])], Location(tmp_path / "store"), mini=mini)
    assert CCGR(tmp_path / "store").mini is mini


def test_samples_is_the_same_pass_on_any_threads(root):
    first, second = (CCGR(root, frames=3, shuffle=True) for _ in range(2))
    assert digests(first.samples(threads=3)) + digests(first) == digests(second) + digests(second)


def test_test_subjects_are_left_out_by_default(root):
    assert keys(CCGR(root)) == TRAIN_KEYS


def test_a_samples_fields_agree_with_the_table(root):
    ds = CCGR(root, split="all", covariates=["nm", "TC-BG"])
    for sample, row in zip(ds, ds.table.to_pylist(), strict=True):
        length = len(sample.pop("silhouette"))
        unknown = {"age": row["age"] or -1, "gender": row["gender"] or "unknown"}
        assert sample | {"silhouette_length": length} == row | unknown
        assert ds.subjects[sample["label"]] == sample["subject"]
    sample = ds["0002/NM2/overhead"]
    del sample["silhouette"]
    assert sample == {
        "key": "0002/NM2/overhead", "subject": 2, "label": 1, "covariate": "NM", "walk": "NM2",
        "view": "overhead", "age": 25, "gender": "male", "covariate_id": 17, "walk_id": 18,
        "view_id": 32,
    }  # fmt: skip


def test_every_batch_has_positions_in_the_catalogs_tables(root):
    ds = CCGR(root, frames=2)
    tables = {"covariate": catalog.COVARIATES, "walk": catalog.WALKS, "view": catalog.VIEWS}
    for stream in (
        ds.batches(40),
        ds.identity_batches(3, 4),
        DataLoader(ds, 9, collate_fn=collate),
    ):
        batch = next(iter(stream))
        for name, table in tables.items():
            assert batch[f"{name}_id"].dtype == batch["label"].dtype == torch.int64
            assert [table[number].name for number in batch[f"{name}_id"]] == list(batch[name])


def test_a_dataset_describes_itself(root):
    ds = CCGR(root, modality=["pose", "sil"], covariates="bg", keys=pa.chunked_array([KEYS[:3]]))
    assert list(ds.modalities) == ["pose", "silhouette"]
    assert ds.filters == {"split": ["train"], "covariates": ["BG"], "keys": KEYS[:3]}
    assert keys(CCGR(root, **ds.filters)) == KEYS[:3]
    assert (ds.people, ds.resampled) == (trees.PEOPLE, 0)
    assert ds.frame_shapes() == {
        "pose": {(17, 3): (3, KEYS[0])},
        "silhouette": {(6, 64): (3, KEYS[0])},
    }


def test_the_digest_of_contents_follows_the_values_and_not_the_codec(tmp_path):
    tree = trees.write_tree(tmp_path / "tree", KEYS[:3], ["silhouette"])
    for codec in ("lz4", "zstd"):
        ingest([tree], Location(tmp_path / codec), codec=codec)
    before = CCGR(tmp_path / "lz4")
    assert before.contents_digest() == CCGR(tmp_path / "zstd").contents_digest()
    put(tree, KEYS[1], "silhouette", 255 - array_for(KEYS[1], "silhouette"))
    ingest([tree], Location(tmp_path / "zstd"), replace=True)
    assert CCGR(tmp_path / "zstd").contents_digest() != before.contents_digest()
    assert CCGR(tmp_path / "zstd").lengths_digest() == before.lengths_digest()


@pytest.mark.parametrize(
    ("filters", "test"),
    [
        ({"containing": "BG"}, lambda key: "/BG" in key),
        ({"excluding": ["TC", "CL"]}, lambda key: "TC" not in key and "CL" not in key),
        ({"subjects": [2, 164]}, lambda key: key[:4] in ("0002", "0164")),
        ({"views": "over.avi"}, lambda key: "overhead" in key),
        ({"layers": 1, "angles": [90]}, lambda key: "L1-090" in key),
        ({"age": (10, 25)}, lambda key: key < "0003"),
        ({"age": ">60"}, lambda key: key[:4] == "0134"),
        ({"gender": "female"}, lambda key: key[:4] == "0001"),
        ({"keys": [KEYS[9], "1/BG1/0_3.avi"]}, lambda key: key in (KEYS[0], KEYS[9])),
        ({"keys": pa.array(KEYS[2:4])}, lambda key: key in KEYS[2:4]),
        ({"preset": "A"}, lambda key: "L1" in key and "TC" not in key),
        ({"preset": "covariates-1"}, lambda key: "NM" in key),
    ],
)
def test_filters(root, filters, test):
    assert keys(CCGR(root, **filters)) == list(filter(test, TRAIN_KEYS))


def test_a_draw_is_made_from_the_whole_store_before_other_filters(tmp_path):
    trees.write_tree(tmp_path / "tree", KEYS[:20], ["silhouette"])
    trees.write_tree(tmp_path / "tree", KEYS[:10], ["parsing"])
    ingest([tmp_path / "tree"], Location(tmp_path / "store"))
    drawn = keys(CCGR(tmp_path / "store", preset="B2"))
    assert len(drawn) == 8
    assert keys(CCGR(tmp_path / "store", preset="B2", layers=1)) == [k for k in drawn if "L1" in k]
    parsing = keys(CCGR(tmp_path / "store", preset="B2", modality="parsing"))
    assert parsing == [key for key in drawn if key in KEYS[:10]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"covariates": "BGG"}, "Nearest: BG"),
        ({"modality": "rgb"}, "has no rgb. It has: silhouette, parsing, pose"),
        ({"covariate": "BG"}, "Unknown argument 'covariate'. Nearest: covariates"),
        ({"frame": 30}, "Nearest: frames"),
        ({"modality": []}, "Unknown modality"),
        (
            {"subjects": 601},
            r"subjects=601 matches none of the \d+ sequences left by split='train'",
        ),
        ({"frames": 0}, "frames must be a whole number"),
        ({"frames": (40, 20)}, "from 40"),
        ({"rgb_size": 8, "rgb_fit": "fill"}, "Choose from: stretch, frame, person"),
        ({"rgb_fit": "frame"}, "needs a size"),
        ({"modality": "silhouete"}, "has no silhouete. It has: silhouette"),
        ({"keys": [KEYS[0], "0000/BG/L1-000"]}, "A subject is a whole number"),
        ({"keys": pa.array([KEYS[0] + "x", None])}, "Unknown view"),
        ({"keys": []}, "The selection is empty"),
        ({"seed": -1}, "seed must be"),
        ({"rank": 1}, "together"),
        ({"rank": 2, "world_size": 2}, "rank must be"),
        ({"cache_size": "lots"}, "cache size"),
    ],
)
def test_wrong_arguments_are_explained(root, arguments, message):
    with pytest.raises(UsageError, match=message):
        CCGR(root, **arguments)


def test_with_no_store_the_error_says_how_to_make_one():
    with pytest.raises(DataError, match=r"(?s)ccgr ingest.*demo://"):
        CCGR()


def test_indexing(root):
    ds = CCGR(root, frames=2, shuffle=True)
    assert (len(ds), ds[-1]["key"], ds[np.int64(1)]["key"]) == (
        len(TRAIN_KEYS),
        TRAIN_KEYS[-1],
        KEYS[1],
    )
    assert ds["1\\BG1\\0_3.avi"]["key"] == KEYS[0]
    for _ in range(2):
        assert all(digest(ds[sample["key"]]) == digest(sample) for sample in ds)
    with pytest.raises(IndexError):
        ds[len(ds)]
    with pytest.raises(KeyError, match="split='train'"):
        ds["0601/BG/L1-000"]


def test_modalities_get_the_same_frames_and_images_are_cropped(root):
    for sample in CCGR(root, modality=ALL, frames=5, crop=True):
        whole = {modality: expected(sample["key"], modality) for modality in ALL}
        picks = [
            np.flatnonzero((whole["pose"] == p).all((1, 2)))[0] for p in sample["pose"].numpy()
        ]
        for modality in ("silhouette", "parsing"):
            np.testing.assert_array_equal(sample[modality], whole[modality][picks, :, 10:54])


@pytest.fixture
def ragged(tmp_path):
    trees.write_tree(tmp_path / "tree", KEYS[:3], ["silhouette", "pose"])
    trees.write_tree(tmp_path / "tree", KEYS[3:5], ["silhouette"])
    put(tmp_path / "tree", KEYS[0], "silhouette", np.indices((4, 6, 64))[0])
    put(tmp_path / "tree", KEYS[0], "pose", np.indices((12, 56), float)[0])
    ingest([tmp_path / "tree"], Location(tmp_path / "store"))
    return lambda **arguments: CCGR(
        tmp_path / "store", modality=["silhouette", "pose"], **arguments
    )


def test_missing_and_unequal_modalities(ragged):
    assert keys(ragged()) == KEYS[:3]
    assert ragged().resampled == 1
    assert "2 left out for lack of pose" in repr(ragged())
    with pytest.raises(UsageError, match="1 of 3 sequences differ in length"):
        ragged(frames=2)
    assert keys(ragged(frames=2, unequal="skip")) == KEYS[1:3]
    sample = ragged(frames=Frames(4, ordered=True), unequal="resample")[0]
    assert sample["silhouette"][:, 0, 0].tolist() == [0, 1, 2, 3]
    assert sample["pose"][:, 0, 0].tolist() == [1, 4, 7, 10]


def test_torchs_default_collate_and_ours(root):
    batch = next(iter(DataLoader(CCGR(root, modality=ALL, frames=4), batch_size=len(TRAIN_KEYS))))
    assert batch["pose"].shape == (len(TRAIN_KEYS), 4, 17, 3)
    ds = CCGR(root, modality=ALL)
    assert digests(DataLoader(ds, 7, collate_fn=collate)) == digests(ds.batches(7))
    assert digests(DataLoader(ds, 7, collate_fn=collate, num_workers=1)) == digests(ds.batches(7))


def test_a_sample_may_be_changed_in_place(root):
    ds = CCGR(root)
    ds[0]["silhouette"].zero_()
    assert ds[0]["silhouette"].any()


def test_damage_names_the_shard_and_key_and_is_never_skipped(root, tmp_path):
    shard = shutil.copytree(root, tmp_path / "store") / "silhouette/0002.tar"
    data = bytearray(shard.read_bytes())
    data[1600] ^= 1
    shard.write_bytes(data)
    samples = iter(CCGR(tmp_path / "store"))
    with pytest.raises(DataError, match=r"0002/BG/L1-000 from .*0002\.tar: its checksum"):
        list(samples)
    with pytest.raises(UsageError, match="has failed"):
        next(samples)
    shard.write_bytes(data[:5000])
    with pytest.raises(DataError, match="has 5,000 bytes and should have"):
        CCGR(tmp_path / "store")["0002/CL/L1-000"]


def test_the_webdataset_pipeline_gives_the_same_samples(root):
    arguments = {"frames": 3, "shuffle": True, "covariates": "NM"}
    pipeline = CCGR(root, **arguments).webdataset()
    assert isinstance(pipeline, wds.DataPipeline)
    assert digests(pipeline) == digests(CCGR(root, **arguments))
    names = DataLoader(CCGR(root).webdataset().to_tuple("__key__"), None, num_workers=2)
    assert digests(CCGR(root).webdataset().decode("rgb")) == digests(CCGR(root))
    assert sorted(name for [name] in names) == sorted(TRAIN_KEYS)


def test_the_index_has_no_python_object_for_each_sequence(root):
    def objects(ds):
        pickler = pickle.Pickler(io.BytesIO())
        pickler.dump(ds)
        return len(pickler.memo.copy())

    assert abs(objects(CCGR(root, split="all")) - objects(CCGR(root, split="test"))) < 5


@pytest.mark.skipif(sys.platform == "win32", reason="sets a POSIX limit")
def test_4000_shards_under_a_limit_of_256_open_files(tmp_path):
    modalities = [*ALL, "rgb"]
    for subject in range(1, 1001):
        for modality in modalities:
            put(tmp_path / "tree", f"{subject:04d}/BG/L1-000", modality, array_for("", modality, 1))
    script = f"""
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
import ccgr_data
from ccgr_data import CCGR
from ccgr_data.ingest import ingest
from ccgr_data.store import Location
ingest(["tree"], Location("store"))
ds = CCGR("store", modality={modalities}, split="all", shuffle=True)
print(sum(len(batch["key"]) for batch in ds.batches(500)))
"""
    assert processes.python("-c", script, cwd=tmp_path).strip() == "1000"
