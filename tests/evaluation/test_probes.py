"""Each probe's result, and what follows from it: filters, groups, intervals and curves."""

import json
from statistics import fmean

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from ccgr_data import DataError, UsageError, catalog, evaluate
from ccgr_data.evaluation import load_report, retrieval_scores, save_embeddings
from tests.evaluation import reference
from tests.evaluation.reference import make

EMBEDDINGS, KEYS = make()
SUBJECTS = np.array([key[:4] for key in KEYS])
GALLERY = KEYS[::3]
PEOPLE = {
    subject: catalog.Person(age=25 if subject < 605 else 70, gender=["male", "female"][subject % 2])
    for subject in range(601, 609)
}
PROTOCOLS = [{"protocol": "hard"}, {"protocol": "easy"}, {"gallery": GALLERY}]


def test_each_retrieval_probe_agrees_with_brute_force():
    report = evaluate(EMBEDDINGS, KEYS, gallery=GALLERY)
    matrix, gallery = reference.distances(EMBEDDINGS), np.flatnonzero(np.isin(KEYS, GALLERY))
    rows = report.per_probe.to_pylist()
    for row in rows:
        probe = KEYS.index(row["key"])
        places = 1 + np.flatnonzero(reference.ranking(matrix[probe], SUBJECTS, probe, gallery))
        order = [KEYS[entry] for entry in gallery[np.argsort(matrix[probe, gallery])]]
        assert row["key"] == f"{row['subject']:04d}/{row['walk']}/{row['view']}"
        assert (row["rank"], row["nearest"]) == (places[0], order[0])
        assert row["nearest_true"] == next(key for key in order if key[:4] == SUBJECTS[probe])
        assert row["nearest_wrong"] == next(key for key in order if key[:4] != SUBJECTS[probe])
        precision = 100 * fmean(np.arange(1, len(places) + 1) / places)
        assert row["average_precision"] == pytest.approx(precision)

    def rank1(test):
        return pytest.approx(100 * fmean(row["rank"] == 1 for row in rows if test(row)))

    assert report.by_covariate["NM"] == rank1(lambda row: row["walk"] in ("NM1", "NM2"))
    assert report.by_group["mixed"] == rank1(lambda row: row["walk"] == "BG-TC")
    assert report.by_view["overhead"] == rank1(lambda row: row["view"] == "overhead")
    assert report.by_layer["L2"] == rank1(lambda row: row["view"] == "L2-090")
    assert [report.cmc[k - 1] for k in (1, 5, 10)] == [report.rank1, report.rank5, report.rank10]
    assert len(report.cmc) == len(GALLERY) and report.cmc[-1] == 100


def test_each_grid_probe_has_its_share_of_gallery_cells_hit():
    embeddings, keys = make(fill=1)
    matrix, names = reference.distances(embeddings), np.array([key.split("/") for key in keys])
    for row in evaluate(embeddings, keys).per_probe.to_pylist():
        probe = keys.index(row["key"])
        hit = {
            (walk, view): reference.ranking(
                matrix[probe], names[:, 0], probe, (names[:, 1:] == (walk, view)).all(1)
            )[0]
            for walk in set(reference.WALKS) - {row["walk"]}
            for view in set(reference.VIEWS) - {row["view"]}
        }
        easy = [found for (walk, _), found in hit.items() if walk == "NM1"]
        assert row["rank1_hard"] == pytest.approx(100 * fmean(hit.values()))
        assert row["rank1_easy"] == (pytest.approx(100 * fmean(easy)) if easy else None)


@pytest.mark.parametrize("options", PROTOCOLS)
@pytest.mark.parametrize(
    "filters",
    [{"containing": "BG"}, {"views": "overhead"}, {"subjects": 603}, {"age": ">60", "gender": "f"}],
)
def test_filters_choose_the_probes_and_leave_the_gallery_whole(filters, options):
    whole = evaluate(EMBEDDINGS, KEYS, people=PEOPLE, **options)
    part = evaluate(EMBEDDINGS, KEYS, people=PEOPLE, **options, **filters)
    chosen = np.isin(whole.per_probe["key"], part.per_probe["key"])
    assert 0 < chosen.sum() < len(chosen) and part.per_probe == whole.per_probe.filter(chosen)
    subset = whole.subset(**filters)
    assert (subset.headline, subset.intervals) == (part.headline, part.intervals)
    assert "the probes are chosen by" in str(part) and part.test_set != whole.test_set
    assert not part.model_copy(update={"caveat": None}).comparable


def test_a_filter_by_walk_gives_that_walks_figure():
    part, expected = evaluate(EMBEDDINGS, KEYS, covariates="BG"), reference.grid(EMBEDDINGS, KEYS)
    assert part.by_probe == {"BG": pytest.approx(expected["by_probe"]["BG"])}
    assert part.rank1_easy == pytest.approx(part.by_probe["BG"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"age": ">60"}, "needs a subject table"),
        ({"covariates": "CL"}, "empty"),
        ({"covariate": "BG"}, "Unknown filter"),
        ({"protocol": "easy", "covariates": "NM1"}, "probes of another walk"),
        ({"gallery": GALLERY, "probes": GALLERY[:2]}, "must leave a probe"),
    ],
)
def test_filters_that_leave_no_probe_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        evaluate(EMBEDDINGS, KEYS, **options)


@pytest.mark.parametrize("options", PROTOCOLS)
def test_groups_of_people_and_the_saved_report(options, tmp_path, capsys):
    report = evaluate(EMBEDDINGS, KEYS, people=PEOPLE, **options)
    sizes = {name: group.subjects for name, group in report.by_age.items()}
    assert sizes == {"19-30": 4, ">60": 4, "unknown": 1}
    assert report.by_gender["male"] == report.subset(subjects=[602, 604, 606, 608])
    report.show()
    assert "By age group" in capsys.readouterr().out

    evaluate(EMBEDDINGS, KEYS).save(tmp_path)
    assert sorted(report.save(tmp_path, "pdf")) == sorted(tmp_path.iterdir())
    assert load_report(tmp_path) == report
    assert pq.read_table(tmp_path / "probes.parquet") == report.per_probe


def test_a_missing_or_damaged_report_is_named(tmp_path):
    (tmp_path / "scores.json").write_text("{}")
    with pytest.raises(UsageError, match=r"lacks probes\.parquet.*ccgr evaluate"):
        load_report(tmp_path)
    (tmp_path / "probes.parquet").write_text("cut short")
    with pytest.raises(DataError, match="damaged"):
        load_report(tmp_path)


def test_the_curve_over_nested_covariates_needs_one_scoring():
    curve = evaluate(EMBEDDINGS, KEYS).covariate_curve()
    assert list(curve) == [1, 3, 24]  # NM, then BG, then BG-TC
    for count, group in curve.items():
        assert group.headline == evaluate(EMBEDDINGS, KEYS, preset=f"covariates-{count}").headline


def test_the_command_takes_a_run_and_filters(ccgr, tmp_path):
    save_embeddings(tmp_path / "embeddings.npz", [EMBEDDINGS], KEYS, people=PEOPLE)
    result = ccgr(
        "evaluate", str(tmp_path), "--age", ">60", "--keys", ",".join(KEYS[:40]), "--json"
    )
    expected = evaluate(EMBEDDINGS, KEYS, people=PEOPLE, age=">60", probes=KEYS[:40])
    assert json.loads(result.out) == expected.to_dict()


@pytest.mark.parametrize("subjects", [10, 40])
def test_intervals_cover_the_true_figure(subjects):
    """Each trial draws new people, who differ in how steadily they walk, and a new gallery."""
    rng, labels = np.random.default_rng(0), np.arange(subjects)
    trials = []
    for _ in range(150):
        people, noise = rng.normal(size=(subjects, 16)), rng.uniform(0.5, 1.5, (subjects, 1))
        gallery, *probes = people + noise * rng.normal(size=(9, subjects, 16))
        trials.append(retrieval_scores(np.concatenate(probes), np.tile(labels, 8), gallery, labels))
    for figure in ("rank1", "map"):
        true = fmean(trial.headline[figure] for trial in trials)
        spans = [trial.intervals[figure] for trial in trials]
        covered = fmean(low <= true <= high for low, high in spans)
        assert covered >= 0.93


@pytest.mark.parametrize("unevenness", [0.2, 0])
def test_intervals_cover_the_true_hard_figure(unevenness):
    """Subjects differ in difficulty, or else only the luck of the gallery varies."""
    rng, keys = np.random.default_rng(0), sorted(make(subjects=20, fill=1)[1])
    trials = []
    for _ in range(150):
        noise = 1.5 * rng.uniform(1 - unevenness, 1 + unevenness, (20, 1, 1))
        embeddings = rng.normal(size=(20, 1, 32)) + noise * rng.normal(size=(20, 12, 32))
        trials.append(evaluate(embeddings.reshape(-1, 32), keys))
    true = fmean(trial.rank1_hard for trial in trials)
    spans = [trial.intervals["rank1_hard"] for trial in trials]
    assert fmean(low <= true <= high for low, high in spans) >= 0.93


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_other_datasets_are_scored_as_mini_is(metric):
    inside = np.isin(KEYS, GALLERY) & (SUBJECTS != "0603")
    report = evaluate(EMBEDDINGS, KEYS, gallery=np.array(KEYS)[inside], metric=metric)
    numbers = torch.from_numpy(SUBJECTS.astype(int))
    for labels in (SUBJECTS, numbers):
        probes = torch.from_numpy(EMBEDDINGS[~inside]), list(labels[~inside])
        scores = retrieval_scores(*probes, EMBEDDINGS[inside], labels[inside], metric=metric)
        assert scores.headline == pytest.approx(report.headline)
        assert (scores.cmc, scores.skipped) == (report.cmc, report.skipped) and scores.skipped


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.eye(2), [1, 2], np.eye(3), [1, 2, 3]), DataError, "one shape"),
        ((np.eye(2), [1], np.eye(2), [1, 2]), DataError, "one label"),
        ((np.eye(2), np.eye(2), np.eye(2), [1, 2]), DataError, "one label"),
        ((np.eye(2) * np.nan, [1, 2], np.eye(2), [1, 2]), DataError, "such as probe 0"),
        ((np.eye(2), ["1", "2"], np.eye(2), [1, 2]), UsageError, "label is '1'"),
        ((np.eye(2), [1, 1], np.eye(2), [1, 1]), UsageError, "two subjects"),
    ],
)
def test_faulty_labels_and_shapes_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        retrieval_scores(*arguments)
