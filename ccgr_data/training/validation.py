"""Scoring a model as it trains, on training subjects that it is never shown."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np
import torch
from torch import nn

from ccgr_data import CCGR
from ccgr_data._runtime.ranks import gather
from ccgr_data.catalog import WALKS
from ccgr_data.catalog.hashing import mix
from ccgr_data.catalog.keys import CELLS, Codes, format_key
from ccgr_data.catalog.presets import lowest_hashes
from ccgr_data.catalog.subjects import split_of
from ccgr_data.errors import UsageError
from ccgr_data.evaluation import evaluate
from ccgr_data.training.data import dataset_codes
from ccgr_data.training.inference import embed_samples
from ccgr_data.training.run.record import Run, Subjects
from ccgr_data.training.sources import scoring_options

_MOST_SEQUENCES = 2048
_TIMES_A_RUN, _FEWEST_STEPS_BETWEEN = 20, 100
_SALT = 4  # the presets' draws use 1 to 3


def choose_subjects(selected: Sequence[int], count: int, seen: Subjects) -> Subjects:
    """The same for every seed and model. None is of the test split, or was `seen` before."""
    if count == 0:
        return ()
    unseen = np.array([s for s in selected if split_of(s) == "train" and s not in seen], np.int64)
    if not 2 <= count <= min(len(unseen), len(selected) - 2):
        before = " that the checkpoint of --init has not seen" if seen else ""
        raise UsageError(
            f"Validation takes at least 2 subjects, and leaves at least 2 to train on; "
            f"got {count}, and the selection has {len(unseen)} training subjects{before}."
        )
    return tuple(sorted(unseen[np.argsort(mix(_SALT, unseen))[:count]].tolist()))


def choose_sequences(codes: Codes, subjects: Subjects) -> Codes:
    """Some of each of these subjects' sequences, and about 2,000 in all."""
    each = min(len(WALKS), max(4, _MOST_SEQUENCES // len(subjects)))
    chosen = lowest_hashes(codes[np.isin(codes // CELLS, subjects)], _SALT, each)
    if np.bincount(chosen // CELLS).max() < 2:
        raise UsageError("Validation needs two sequences of a subject, but each has only one.")
    return chosen


def is_due(run: Run, step: int) -> bool:
    """The steps follow from the run's record, so the best checkpoint is the same on any machine."""
    every = run.validate_every or max(_FEWEST_STEPS_BETWEEN, run.recipe.steps // _TIMES_A_RUN)
    return bool(run.validation) and (step % every == 0 or step == run.recipe.steps)


def validate(
    model: nn.Module, ds: CCGR, device: torch.device, precision: str, threads: int | None
) -> dict[str, float]:
    """Retrieval as on Mini, on any store: two of each subject's sequences are the gallery."""
    began, codes = perf_counter(), dataset_codes(ds)
    own = list(embed_samples(model, ds.samples(threads=threads), ds.modalities, device, precision))
    blocks = [block for share in gather(own) for block in share]
    gallery = lowest_hashes(codes, _SALT, 2 if np.bincount(codes // CELLS).max() > 2 else 1)
    options = scoring_options(model, ds)
    report = evaluate(
        np.concatenate([rows for _, rows in blocks]),
        [key for keys, _ in blocks for key in keys],
        gallery=list(map(format_key, gallery)),
        metric=options["metric"],
        flatten=options["flatten"],
        device=device,
    )
    scores = {
        "validation_rank1": report.headline["rank1"],
        "validation_map": report.headline["map"],
        "validation_seconds": perf_counter() - began,
    }
    return gather(scores)[0]  # the ranks must agree on which checkpoint is the best
