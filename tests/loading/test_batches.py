from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from ccgr_data import CCGR, UsageError
from tests.loading.checks import digest, digests, take
from tests.trees import TRAIN_KEYS, expected

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def test_whole_sequences_are_padded_with_zeros(root):
    stream = CCGR(root, modality=["parsing", "pose"]).batches(16)
    batches = list(stream)
    assert len(batches) == len(stream)
    assert [key for batch in batches for key in batch["key"]] == TRAIN_KEYS
    for batch in batches:
        for name in ("parsing", "pose"):
            for key, clip, length in zip(
                batch["key"], batch[name], batch[f"{name}_length"], strict=True
            ):
                np.testing.assert_array_equal(clip[:length], expected(key, name))
                assert not clip[length:].any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("transform", [None, dict])
def test_float_batches_are_scaled_on_the_device(root, device, dtype, transform):
    arguments = {"modality": ["silhouette", "pose"], "frames": (2, 6), "crop": True}
    plain = CCGR(root, **arguments).batches(9)
    floats = CCGR(root, transform=transform, **arguments).batches(9, device=device, dtype=dtype)
    for raw, batch in zip(plain, floats, strict=True):
        assert batch["silhouette"].device.type == batch["label"].device.type == device
        assert batch["silhouette_length"].is_cpu
        scaled = raw["silhouette"].to(torch.promote_types(dtype, torch.float32)) / 255
        assert torch.equal(batch["silhouette"].cpu(), scaled.to(dtype))
        assert torch.equal(batch["pose"].cpu(), raw["pose"])


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_that_is_kept_is_never_overwritten(root, device):
    kept, seen = [], []
    for batch in islice(CCGR(root, frames=4).identity_batches(3, 4, device=device), 40):
        kept.append(batch["silhouette"][1:])
        seen.append(batch["silhouette"][1:].clone())
    assert all(map(torch.equal, kept, seen))


@pytest.mark.cuda
def test_a_batch_is_not_reused_while_the_gpu_still_needs_it(root):
    ds, sums = CCGR(root, frames=4), []
    ds.set_epoch(0)
    for batch in islice(ds.identity_batches(3, 4, device="cuda"), 50):
        torch.cuda._sleep(10_000_000)  # the host runs far ahead of the GPU
        sums.append(batch["silhouette"].sum())
    on_cpu = [batch["silhouette"].sum() for batch in islice(ds.identity_batches(3, 4), 50)]
    assert torch.stack(sums).tolist() == torch.stack(on_cpu).tolist()


def test_identity_batches_are_sampled_as_the_paper_does(root):
    sizes, drawn = Counter(key[:4] for key in TRAIN_KEYS), Counter()
    for batch in islice(CCGR(root, frames=1).identity_batches(2, 4), 500):
        groups = [batch["key"][:4], batch["key"][4:]]
        [first], [second] = ({key[:4] for key in group} for group in groups)
        assert first != second
        for subject, group in zip((first, second), groups, strict=True):
            assert len(set(group)) == 4 or sizes[subject] < 4
        drawn.update(batch["key"])
    assert drawn.keys() == set(TRAIN_KEYS)
    for subject in sizes:  # uniform over subjects, however many sequences each has
        assert 600 < sum(n for key, n in drawn.items() if key.startswith(subject)) < 1000


def test_too_few_sequences_are_drawn_with_replacement_and_different_clips(root):
    batch = next(iter(CCGR(root, subjects=3, frames=3).identity_batches(1, 16)))
    assert (len(batch["key"]), len(set(batch["key"]))) == (16, 2)
    assert len(batch["silhouette"].unique(dim=0)) > 2


def test_too_few_subjects_is_a_message_with_both_numbers(root):
    with pytest.raises(UsageError, match=r"P = 8 .* has 3"):
        CCGR(root, subjects=[1, 2, 3]).identity_batches(8, 16)


@pytest.mark.parametrize(("threads", "workers"), [(1, 0), (3, 0), (2, 2), (1, 3)])
def test_threads_and_workers_change_nothing(root, threads, workers):
    def streams(threads):
        ds = CCGR(root, frames=(2, 5), shuffle=True, seed=3)
        return ds.identity_batches(3, 4, threads=threads), ds.batches(7, threads=threads)

    for alone, shared in zip(streams(None), streams(threads), strict=True):
        assert take(DataLoader(shared, None, num_workers=workers), 12) == take(alone, 12)


@pytest.mark.parametrize("world_size", [2, 5])
def test_ranks_take_disjoint_shares_of_the_same_batch(root, world_size):
    def batches(**rank):
        return islice(CCGR(root, frames=3, **rank).identity_batches(3, 4), 4)

    shares = [batches(rank=rank, world_size=world_size) for rank in range(world_size)]
    for whole, *parts in zip(batches(), *shares, strict=True):
        assert [key for part in parts for key in part["key"]] == whole["key"]
        assert torch.equal(torch.cat([part["silhouette"] for part in parts]), whole["silhouette"])


def test_seeds_matter_and_streams_do_not_repeat(root):
    def stream(seed):
        return CCGR(root, frames=3, seed=seed).identity_batches(3, 4)

    resumed = stream(0)
    assert take(resumed, 2) + take(resumed, 2) == take(stream(0), 4) != take(stream(1), 4)
    loader = DataLoader(stream(0), None, num_workers=2)
    assert take(loader, 2) != take(loader, 2)


def test_a_transform_runs_on_each_sample(root):
    def invert(sample):
        return sample | {"silhouette": 255 - sample["silhouette"], "extra": sample["label"] + 1}

    plain = next(iter(CCGR(root, frames=2).batches(30)))
    changed = next(iter(CCGR(root, frames=2, transform=invert).batches(30)))
    assert torch.equal(changed["silhouette"], 255 - plain["silhouette"])
    assert torch.equal(changed["extra"], plain["label"] + 1)
    assert digest(CCGR(root, transform=invert)[0]) == digests(CCGR(root, transform=invert))[0]


def test_each_new_identity_stream_differs_until_set_epoch_pins_it(root):
    def new(ds, workers=0):
        return take(DataLoader(ds.identity_batches(2, 2), None, num_workers=workers), 3)

    ds = CCGR(root, frames=3)
    loader = DataLoader(ds.identity_batches(2, 2), None, num_workers=1)
    seen = [take(loader, 3), take(loader, 3), new(ds), new(ds, 2)]
    assert seen[0] == new(CCGR(root, frames=3))
    assert len(set(map(str, seen))) == 4
    made_earlier = ds.identity_batches(2, 2)
    ds.set_epoch(5)
    assert new(ds) == new(ds, 2) == take(made_earlier, 3) not in seen
    ds.set_epoch(0)
    assert new(ds) == seen[0]


def test_the_stream_after_a_resumed_one_is_that_of_the_unbroken_run(root):
    unbroken, resumed = CCGR(root, frames=3), CCGR(root, frames=3)
    streams = [unbroken.identity_batches(2, 2) for _ in range(4)]
    resumed.identity_batches(2, 2).load_state_dict(streams[2].state_dict())
    assert take(resumed.identity_batches(2, 2), 2) == take(streams[3], 2)


@pytest.mark.parametrize("kind", [torch.Tensor.bfloat16, torch.Tensor.numpy, torch.Tensor.bool])
def test_a_transforms_own_fields_are_padded_like_the_frames(root, kind):
    def add(sample):
        area = kind(sample["silhouette"][:, 0, :2] | 1)
        return sample | {"area": area, "more": {"area": area}, "steps": area[1:]}

    batch = next(iter(CCGR(root, transform=add).batches(9)))
    real = torch.arange(batch["area"].shape[1]) < batch["silhouette_length"][:, None]
    wanted = torch.as_tensor(kind((batch["silhouette"][:, :, 0, :2] | 1) * real[..., None]))
    assert not real.all()
    assert all(torch.equal(area, wanted) for area in (batch["area"], batch["more"]["area"]))
    assert torch.equal(batch["steps_length"], batch["silhouette_length"] - 1)
    with pytest.raises(UsageError, match="got area as a list of"):
        list(CCGR(root, transform=lambda s: s | {"area": [0] * len(s["silhouette"])}).batches(9))


def test_a_transform_that_raises_stop_iteration_does_not_end_the_pass(root):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(CCGR(root, transform=lambda _: next(iter(()))).batches(9))


@pytest.mark.parametrize(
    "arguments", [{"dtype": torch.int32}, {"device": "gpu"}, {"device": "cuda:99"}, {"threads": 0}]
)
def test_wrong_arguments_are_refused_at_once(root, arguments):
    with pytest.raises(UsageError, match=next(iter(arguments))):
        CCGR(root).batches(4, **arguments)
