"""Never regenerate tests/store/format-3: it stands for what users have written.

It is a copy of format-2, with frame-addressable silhouettes and a derived modality added.
"""

from pathlib import Path

import torch

from ccgr_data import CCGR
from ccgr_data.store import Location, Store
from ccgr_data.verify import verify

FORMAT_2, FORMAT_3 = (Path(__file__).parent / f"format-{n}" for n in (2, 3))


def test_a_store_of_format_3_opens_whole():
    assert verify(FORMAT_3).ok
    manifest = Store(Location(FORMAT_3)).manifest
    assert (manifest.version, manifest.modalities["ramp"].derived.inputs) == (3, ("silhouette",))
    ds = CCGR(FORMAT_3, modality=["silhouette", "ramp"], split="all")
    assert (len(ds), ds.gallery, ds[0]["age"]) == (3, ("0601/CL/L4-045",), 12)
    for n, sample in enumerate(ds):
        assert torch.equal(sample["silhouette"], frames_from(2 + n).expand(3, 32, 32))
        assert torch.equal(sample["ramp"], ramp(sample["silhouette"]))


def test_picked_frames_are_found_in_it():
    [batch] = CCGR(FORMAT_3, modality=["silhouette", "ramp"], split="all", frames=2).batches(3)
    for n, (clip, derived) in enumerate(zip(batch["silhouette"], batch["ramp"], strict=True)):
        assert set(clip.unique().tolist()) < {2 + n, 3 + n, 4 + n}
        assert torch.equal(derived, ramp(clip))


def test_it_remembers_the_store_that_it_was_copied_from():
    old, new = (
        CCGR(root, modality=["parsing", "pose"], split="all") for root in (FORMAT_2, FORMAT_3)
    )
    assert new.contents_digest() == old.contents_digest()
    next(iter(old))
    new.load_state_dict(old.state_dict())
    assert [sample["key"] for sample in new] == ["0001/NM2/overhead", "0601/CL/L4-045"]


def frames_from(first):
    return torch.arange(first, first + 3, dtype=torch.uint8)[:, None, None]


def ramp(silhouettes):
    return (silhouettes[:, :1, :1] + torch.arange(600).reshape(2, 300)).half()
