"""What rounding, scale and the user's settings may and may not change."""

import numpy as np
import pytest
import torch

from ccgr_data.evaluation import distances, evaluate, tiles
from ccgr_data.evaluation.distances import Points
from tests.evaluation import reference
from tests.evaluation.reference import DEVICES, KINDS, check, make

FLOAT32_KINDS = [kind for kind in KINDS if kind != "clusters"]


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.mark.parametrize("kind", ["plain", "far", "dead part", "huge", "tiny"])
def test_float32_distances_are_right_to_a_millionth(kind, device):
    embeddings, _ = make(kind=kind, shape=(256, 16))
    rows = np.arange(len(embeddings))
    points = Points(
        embeddings, rows, str, metric="euclidean", flatten=False, device=torch.device(device)
    )
    a, b = (distances.read_block(points, some, torch.float32) for some in (rows[:40], rows[40:]))
    found = distances.distances(distances.factors(a, left=True), distances.factors(b, left=False))
    ratios = found.cpu().numpy() / reference.distances(embeddings)[:40, 40:]
    assert np.ptp(ratios) / ratios.mean() < 2e-6


@pytest.mark.parametrize("kind", FLOAT32_KINDS)
def test_float32_in_small_tiles_and_little_memory_under_reduced_precision(
    kind, device, monkeypatch
):
    monkeypatch.setattr(tiles, "_memory_for_cells", lambda device: 50_000)
    monkeypatch.setitem(tiles.TILE_SIDE, device, 120)
    data = make(kind=kind, subjects=37, shape=(64, 2))
    torch.set_float32_matmul_precision("medium")  # TF32 on a GPU, bfloat16 on some CPUs
    try:
        with torch.autocast(device):
            report = evaluate(*data, device=device, precision="float32")
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    check(report, reference.grid(*data))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="backends have no settings of their own")
def test_a_backends_own_precision_is_overruled_and_restored():
    cuda, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    before = cuda.fp32_precision, cpu.fp32_precision
    cuda.fp32_precision, cpu.fp32_precision = "tf32", "bf16"
    try:
        with distances.full_precision(torch.device("cpu")):
            assert (cuda.fp32_precision, cpu.fp32_precision) == ("ieee", "ieee")
        assert (cuda.fp32_precision, cpu.fp32_precision) == ("tf32", "bf16")
    finally:
        cuda.fp32_precision, cpu.fp32_precision = before


@pytest.mark.parametrize(("kind", "precision"), [("plain", "float32"), ("clusters", "float64")])
def test_a_trial_sends_what_float32_cannot_tell_apart_to_float64(
    kind, precision, device, monkeypatch
):
    monkeypatch.setattr(tiles, "_SAMPLE_SIDE", 200)
    data = make(kind=kind, subjects=40, shape=(64, 2))
    report = evaluate(*data, device=device)
    assert report.precision == precision
    check(report, reference.grid(*data))


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_embeddings_collapsed_to_two_points_score_nothing(precision, device):
    embeddings, keys = make(subjects=40, shape=(256, 4), fill=1)
    collapsed = embeddings[[int(key[:4]) % 2 for key in keys]]
    report = evaluate(collapsed, keys, precision=precision, device=device)
    assert set(report.headline.values()) == {0}


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("options", [{"precision": "float32"}, {}, {"one_probe": True}])
@pytest.mark.parametrize(("factor", "dtype"), [(1e30, "f4"), (1e8, "f4"), (1e300, "f8")])
def test_a_huge_embedding_changes_only_its_own_results(factor, dtype, options, where):
    embeddings, keys = make(fill=1, dtype=dtype)
    row = keys.index("0601/NM1/L1-000")  # the first point, which every sample includes
    scaled, far = embeddings.copy(), embeddings.copy()
    scaled[row] *= factor
    far[row] *= 1000
    found, expected = (evaluate(x, keys, device=where, **options).per_probe for x in (scaled, far))
    others = np.array(found["key"]) != keys[row]
    assert found.filter(others) == expected.filter(others)


@pytest.mark.parametrize("factor", [1e-300, 1e300])
@pytest.mark.parametrize("one_probe", [False, True])
def test_under_cosine_the_scale_of_one_embedding_changes_nothing(factor, one_probe):
    embeddings, keys = make(dtype=np.float64)
    expected = evaluate(embeddings, keys, metric="cosine", one_probe=one_probe)
    embeddings[0] *= factor
    assert evaluate(embeddings, keys, metric="cosine", one_probe=one_probe) == expected


@pytest.mark.parametrize("one_probe", [False, True])
def test_a_tiny_embedding_is_as_one_at_the_origin(one_probe):
    embeddings, keys = make()
    embeddings[0] *= 1e-30
    report = evaluate(embeddings, keys, one_probe=one_probe, precision="float32")
    embeddings[0] = 0
    assert report.headline == evaluate(embeddings, keys, one_probe=one_probe).headline
