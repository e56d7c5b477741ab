"""The protocols by brute force, straight from their definitions, and data to try them on."""

import json
from itertools import product
from statistics import fmean

import numpy as np
import pytest

from ccgr_data.evaluation.run.record import Run

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
WALKS = ("NM1", "NM2", "BG", "BG-TC")
VIEWS = ("L1-000", "L2-090", "overhead")
KINDS = ("plain", "far", "ties", "identical", "clusters", "dead part", "outlier", "huge", "tiny")


def make(seed=0, kind="plain", subjects=9, shape=(4, 2), fill=0.85, dtype=np.float32):
    """(embeddings, keys) of a ragged grid, in a random order."""
    rng = np.random.default_rng(seed)
    names = list(product(range(601, 601 + subjects), WALKS, VIEWS))
    names = [names[i] for i in rng.permutation(len(names)) if rng.random() < fill]
    people = rng.normal(size=(subjects, *shape))[[subject - 601 for subject, _, _ in names]]
    x = people + np.prod(shape) ** 0.25 * 0.8 * rng.normal(size=people.shape)
    if kind == "far":
        x = 1000 + x / 1000
    elif kind == "ties":
        x = np.sign(x) * (np.abs(x) > 1)
    elif kind == "identical":
        x[:] = x[0]
    elif kind == "clusters":
        x = rng.normal(size=(2, *shape))[rng.integers(2, size=len(x))] + x * 1e-4
    elif kind == "dead part":
        x[..., 0] = 0
    elif kind == "outlier":
        x[0] *= 1e12
    x = x * {"huge": 1e30, "tiny": 1e-30}.get(kind, 1)
    return x.astype(dtype), [f"{subject:04d}/{walk}/{view}" for subject, walk, view in names]


def distances(embeddings, metric="euclidean", flatten=False):
    x = np.asarray(embeddings, np.float64)
    x = x.reshape(len(x), -1, 1) if flatten or x.ndim == 2 else x
    if metric == "euclidean":
        return np.stack([np.linalg.norm(x - row, axis=1).mean(1) for row in x])
    length = np.linalg.norm(x, axis=1, keepdims=True)
    unit = np.concatenate([x / np.where(length, length, 1), length == 0], 1)
    # 1 - cos is half the squared chord. Its root keeps the order, and is what ties are judged on.
    return np.sqrt([np.square(unit - row).sum(1).mean(1) / 2 + 1e-30 for row in unit])


def ranking(row, subjects, probe, gallery):
    """Which of the gallery are matches, from near to far. A match comes last among its ties."""
    match = subjects[gallery] == subjects[probe]
    return match[np.lexsort((match, row[gallery] * (1 + 1e-9 * match)))]


def grid(embeddings, keys, **options):
    matrix = distances(embeddings, **options)
    subjects = np.array([key[:4] for key in keys])
    cells = {}
    for row, key in enumerate(keys):
        cells.setdefault(tuple(key.split("/")[1:]), []).append(row)
    accuracy = {1: {}, 5: {}}
    for probe, gallery in product(cells, cells):
        if probe[1] != gallery[1]:
            found = [ranking(matrix[p], subjects, p, cells[gallery]) for p in cells[probe]]
            for k in accuracy:
                accuracy[k][probe + gallery] = 100 * fmean(order[:k].any() for order in found)
    scores = {}
    for k in (5, 1):
        walks = _means(((p, g), value) for (p, _, g, _), value in accuracy[k].items())
        scores["by_gallery"] = _means((g, value) for (p, g), value in walks.items() if p != g)
        scores[f"rank{k}_easy"] = scores["by_gallery"].get("NM1")
        scores[f"rank{k}_hard"] = fmean(scores["by_gallery"].values())
    scores["by_probe"] = {p: value for (p, g), value in walks.items() if g == "NM1"}
    scores["by_view"] = _means(
        (view, value) for (p, view, g, _), value in accuracy[1].items() if (p, g) == ("NM2", "NM1")
    )
    return scores


def _means(items):
    groups = {}
    for name, value in items:
        groups.setdefault(name, []).append(value)
    return {name: fmean(values) for name, values in groups.items()}


def retrieval(embeddings, keys, gallery_keys, **options):
    matrix = distances(embeddings, **options)
    subjects = np.array([key[:4] for key in keys])
    in_gallery = np.isin(keys, gallery_keys)
    figures, skipped = [], 0
    for probe in np.flatnonzero(~in_gallery):
        places = 1 + np.flatnonzero(ranking(matrix[probe], subjects, probe, in_gallery))
        if count := len(places):
            figures += [(f"rank{k}", 100 * (places[0] <= k)) for k in (1, 5, 10)]
            figures.append(("map", 100 * fmean(np.arange(1, count + 1) / places)))
            figures.append(("minp", 100 * count / places[-1]))
            figures.append(("minp_authors", 100 * (count + 1) / (2 * places[-1])))
        else:
            skipped += 1
    return _means(figures) | {"skipped": skipped}


def check(report, expected, tolerance=1e-9):
    for name, value in expected.items():
        found = report.to_dict()[name]
        if isinstance(value, dict):
            assert found.keys() == value.keys(), name
            found, value = [found[key] for key in value], list(value.values())
        assert found == value or np.allclose(found, value, 0, tolerance), (name, found, value)


def write_run(folder, recipe=(), **fields):
    """A run's record, as far as reports and comparisons read it."""
    recipe = {"model": "mine", "modality": "pose", **dict(recipe)}
    record = Run(**{"digest": "abc123", "step": 4, "dataset": "ccgr", "recipe": recipe} | fields)
    folder.mkdir(exist_ok=True)
    (folder / "run.json").write_text(json.dumps({"format": 4} | record.model_dump(mode="json")))
    return record
