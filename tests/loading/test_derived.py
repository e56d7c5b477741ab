"""Reading derived modalities: loading, checking, counting and drawing them."""

import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from ccgr_data import CCGR, UsageError, collate
from ccgr_data.ingest import derive, ingest
from ccgr_data.store import Location
from ccgr_data.verify import verify
from tests import trees
from tests.loading.checks import digests


def inverse(sample):
    return 255 - sample["silhouette"]


def features(sample):
    return sample["silhouette"][:, :40, :20].half()


def speed(sample):
    return np.where(np.arange(len(sample["pose"])) == 1, np.nan, sample["pose"][:, 0, 0])


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("derived")
    for number, key in enumerate(trees.KEYS[:4]):
        frames = np.random.default_rng(number).integers(0, 256, (5 + number, 64, 64), np.uint8)
        trees.put(folder / "tree", key, "silhouette", frames)
        trees.put(folder / "tree", key, "pose", trees.array_for(key, "pose", 5 + 2 * number))
    ingest([folder / "tree"], Location(folder / "store"))
    derive(folder / "store", "inverse", inverse, inputs="silhouette", picture=True)
    derive(folder / "store", "features", features, inputs="silhouette")
    derive(folder / "store", "speed", speed, inputs="pose")
    return folder / "store"


@pytest.mark.parametrize("frames", [None, 3, (2, 9)])
def test_they_have_the_frames_of_their_source(store, frames):
    def make():
        return CCGR(store, modality=["Inverse", "sil", "features"], frames=frames)

    assert list(make().modalities) == ["inverse", "silhouette", "features"]
    for sample, alone in zip(make(), CCGR(store, modality="inverse", frames=frames), strict=True):
        assert torch.equal(sample["inverse"], inverse(sample))
        assert torch.equal(sample["inverse"], alone["inverse"])
        assert torch.equal(sample["features"], features(sample))
    assert digests(make().batches(3)) == digests(DataLoader(make(), 3, collate_fn=collate))


@pytest.mark.parametrize("transform", [None, dict])
def test_only_pictures_are_cut_and_scaled(store, transform):
    names = ["silhouette", "inverse", "features"]
    ds = CCGR(store, modality=names, frames=3, crop=True, transform=transform)
    [batch] = ds.batches(4, dtype=torch.float32)
    torch.testing.assert_close(batch["inverse"], 1 - batch["silhouette"])
    assert (batch["features"].shape, batch["features"].dtype) == ((4, 3, 40, 20), torch.float16)
    assert batch["features"].max() == 255 and batch["features_length"].tolist() == [3] * 4
    assert [list(shapes) for shapes in ds.frame_shapes().values()][1:] == [[(64, 64)], [(40, 20)]]


def test_they_are_resampled_as_their_source_is(store):
    names = ["silhouette", "inverse", "pose", "speed"]
    with pytest.raises(UsageError, match="3 of 4 sequences differ in length"):
        CCGR(store, modality=["inverse", "speed"], frames=3)
    [batch] = CCGR(store, modality=names, frames=5, unequal="resample").batches(4)
    assert torch.equal(batch["inverse"], inverse(batch))
    known = ~batch["speed"].isnan()
    assert torch.equal(batch["speed"][known], batch["pose"][..., 0, 0][known])


def test_they_verify(store, ccgr):
    result = verify(store)
    assert result.ok and result.coverage["speed"].with_nan == 4
    assert result.coverage["features"].frame_sizes == {"40x20": 4}
    assert "inverse: 4 sequences" in ccgr("verify", store).out


def test_info_says_what_made_them(store, ccgr):
    out = ccgr("info", store).out
    assert "inverse: uint8 pictures, made from silhouette by" in out
    assert "features: float16 arrays" in out
    counted = json.loads(ccgr("info", store, "--modality", "speed", "--json").out)["modalities"]
    assert [own["derived"]["inputs"] for own in counted.values()] == [["pose"]]
    assert "has no sped. It has: " in ccgr("info", store, "--modality", "sped").err


def test_pictures_are_drawn_and_other_arrays_are_not(store, ccgr, tmp_path):
    def sheet(*modality):
        return np.asarray(CCGR(store, modality=modality).show(limit=1, frames=1).convert("L"), int)

    plain, inverted = sheet("silhouette")[-70:-6, 6:70], sheet("inverse")[-70:-6, 6:70]
    assert (plain + inverted == 255).all()
    assert len(sheet("inverse", "features")) == len(sheet("inverse"))
    out = tmp_path / "a.png"
    result = ccgr("show", store, "--modality", "features", "--out", out)
    assert result.code == 2 and "no picture to draw: features is float16 (T, 40, 20)" in result.err
    assert ccgr("show", store, "--modality", "inverse,pose", "--out", out).code == 0
    with Image.open(out) as picture:
        assert picture.height > 128


def test_collating_depends_on_the_samples_alone(store):
    ds = CCGR(store, modality="features", frames=2, transform=lambda sample: {**sample})
    samples = pickle.loads(pickle.dumps(ds[:2]))
    assert collate(samples)["features_length"].tolist() == [2, 2]
    assert collate([{"features": torch.ones(2, 3)}]).keys() == {"features"}
