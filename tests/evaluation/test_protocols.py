import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ccgr_data import DataError, UsageError, catalog, evaluate
from ccgr_data.evaluation import check_scorable, load_embeddings
from tests.evaluation import reference
from tests.evaluation.reference import DEVICES, KINDS, check, make

DATA = Path(__file__).parent / "data"
SEEDED = settings(max_examples=25, deadline=None, derandomize=True, database=None)
CASES = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 999),
        "kind": st.sampled_from(KINDS),
        "subjects": st.integers(3, 14),
        "shape": st.sampled_from([(1,), (7,), (3, 5), (40, 4), (130,)]),
        "fill": st.floats(0.6, 1),
        "dtype": st.sampled_from([np.float32, np.float64]),
    }
)
OPTIONS = st.fixed_dictionaries(
    {"metric": st.sampled_from(["euclidean", "cosine"]), "flatten": st.booleans()}
)


@pytest.mark.parametrize("device", DEVICES)
def test_matches_what_the_authors_script_prints(device):
    report = load_embeddings(DATA / "scores-grid.npz").evaluate(device=device)
    check(report, json.loads((DATA / "scores-grid.expected.json").read_text()), tolerance=0.02)


@pytest.mark.parametrize("device", DEVICES)
@SEEDED
@given(CASES, OPTIONS)
def test_hard_agrees_with_brute_force_on_ragged_grids(device, case, options):
    data = make(**case)
    check(evaluate(*data, "hard", device=device, **options), reference.grid(*data, **options))


@pytest.mark.parametrize("device", DEVICES)
@SEEDED
@given(CASES, OPTIONS, st.integers(2, 9))
def test_retrieval_agrees_with_brute_force(device, case, options, step):
    embeddings, keys = make(**case)
    report = evaluate(embeddings, keys, gallery=keys[::step], device=device, **options)
    check(report, reference.retrieval(embeddings, keys, keys[::step], **options))


def test_retrieval_over_several_blocks(monkeypatch):
    monkeypatch.setattr("ccgr_data.evaluation.retrieval.block_rows", lambda values: 7)
    embeddings, keys = make()
    report = evaluate(embeddings, keys, gallery=keys[:70])
    check(report, reference.retrieval(embeddings, keys, keys[:70]))


@pytest.mark.parametrize("side", [16, 32, 1000])
def test_easy_gives_the_easy_figures_of_the_full_run(side, monkeypatch):
    monkeypatch.setattr("ccgr_data.evaluation.tiles.TILE_SIDE", {"cpu": side, "cuda": side})
    data = make()
    expected = reference.grid(*data) | {"rank1_hard": None, "rank5_hard": None}
    expected["by_gallery"] = {"NM1": expected["rank1_easy"]}
    check(evaluate(*data, "easy"), expected)


@pytest.mark.parametrize(("metric", "value"), list(product(["euclidean", "cosine"], [0, 0.1])))
def test_identical_embeddings_score_nothing(metric, value):
    embeddings, keys = make(fill=1)
    embeddings[:] = value
    assert set(evaluate(embeddings, keys, metric=metric).headline.values()) == {0}
    assert evaluate(embeddings, keys, metric=metric, one_probe=True).rank10 == 0


def test_parallel_embeddings_are_all_tied_under_cosine():
    embeddings, keys = make(fill=1, shape=(256, 16), dtype=np.float64)
    parallel = embeddings[0] * np.exp(embeddings[:, :1])
    assert evaluate(parallel, keys, metric="cosine").rank5_hard == 0


def test_cosine_is_one_minus_the_cosine_of_each_part():
    x = torch.from_numpy(make(dtype=np.float64)[0])
    usual = (1 - torch.cosine_similarity(x[:, None], x[None], dim=2)).mean(2)
    assert np.allclose(reference.distances(x.numpy(), "cosine") ** 2, usual.numpy())


def test_perfect_embeddings_score_100_with_three_views_and_a_gallery_under_five():
    _, keys = make(subjects=3, fill=1)
    report = evaluate([[int(key[:4])] for key in keys], keys)
    assert {*report.headline.values(), *report.by_view.values()} == {100}


def test_a_probe_whose_subject_is_not_in_the_gallery_cell_is_a_miss():
    keys = [f"{s}/NM1/L1-000" for s in (601, 602)] + [f"{s}/BG/L1-090" for s in range(601, 605)]
    report = evaluate([[int(key[:3])] for key in keys], keys)
    assert (report.rank1_easy, report.rank5_easy, report.by_gallery["BG"]) == (50, 50, 100)


def test_one_probe_a_subject_does_not_depend_on_the_order():
    embeddings, keys = make()
    report = evaluate(embeddings, keys, one_probe=True)
    assert (report.protocol, report.probes, report.gallery) == ("retrieval", 9, len(keys) - 9)
    assert evaluate(embeddings[::-1], keys[::-1], one_probe=True) == report


@pytest.mark.parametrize("device", DEVICES)
def test_every_form_of_the_same_embeddings_gives_one_report(device):
    embeddings, keys = make(kind="ties")
    tensor = torch.from_numpy(embeddings.copy()).to(device)
    forms = [tensor.clone().requires_grad_(), tensor.bfloat16(), tensor.to(torch.int8)]
    forms += [embeddings.astype(">f4"), embeddings.astype("f2"), np.asfortranarray(embeddings)]
    expected = evaluate(embeddings, keys, device="cpu")
    assert all(evaluate(form, keys) == expected for form in [tensor, *forms])
    assert np.array_equal(tensor.cpu().numpy(), make(kind="ties")[0])

    names = [key.split("/") for key in keys]
    theirs = [f"{int(s)}-{catalog.walk(w).folder}-{catalog.view(v).folder}" for s, w, v in names]
    assert evaluate(embeddings, np.array(theirs, "S")) == expected


def test_a_partition_file_gives_the_gallery_and_the_test_subjects(tmp_path):
    embeddings, keys = make(fill=1)
    path = tmp_path / "partition.json"
    gallery = ["601-NM1-0_3.avi", "602-BG1-over.avi", "602-NM2-90_2.avi", "603-CL1-over.avi"]
    path.write_text(json.dumps({"TEST_SET": ["601", "602", "603"], "GALLERY_SET": gallery}))
    report = evaluate(embeddings, keys, gallery=path)
    assert (report.subjects, report.gallery, report.probes, report.skipped) == (3, 3, 21, 12)
    assert "Skipped 12" in str(report) and "lacks 1 of the 4 gallery" in str(report)

    path.write_text(json.dumps({"TEST_SET": ["601", "602", "603"]}))
    report = evaluate(embeddings, keys, gallery=path)
    assert (report.protocol, report.subjects) == ("hard", 3)


@pytest.mark.parametrize("protocol", [None, "easy", "hard"])
def test_sparse_data_is_refused_with_a_pointer_to_retrieval(protocol):
    rng = np.random.default_rng(0)
    cells = product(range(601, 611), catalog.WALKS)
    keys = [f"{s}/{walk.name}/{catalog.VIEWS[rng.integers(33)].name}" for s, walk in cells]
    with pytest.raises(UsageError, match=r"dense grid.*Use retrieval.*--partition"):
        evaluate(rng.normal(size=(len(keys), 4)), keys, protocol)


def test_hard_without_nm1_has_no_easy_figures_and_easy_is_refused():
    embeddings, keys = make()
    keys = [key.replace("NM1", "CL") for key in keys]
    check(evaluate(embeddings, keys), reference.grid(embeddings, keys))
    with pytest.raises(UsageError, match="Easy needs NM1"):
        evaluate(embeddings, keys, "easy")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, k: (np.insert(x[1:], 3, np.nan, 0), k), r"NaN.*\(row 3\)"),
        (lambda x, k: (np.insert(x[1:], 3, -np.inf, 0), k), "infinity"),
        (lambda x, k: (x, [*k[:-1], k[0].lower()]), r"repeated.*rows 0 and"),
        (lambda x, k: (x[1:], k), "lengths differ"),
        (lambda x, k: (x, ["601/XX/L1-000", *k[1:]]), "Key 0.*Unknown walk 'XX'"),
        (lambda x, k: (x[:, 0, 0], k), r"\(N, channels\)"),
        (lambda x, k: (x[:0], []), "not empty"),
        (lambda x, k: (x.astype(str), k), "real numbers"),
        (lambda x, k: ([x[:5], x[5:]], k), "stack them"),
        (lambda x, k: (np.broadcast_to(0.0, (len(k), 1 << 20)), k), "at most 131,072"),
    ],
)
def test_faulty_data_is_named(change, message):
    with pytest.raises(DataError, match=message):
        evaluate(*change(*make()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": "medium"}, "Unknown protocol"),
        ({"metric": "manhattan"}, "Unknown metric"),
        ({"device": "gpu"}, "cpu, cuda or cuda:N"),
        ({"device": "cuda:99"}, "GPU"),
        ({"gallery": []}, "empty list"),
        ({"protocol": "retrieval"}, "needs a gallery"),
        ({"gallery": ["0999/BG/L1-000"]}, "None of the listed gallery sequences"),
        ({"gallery": ["0601/BG/L1-000"], "one_probe": True}, "not both"),
    ],
)
def test_wrong_use_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        evaluate(*make(), **options)


def test_keys_are_checked_before_they_are_embedded():
    keys = [f"{601 + n}/{walk}/{catalog.VIEWS[n].name}" for n in range(9) for walk in ("BG", "CL")]
    check_scorable(keys, gallery=keys[::2])
    check_scorable(make()[1])
    with pytest.raises(UsageError, match="--partition"):
        check_scorable(keys)
    with pytest.raises(UsageError, match="Hard needs two walks"):
        check_scorable([key for key in make()[1] if "NM1" in key])


def test_mps_is_scored_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    assert evaluate(*make(), one_probe=True, device="mps") == evaluate(
        *make(), one_probe=True, device="cpu"
    )


def test_one_subject_is_refused():
    with pytest.raises(UsageError, match="two subjects"):
        evaluate(*make(subjects=1))


def test_a_gallery_of_one_subject_gives_no_score():
    keys = ["0601/BG/L1-000", "0601/CL/L1-090", "0602/BG/L1-000"]
    with pytest.raises(UsageError, match="at least two subjects"):
        evaluate(np.eye(3), keys, gallery=keys[:1])
