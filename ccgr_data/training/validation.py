"""Scoring a model as it trains, on training subjects that it is never shown."""

import zlib
from time import perf_counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ccgr_data import GaitDataset
from ccgr_data._runtime.hashing import mix
from ccgr_data._runtime.ranks import gather
from ccgr_data.errors import UsageError
from ccgr_data.evaluation import retrieval_scores
from ccgr_data.evaluation.run.record import Run, Subjects
from ccgr_data.training.embedding import embed_rows
from ccgr_data.training.settings import Settings
from ccgr_data.training.sources import scoring_of

_MOST_SEQUENCES, _FEWEST_OF_EACH, _MOST_OF_EACH = 2048, 4, 54
_TIMES_A_RUN, _FEWEST_STEPS_BETWEEN = 20, 100
_SALT = 4  # the presets' draws use 1 to 3


def choose_subjects(ds: GaitDataset, count: int, seen: Subjects) -> Subjects:
    """The same for every seed and model. None is of the test split, or was `seen` before."""
    if count == 0:
        return ()
    barred = {*seen, *map(ds.dataset.qualified, ds.dataset.partition.test)}
    free = {
        name: subject if isinstance(subject, int) else zlib.crc32(name.encode())
        for name, subject in zip(ds.qualified_subjects, ds.subjects, strict=True)
        if name not in barred
    }
    if not 2 <= count <= min(len(free), len(ds.subjects) - 2):
        before = " that the checkpoint of --init has not seen" if seen else ""
        raise UsageError(
            f"Validation takes at least 2 subjects, and leaves at least 2 to train on; "
            f"got {count}, and the selection has {len(free)} training subjects{before}."
        )
    return tuple(sorted(sorted(free, key=lambda name: mix(_SALT, free[name])[0])[:count]))


def choose_ids(ds: GaitDataset, is_held_out: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Some of each held-out subject's sequences, and about 2,000 in all."""
    ids, labels = ds.ids[is_held_out], ds.table["label"].to_numpy()[is_held_out]
    if not (subjects := len(np.unique(labels))):
        return ids
    if subjects == len(ids):
        raise UsageError("Validation needs two sequences of a subject, but each has only one.")
    each = min(_MOST_OF_EACH, max(_FEWEST_OF_EACH, _MOST_SEQUENCES // subjects))
    return ids[_places(ids, labels) < each]


def _places(ids: NDArray[np.int64], labels: NDArray[Any]) -> NDArray[np.int64]:
    """Each sequence's place among its subject's, in an order that depends on the keys alone."""
    order = np.lexsort((mix(_SALT, ids), labels))
    places = np.empty(len(ids), np.int64)
    places[order] = np.arange(len(ids)) - np.searchsorted(labels[order], labels[order])
    return places


def is_due(run: Run, step: int) -> bool:
    """The steps follow from the run's record, so the best checkpoint is the same on any machine."""
    last = run.recipe["steps"]
    every = run.validate_every or max(_FEWEST_STEPS_BETWEEN, last // _TIMES_A_RUN)
    return bool(run.validation_subjects) and (step % every == 0 or step == last)


def validate(
    model: nn.Module, ds: GaitDataset, device: torch.device, settings: Settings
) -> dict[str, float]:
    """Retrieval as on Mini, on any dataset: two of each subject's sequences are the gallery."""
    began, labels = perf_counter(), ds.table["label"].to_numpy()
    rows = embed_rows(model, ds, device, settings)

    places = _places(ds.ids, labels)
    gallery = places < min(2, places.max())
    found = retrieval_scores(
        rows[~gallery],
        labels[~gallery],
        rows[gallery],
        labels[gallery],
        **scoring_of(model, ds),
        device=device,
    )
    scores = {
        "validation_rank1": found.rank1,
        "validation_map": found.map,
        "validation_seconds": perf_counter() - began,
    }
    return gather(scores)[0]  # the ranks must agree on which checkpoint is the best
