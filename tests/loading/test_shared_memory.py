"""A DataLoader worker fills its memory again, but never under a batch that is in use."""

from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from ccgr_data import CCGR, collate
from tests.loading.checks import digests


@pytest.fixture(params=sorted(torch.multiprocessing.get_all_sharing_strategies()))
def any_strategy(request):
    usual = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy(request.param)
    yield
    torch.multiprocessing.set_sharing_strategy(usual)


@pytest.mark.usefixtures("any_strategy")
def test_what_is_kept_of_a_batch_never_changes(root):
    def kept(workers):
        stream = CCGR(root, frames=(2, 9)).identity_batches(2, 3)
        batches = islice(DataLoader(stream, None, num_workers=workers), 90)
        return [batch["silhouette"][1:].numpy() for batch in islice(batches, 0, None, 7)]

    for through_workers, plain in zip(kept(2), kept(0), strict=True):
        np.testing.assert_array_equal(through_workers, plain)


def test_padding_is_zero_in_memory_that_was_used_before(root):
    loader = DataLoader(CCGR(root), 3, collate_fn=collate, num_workers=1)
    assert digests(loader) == digests(CCGR(root).batches(3))
