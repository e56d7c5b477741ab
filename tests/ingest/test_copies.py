"""A store as the source of another."""

import shutil

import pytest
import torch

from ccgr_data import CCGR, UsageError
from ccgr_data.datasets import Partition
from ccgr_data.ingest import derive, ingest
from ccgr_data.store import Location, Store
from ccgr_data.verify import verify
from tests import servers, trees
from tests.store.test_format import FORMAT_1, FORMAT_2
from tests.trees import put, store_files, write_tree

KEYS = trees.KEYS[::9]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """With a subject table, a gallery, a gap and a derived modality."""
    folder = tmp_path_factory.mktemp("original")
    source = write_tree(folder / "tree", KEYS, ["silhouette", "pose"])
    put(source, trees.KEYS[1], "pose", b"")
    options = {"people": trees.PEOPLE, "partition": Partition(gallery=KEYS[-1:]), "mini": True}
    ingest(source, folder / "store", skip_bad=True, **options)
    derive(folder / "store", "half", lambda sample: sample["pose"].half(), inputs="pose")
    return folder / "store"


def test_to_s3_and_back_gives_the_same_files(original, s3_server, tmp_path):
    url, options = f"s3://{servers.BUCKET}/copy", {"endpoint_url": s3_server}
    assert ingest(original, url, storage_options=options).changed
    assert Store(Location(url, options)).codec("pose").name == "zstd"
    assert ingest(original, url, storage_options=options).changed == 0
    ingest(url, tmp_path / "back", storage_options=options)
    assert store_files(tmp_path / "back") == store_files(original)
    assert len(Store(Location(tmp_path / "back")).manifest.gaps) == 1


@pytest.mark.parametrize("old", [FORMAT_1, FORMAT_2])
def test_a_loader_state_resumes_on_the_copy_of_an_old_store(ccgr, tmp_path, old):
    files = store_files(old)
    assert ccgr("ingest", old, "--to", tmp_path / "new").code == 0
    assert store_files(old) == files
    assert verify(tmp_path / "new").ok
    options = {"modality": ["parsing", "pose"], "split": "all", "shuffle": True, "frames": 2}
    before, after = (CCGR(root, **options) for root in (old, tmp_path / "new"))
    assert (after.contents_digest(), after.mini) == (before.contents_digest(), before.mini)
    samples = iter(before)
    next(samples)
    after.load_state_dict(before.state_dict())
    for ours, theirs in zip(after, samples, strict=True):
        assert (ours["key"], ours["age"]) == (theirs["key"], theirs["age"])
        assert torch.equal(ours["parsing"], theirs["parsing"])


def test_a_damaged_member_is_named_and_the_rest_is_copied(original, tmp_path):
    source = shutil.copytree(original, tmp_path / "source")
    data = bytearray((source / "pose/0001.tar").read_bytes())
    data[Store(Location(source)).rows("pose")["offset"][1] + 20] ^= 1
    (source / "pose/0001.tar").write_bytes(data)
    [fault] = trees.faults_of(source, tmp_path / "new")
    assert (fault.key, fault.modality) == (KEYS[1], "pose")
    assert len(CCGR(tmp_path / "new", modality="pose", split="all")) == len(KEYS) - 1
    ingest(original, tmp_path / "new")
    assert store_files(tmp_path / "new") == store_files(original)


def test_copying_into_a_store_adds_to_it(original, tmp_path):
    root = tmp_path / "store"
    ingest(write_tree(tmp_path / "tree", trees.KEYS[1:2], ["pose"]), root, mini=True)
    ingest(original, root)
    assert len(CCGR(root, modality="pose", split="all")) == len(KEYS) + 1
    assert Store(Location(root)).manifest.gaps == ()
    derive(root, "half", lambda sample: sample["pose"].half() / 2, inputs="pose", replace=True)
    with pytest.raises(UsageError, match="made in different ways"):
        ingest(original, root)


def test_what_cannot_be_copied_is_refused(original, tree, tmp_path):
    for sources, root, message in [
        (original, original, "onto itself"),
        ([tree, original], tmp_path, "Ingest it alone"),
        ("memory://nothing", tmp_path, "only a store can be a remote source"),
    ]:
        with pytest.raises(UsageError, match=message):
            ingest(sources, root)
    assert not list(tmp_path.iterdir())


def test_a_download_may_have_a_manifest_of_its_own(tmp_path):
    (write_tree(tmp_path / "tree", KEYS[:1], ["pose"]) / "manifest.json").write_text("{}")
    assert ingest(tmp_path / "tree", tmp_path / "store").changed == 1
