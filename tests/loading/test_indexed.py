import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, random_split

from ccgr_data import CCGR, UsageError, collate
from tests.loading.checks import digests, keys
from tests.trees import TRAIN_KEYS


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize("view", [lambda ds: ds, CCGR.indexed])
def test_a_split_has_new_clips_in_each_epoch_which_the_seeds_repeat(
    root, view, workers, persistent
):
    def two_epochs(seed):
        torch.manual_seed(0)
        part, _ = random_split(view(CCGR(root, frames=8, seed=seed)), [0.2, 0.8])
        loader = DataLoader(part, 4, num_workers=workers, persistent_workers=persistent)
        return digests(loader), digests(loader)

    first, second = two_epochs(0)
    assert all(a[0] == b[0] and a[1] != b[1] for a, b in zip(first, second, strict=True))
    assert two_epochs(0) == (first, second) != two_epochs(1)


@pytest.mark.parametrize("which", [0, TRAIN_KEYS[0]])
def test_a_sequence_drawn_twice_has_two_clips(root, which):
    torch.manual_seed(0)
    [batch] = DataLoader(Subset(CCGR(root, frames=30), [which] * 4), 4)
    assert len(batch["silhouette"].unique(dim=0)) == 4


@pytest.mark.parametrize("shuffle", [False, True])
def test_len_is_what_a_rank_gets(root, shuffle):
    for rank in range(4):
        ds = CCGR(root, shuffle=shuffle, rank=rank, world_size=4)
        loader = DataLoader(ds, 4, collate_fn=collate)
        assert (len(ds), len(loader)) == (len(keys(ds)), len(digests(loader)))


def test_on_several_ranks_positions_belong_to_indexed(root):
    ds = CCGR(root, rank=1, world_size=2)
    for index in (lambda: ds[0], lambda: ds[:2], lambda: random_split(ds, [0.5, 0.5])[0][0]):
        with pytest.raises(UsageError, match=r"ds\.indexed\(\)"):
            index()
    assert ds[TRAIN_KEYS[0]]["key"] == TRAIN_KEYS[0]
    whole = ds.indexed()
    assert not isinstance(whole, IterableDataset)
    assert keys(whole) == whole.table["key"].to_pylist() == TRAIN_KEYS
    assert digests(DataLoader(whole, 7, collate_fn=collate)) == digests(CCGR(root).batches(7))


@pytest.mark.parametrize("part", [slice(3), slice(-2, None), slice(None, None, -9), slice(5, 5)])
def test_slices_are_lists_of_samples(root, part):
    assert digests(CCGR(root)[part]) == digests(CCGR(root))[part]


def test_a_subclasss_own_indexing_is_used_by_a_dataloader(root):
    class Labels(CCGR):
        def __getitem__(self, which):
            return super().__getitem__(which)["label"]

    assert next(iter(DataLoader(Subset(Labels(root), [0, -1]), 2))).tolist() == [0, 4]
