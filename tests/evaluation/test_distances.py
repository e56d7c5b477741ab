import numpy as np
import pytest
import torch

from ccgr_data.evaluation import distances, doubts, evaluate, screen
from ccgr_data.evaluation.points import TIE, Points
from tests.evaluation.reference import KINDS, make

CPU = torch.device("cpu")


def points_of(embeddings, device=CPU):
    rows = np.arange(len(embeddings))
    return Points(embeddings, rows, rows, cosine=False, flatten=False, device=device), rows


def truth(block):
    return torch.stack([(block.double() - row).norm(dim=2).sum(1) for row in block])


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.bfloat16),
        ("cpu", torch.float32),
        pytest.param("cuda", torch.float32, marks=pytest.mark.cuda),
    ],
)
@pytest.mark.parametrize("shape", [(1,), (2, 3), (256, 2), (4096,)])
def test_the_limits_hold_for_every_pair(shape, device, dtype, monkeypatch):
    monkeypatch.setattr(screen, "product_dtype", lambda points: dtype)
    for kind in KINDS:
        embeddings, _ = make(kind=kind, subjects=4, shape=shape)
        points, rows = points_of(embeddings, torch.device(device))
        block = points.read(rows)
        true = truth(block)
        # With each point among its own partners, and without: a zero widens a row's limits.
        for start, stop in ((0, None), (20, 20)):
            left = screen.prepare(points, rows[start:], left=True)
            low, high = screen.bounds(left, screen.prepare(points, rows[:stop], left=False))
            assert ((low <= true[start:, :stop]) & (true[start:, :stop] <= high)).all(), kind

        everything = torch.ones_like(true, dtype=torch.bool)
        low, high = distances.paired_bounds(block, block, *everything.nonzero().T)
        assert ((low <= true.flatten()) & (true.flatten() <= high)).all(), kind
        found = distances.exact(block, block, everything)
        assert torch.allclose(found, true, rtol=TIE / 10, atol=0), kind


def test_the_limits_are_narrow_even_far_from_the_origin():
    points, rows = points_of(make(kind="far", shape=(256, 16))[0])
    left = screen.prepare(points, rows[:40], left=True)
    low, high = screen.bounds(left, screen.prepare(points, rows[40:], left=False))
    assert (high / low).max() < 1.012


@pytest.mark.parametrize("one_probe", [False, True])
@pytest.mark.parametrize("kind", ["plain", "identical", "clusters"])
def test_few_pairs_are_measured_one_by_one_even_after_a_collapse(kind, one_probe, monkeypatch):
    measured, paired = [], distances.paired

    def counting(a, b, i, *rest):
        measured.append(len(i))
        return paired(a, b, i, *rest)

    for module in (distances, doubts):
        monkeypatch.setattr(module, "paired", counting)
    embeddings, keys = make(kind=kind, subjects=150, shape=(64, 2), fill=0.5)
    evaluate(embeddings, keys, one_probe=one_probe, device="cpu")
    pairs = 150 * len(keys) if one_probe else len(keys) ** 2 * 2 / 3
    assert sum(measured) < pairs / 10
