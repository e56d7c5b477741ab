"""What a seed gives, as literal values. Published runs rely on these: never change them."""

import shutil
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from ccgr_data import CCGR, Frames
from ccgr_data.ingest import ingest
from ccgr_data.store import Location
from tests import trees

FORMAT_1_STORE = Path(__file__).parents[1] / "store/format-1"
FORMAT_2_STORE = Path(__file__).parents[1] / "store/format-2"
OLD_KEYS = ["0001/BG/L1-090", "0001/NM2/overhead", "0601/CL/L4-045"]
KEYS = [
    f"{subject:04d}/{walk}/{view}"
    for subject in (1, 2, 3)
    for walk in ("BG", "NM1")
    for view in ("L1-000", "overhead")
]


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """Opens a store in which every pixel holds 100 plus the number of its frame."""
    folder = tmp_path_factory.mktemp("numbered")
    for place, key in enumerate(KEYS):
        frames = 100 + np.indices((2 + 3 * place, 6, 64), np.uint8)[0]
        trees.put(folder / "tree", key, "parsing", frames)
    ingest([folder / "tree"], Location(folder / "store"))
    return partial(CCGR, folder / "store", modality="parsing")


def clips(batches):
    """Each clip as its key and the numbers of its frames."""
    return [
        (key, (clip[:length, 0, 0] - 100).tolist())
        for batch in batches
        for key, clip, length in zip(
            batch["key"], batch["parsing"], batch["parsing_length"], strict=True
        )
    ]


def test_the_first_identity_batches(numbered):
    stream = numbered(frames=(2, 4), seed=7).identity_batches(2, 2)
    assert clips(islice(stream, 2)) == [
        ("0002/NM1/L1-000", [14, 18, 16]),
        ("0002/NM1/overhead", [12, 1, 20, 3]),
        ("0001/BG/overhead", [1, 0, 3]),
        ("0001/NM1/L1-000", [6, 3, 1]),
        ("0003/BG/L1-000", [21, 12, 11, 8]),
        ("0003/NM1/overhead", [23, 24]),
        ("0002/NM1/overhead", [0, 12, 16, 20]),
        ("0002/BG/L1-000", [1, 4, 6, 3]),
    ]


def test_a_resumed_identity_batch(numbered):
    stream = numbered(frames=Frames(3, ordered=True, slack=2), seed=7).identity_batches(2, 2)
    stream.load_state_dict(stream.state_dict() | {"position": 1000})
    assert clips(islice(stream, 1)) == [
        ("0002/BG/L1-000", [2, 3, 5]),
        ("0002/NM1/overhead", [15, 17, 19]),
        ("0001/BG/overhead", [0, 2, 3]),
        ("0001/NM1/L1-000", [2, 3, 4]),
    ]


def test_two_shuffled_passes(numbered):
    ds = numbered(subjects=[2, 3], views="overhead", frames=3, shuffle=True, seed=7)
    assert clips(ds.batches(3)) == [
        ("0003/NM1/overhead", [22, 26, 14]),
        ("0002/BG/overhead", [16, 7, 11]),
        ("0003/BG/overhead", [12, 16, 22]),
        ("0002/NM1/overhead", [6, 5, 22]),
    ]
    assert clips(ds.batches(3)) == [
        ("0002/NM1/overhead", [11, 21, 18]),
        ("0002/BG/overhead", [7, 11, 0]),
        ("0003/NM1/overhead", [9, 29, 7]),
        ("0003/BG/overhead", [16, 19, 11]),
    ]


def test_one_ranks_share_of_a_shuffled_pass(numbered):
    ds = numbered(frames=2, shuffle=True, seed=7, rank=1, world_size=3)
    assert clips(ds.batches(8)) == [
        ("0001/BG/L1-000", [0, 1]),
        ("0003/NM1/L1-000", [24, 27]),
        ("0002/NM1/overhead", [6, 5]),
        ("0002/NM1/L1-000", [1, 16]),
    ]


@pytest.fixture(params=["as it is", "copied", "copied twice", "upgraded"])
def as_now(request, tmp_path):
    """An old store, after what a user may since have done to it."""

    def change(old):
        if request.param == "as it is":
            return old
        if request.param == "upgraded":
            new = shutil.copytree(old, tmp_path / "new")
            tree = trees.write_tree(tmp_path / "tree", ["0001/CL/L1-000"], ["silhouette", "pose"])
            (tree / "SYNTHETIC.txt").touch()
            ingest([tree], Location(new))
            return new
        ingest([old], Location(tmp_path / "new"))
        if request.param == "copied":
            return tmp_path / "new"
        ingest([tmp_path / "new"], Location(tmp_path / "newer"), codec="zstd")
        return tmp_path / "newer"

    return change


def test_a_state_of_release_2_resumes(as_now):
    ds = CCGR(as_now(FORMAT_2_STORE), modality="pose", split="all", frames=2, keys=OLD_KEYS)
    stream = ds.identity_batches(2, 1)
    stream.load_state_dict(
        {
            "version": 1,
            "epoch": 0,
            "position": 3,
            "stream": "identity_batches(2, 1)",
            "modality": "pose",
            "split": "all",
            "keys": ",".join(OLD_KEYS),
            "data": "3 sequences with digest 9894b2d5974b779d",
            "frames": "2, ordered=False, slack=0",
            "seed": 0,
        }
    )
    batch = next(iter(stream))
    assert (batch["key"], batch["pose"][:, :, 0, 0].tolist()) == (OLD_KEYS[1:], [[1, 52], [53, 2]])


def test_a_new_state_goes_back_to_the_old_store(as_now):
    old, new = (
        CCGR(root, modality="pose", split="all", keys=OLD_KEYS)
        for root in (FORMAT_2_STORE, as_now(FORMAT_2_STORE))
    )
    assert old.contents_digest() == new.contents_digest()
    next(iter(new))
    old.load_state_dict(new.state_dict())
    assert [sample["key"] for sample in old] == OLD_KEYS[1:]


def test_a_version_1_state_of_identity_batches_resumes(as_now):
    ds = CCGR(as_now(FORMAT_1_STORE), keys=OLD_KEYS, split="all", frames=2)
    stream = ds.identity_batches(2, 1)
    stream.load_state_dict(
        {
            "version": 1,
            "epoch": 0,
            "position": 5,
            "stream": "identity_batches(2, 1)",
            "modality": "silhouette",
            "split": "all",
            "data": "3 sequences with digest e9b867a1a0576129",
            "frames": "2, ordered=False, slack=0",
            "seed": 0,
        }
    )
    batch = next(iter(stream))
    assert (batch["key"], batch["silhouette"].sum((2, 3)).tolist()) == (
        ["0601/CL/L4-045", "0001/NM2/overhead"],
        [[32640, 32640], [32640, 32640]],
    )


def test_a_version_1_state_of_a_pass_resumes():
    ds = CCGR(FORMAT_1_STORE, split="all", frames=2, shuffle=True)
    ds.load_state_dict(
        {
            "version": 1,
            "epoch": 1,
            "position": 1,
            "stream": "samples",
            "modality": "silhouette",
            "split": "all",
            "data": "3 sequences with digest e9b867a1a0576129",
            "frames": "2, ordered=False, slack=0",
            "seed": 0,
            "shuffle": True,
            "world_size": 1,
        }
    )
    assert [(sample["key"], sample["silhouette"].sum((1, 2)).tolist()) for sample in ds] == [
        ("0601/CL/L4-045", [32640, 32640]),
        ("0001/NM2/overhead", [32640, 32640]),
    ]
