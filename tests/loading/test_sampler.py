"""`sampled_batches`, and `seek` on both endless streams."""

import json
import threading
import time
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from ccgr_data import CCGR, UsageError
from tests.loading.checks import digest, take


def uneven(ds, step, rng):
    return rng.choice(len(ds.table), 3 + step % 4)


def stream(root, **options):
    return CCGR(root, frames=3, seed=9, **options).sampled_batches(uneven)


def test_batch_n_has_the_rows_that_the_sampler_gives_for_the_seed_and_n(root):
    ds = CCGR(root, frames=3, seed=9)
    for step, batch in enumerate(islice(ds.sampled_batches(uneven), 5)):
        rows = ds.table.take(uneven(ds, step, np.random.default_rng((9, step))))
        assert batch["key"] == rows["key"].to_pylist()
        assert batch["view_id"].tolist() == rows["view_id"].to_pylist()
    assert take(ds.sampled_batches(uneven), 3) != take(stream(root), 3)  # a second stream


def test_a_row_drawn_twice_gives_two_clips(root):
    ds = CCGR(root, frames=8)
    longest = int(np.argmax(ds.table["silhouette_length"]))
    clips = next(iter(ds.sampled_batches(lambda *_: [longest] * 2)))["silhouette"]
    assert not torch.equal(*clips)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_share_each_batch(root, ranks):
    streams = [stream(root, rank=rank, world_size=ranks) for rank in range(ranks)]
    for whole, *parts in islice(zip(stream(root), *streams, strict=True), 5):
        assert torch.equal(whole["silhouette"], torch.cat([part["silhouette"] for part in parts]))


def test_it_resumes_from_every_step_on_other_ranks_and_workers(root):
    unbroken, first = take(stream(root), 7), stream(root, rank=1, world_size=3)
    for step, _ in enumerate(islice(first, 4), 1):
        resumed = stream(root)
        resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert take(DataLoader(resumed, None, num_workers=step % 3), 3) == unbroken[step:][:3]


def test_a_stateful_dataloader_resumes_it(root):
    first, resumed = (StatefulDataLoader(stream(root), None, num_workers=2) for _ in range(2))
    take(first, 3)
    resumed.load_state_dict(first.state_dict())
    assert take(resumed, 3) == take(stream(root), 6)[3:]


@pytest.mark.parametrize("make", [stream, lambda root: CCGR(root, frames=3).identity_batches(2, 3)])
def test_seek_moves_forwards_and_back(root, make):
    unbroken, moved = take(make(root), 8), make(root)
    for step in (5, 0, 3):
        moved.seek(step)
        assert moved.state_dict()["position"] == step
        assert take(moved, 3) == unbroken[step : step + 3]
    with pytest.raises(UsageError, match="step must be"):
        moved.seek(-1)


def test_a_sampler_need_not_be_thread_safe_and_may_reuse_its_array(root):
    steps, rows, running = [], np.zeros(2, np.int64), threading.Lock()

    def sampler(ds, step, rng):
        assert running.acquire(blocking=False)
        time.sleep(0.002)
        steps.append(step)
        rows[:] = step % len(ds.table)
        running.release()
        return rows

    ds = CCGR(root)
    keys = [batch["key"][0] for batch in islice(ds.sampled_batches(sampler, threads=4), 12)]
    assert keys == ds.table["key"].to_pylist()[:12]
    assert steps[:12] == list(range(12))


def test_a_sampler_fails_at_its_own_step_and_not_while_reading_ahead(root):
    plan = [[0, 1], [2, 3], [4]]
    batches = iter(CCGR(root).sampled_batches(lambda ds, step, rng: plan[step]))
    assert [len(digest(next(batches))[0]) for _ in plan] == [2, 2, 1]
    with pytest.raises(IndexError):
        next(batches)


@pytest.mark.parametrize("rows", [[2, 0], (2, 0), range(2, -1, -2), torch.tensor([2, 0])])
def test_rows_come_in_any_sequence(root, rows):
    ds = CCGR(root)
    batch = next(iter(ds.sampled_batches(lambda *_: rows)))
    assert batch["key"] == ds.table["key"].take([2, 0]).to_pylist()


@pytest.mark.parametrize(
    ("rows", "shown"),
    [
        (None, "None"),
        (3, "3"),
        ({1, 2}, "a set"),
        ([], "0 rows"),
        ([[0, 1], [2, 3]], r"an array of shape \(2, 2\)"),
        ([[0, 1], [2]], r"values such as \[0, 1\]"),
        ([True, False], "a mask"),
        ([0.0], "values such as 0.0"),
        (["0001/BG/L1-000"], "values such as '0001/"),
        ([0, -1], "row -1"),
        ([0, 10**6], "row 1000000"),
    ],
)
def test_a_bad_return_value_is_named(root, rows, shown):
    with pytest.raises(UsageError, match=f"At step 0, <lambda> returned {shown}"):
        next(iter(CCGR(root).sampled_batches(lambda *_: rows)))


def test_what_cannot_work_is_refused(root):
    with pytest.raises(UsageError, match="A sampler is a function"):
        CCGR(root).sampled_batches(torch.utils.data.SequentialSampler(range(3)))
    with pytest.raises(UsageError, match="3 sequences cannot be shared among 4 ranks"):
        next(iter(stream(root, rank=0, world_size=4)))
    with pytest.raises(UsageError, match=r"stream: 'sampled_batches\(uneven\)' in the state"):
        CCGR(root, frames=3).identity_batches(2, 2).load_state_dict(stream(root).state_dict())
