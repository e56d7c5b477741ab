import hashlib
import json
import shutil
from itertools import islice

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from ccgr_data import CCGR, UsageError, collate
from ccgr_data.ingest import ingest
from ccgr_data.store import Location, Store
from tests import trees
from tests.loading.checks import digest, digests, take

SMALL = {"subjects": [3, 164], "frames": 3, "shuffle": True}


def run(make, epochs, state=None):
    """(epoch, item, state after it) for each item, and (epoch, None, state) at each epoch's end."""
    loader, steps = make(), []
    if state:
        loader.load_state_dict(state)
    for epoch in epochs:
        steps += [(epoch, digest(item), loader.state_dict()) for item in loader]
        steps.append((epoch + 1, None, loader.state_dict()))
    return steps


def check_resuming_from_every_step(make, stride=1):
    unbroken = run(make, range(4))
    places = [n for n, (epoch, _, _) in enumerate(unbroken) if epoch == 0][::-stride]
    for place in [*places, max(places) + 1]:
        epoch, _, state = unbroken[place]
        resumed = [step[:2] for step in run(make, range(epoch, epoch + 3), state)]
        assert resumed == [step[:2] for step in unbroken[place + 1 :]][: len(resumed)]
    assert [step[:2] for step in run(make, range(4), make().state_dict())] == [
        step[:2] for step in unbroken
    ]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("stream", [lambda ds: ds, CCGR.samples, lambda ds: ds.batches(2)])
def test_a_stream_resumes_from_every_step(root, stream, shuffle):
    check_resuming_from_every_step(lambda: stream(CCGR(root, **SMALL | {"shuffle": shuffle})))


@pytest.mark.parametrize(
    ("workers", "persistent", "shuffle"),
    [(0, False, True), (2, False, True), (2, True, True), (2, True, False)],
)
@pytest.mark.parametrize("batched", [False, True])
def test_a_stateful_dataloader_resumes_from_every_step(root, workers, persistent, shuffle, batched):
    def make():
        ds = CCGR(root, **SMALL | {"shuffle": shuffle})
        options = {"num_workers": workers, "persistent_workers": persistent}
        if batched:
            return StatefulDataLoader(ds.batches(3), None, **options)
        return StatefulDataLoader(ds, 3, collate_fn=collate, **options)

    check_resuming_from_every_step(make)


@pytest.mark.parametrize("workers", [None, 0, 2])
def test_identity_batches_resume_from_every_step(root, workers):
    def make():
        stream = CCGR(root, frames=3).identity_batches(2, 3)
        return stream if workers is None else StatefulDataLoader(stream, None, num_workers=workers)

    loader = make()
    steps = [(digest(batch), loader.state_dict()) for batch in islice(loader, 8)]
    for place, (_, state) in enumerate(steps[:4]):
        resumed = make()
        resumed.load_state_dict(state)
        assert take(resumed, 4) == [batch for batch, _ in steps[place + 1 : place + 5]]


def test_identity_batches_resume_on_other_ranks_and_workers_and_replay_nothing(root, monkeypatch):
    def stream(**rank):
        return CCGR(root, frames=3, **rank).identity_batches(2, 3)

    first = stream(rank=1, world_size=2)
    take(first, 5)
    state = json.loads(json.dumps(first.state_dict()))
    resumed = stream()
    resumed.load_state_dict(state)
    assert take(DataLoader(resumed, None, num_workers=2), 3) == take(stream(), 8)[5:]

    reads, read = [], Store.read
    monkeypatch.setattr(Store, "read", lambda *a, **k: reads.append(a) or read(*a, **k))
    resumed.load_state_dict(state | {"position": 10**9})
    take(resumed, 1)
    assert 0 < len(reads) < 10


@pytest.mark.parametrize("persistent", [False, True])
def test_a_state_loaded_before_a_plain_dataloader_shortens_one_epoch_only(root, persistent):
    unbroken, first, resumed = (CCGR(root, **SMALL).batches(2) for _ in range(3))
    take(first, 3)
    resumed.load_state_dict(first.state_dict())
    loader = DataLoader(resumed, None, num_workers=2, persistent_workers=persistent)
    assert digests(loader) + digests(loader) == (digests(unbroken) + digests(unbroken))[3:]
    with pytest.raises(UsageError, match="StatefulDataLoader"):
        resumed.state_dict()


def test_a_state_outranks_an_earlier_set_epoch(root):
    first, resumed = CCGR(root, **SMALL), CCGR(root, **SMALL)
    take(first, 3)
    resumed.set_epoch(5)
    resumed.load_state_dict(first.state_dict())
    assert digests(resumed) == digests(CCGR(root, **SMALL))[3:]


def test_the_digest_of_lengths_is_the_one_that_runs_have_stored(root):
    lines = "".join(f"{key} {len(trees.array_for(key, 'pose'))}\n" for key in trees.TRAIN_KEYS)
    stored = hashlib.sha256(lines.encode()).hexdigest()[:16]
    assert CCGR(root, modality="pose").lengths_digest() == stored
    orders = (["pose", "parsing"], ["parsing", "pose"])
    [both] = {CCGR(root, modality=names).lengths_digest() for names in orders}
    assert both != stored


def test_the_datasets_state_does_not_pass_for_its_streams(root):
    ds = CCGR(root, **SMALL)
    take(ds.batches(2), 1)
    with pytest.raises(UsageError, match="that stream's state_dict"):
        ds.state_dict()
    with pytest.raises(UsageError, match="got NoneType"):
        ds.load_state_dict(None)


def test_an_iterator_that_is_never_used_costs_no_epoch(root):
    ds = CCGR(root, **SMALL)
    iter(ds)
    assert digests(ds) == digests(CCGR(root, **SMALL))


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"covariates": "BG"}, "covariates: None in the state, 'BG' here"),
        ({"seed": 5}, "seed: 0 in the state, 5 here"),
        ({"frames": 4}, "frames: '3, .* in the state, '4, "),
        ({"rank": 0, "world_size": 2}, "world_size: 1 in the state, 2 here"),
    ],
)
def test_a_state_from_another_selection_is_refused(root, change, shown):
    state = CCGR(root, **SMALL).batches(2).state_dict()
    with pytest.raises(UsageError, match=shown):
        CCGR(root, **SMALL | change).batches(2).load_state_dict(state)


def test_a_state_follows_the_data_and_not_its_place(root, tmp_path):
    state = CCGR(root).state_dict()
    CCGR(shutil.copytree(root, tmp_path / "moved")).load_state_dict(state)
    trees.put(tmp_path / "tree", trees.KEYS[0], "silhouette", trees.array_for("", "silhouette"))
    ingest([tmp_path / "tree"], Location(tmp_path / "moved"), replace=True)
    with pytest.raises(UsageError, match=r"data: .* digest"):
        CCGR(tmp_path / "moved").load_state_dict(state)


def test_a_state_holds_on_the_same_data_under_another_codec(tmp_path):
    tree = trees.write_tree(tmp_path / "tree", trees.KEYS[:4], ["silhouette"])
    for codec in ("lz4", "zstd"):
        ingest([tree], Location(tmp_path / codec), codec=codec)
    first, resumed = (CCGR(tmp_path / c, frames=2).identity_batches(1, 3) for c in ("lz4", "zstd"))
    take(first, 2)
    resumed.load_state_dict(first.state_dict())
    assert take(resumed, 2) == take(first, 2)
