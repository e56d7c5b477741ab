"""A run's embeddings and scores, on its own test set and on other datasets'."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ccgr_data import GaitDataset
from ccgr_data.errors import CCGRError, UsageError
from ccgr_data.evaluation import (
    Provenance,
    Report,
    check_scorable,
    load_embeddings,
    retrieval_scores,
    score_run,
    scoring_options,
)
from ccgr_data.evaluation.report.files import BEST, EMBEDDINGS, SCORES
from ccgr_data.roots import Root, locate
from ccgr_data.training.distributed import on_first_rank, print_on_rank0
from ccgr_data.training.embedding import embed_source, provenance_of, write_source
from ccgr_data.training.inference import NotFiniteError
from ccgr_data.training.preparation import InputSpec, prepared_model
from ccgr_data.training.run.checkpoint import load_checkpoint
from ccgr_data.training.run.folder import SOURCE, saving
from ccgr_data.training.run.plan import Job
from ccgr_data.training.sources import SampleSource, samples_of, scoring_of

#: A run's own folders, which a dataset's results may not take.
_RESERVED = (SOURCE, "checkpoints", "tensorboard")
#: Embeddings with the same values of these are the same embeddings.
_IDENTIFYING = {"digest", "step", "modality", "contents", "test_transform"}

#: Each test set by the folder of its results: the run's for its own, and one inside it for others.
TestSets = dict[Path, GaitDataset]


def plan_tests(job: Job, root: Root, test_on: Sequence[Root]) -> TestSets:
    """Chosen before training, so that a run that cannot be scored says so at once."""
    if isinstance(test_on, str) or not isinstance(test_on, Sequence):
        raise UsageError(f"test_on is a list of stores; got {test_on!r:.80}.")
    test_sets: TestSets = {}
    if job.settings.score:
        try:
            test_sets[job.folder] = _scorable(job, root)
        except UsageError as reason:
            where = " on its own dataset" if test_on else ""
            print_on_rank0(f"This run will not be scored{where}. {reason}")
    taken = set(_RESERVED)
    for other in test_on:
        try:
            ds = _scorable(job, other)
        except CCGRError as reason:
            raise UsageError(f"The run cannot be tested on {locate(other)}. {reason}") from None
        if (name := ds.dataset.folder_name).lower() in taken:
            raise UsageError(
                f"The scores on {ds.root} would go in the run's folder {name}, which is taken. "
                "Give --test-on one store of each dataset, and use ccgr embed --root for others."
            )
        taken.add(name.lower())
        test_sets[job.folder / name] = ds
    return test_sets


def _scorable(job: Job, root: Root) -> GaitDataset:
    ds = InputSpec(job.recipe, job.run).test_set(root, {}, job.settings)
    check_scorable(ds.table["key"].to_pylist(), **scoring_options(ds.dataset, ds.filters))
    return ds


def rehearse_scoring(
    model: nn.Module, ds: GaitDataset, device: torch.device, precision: str | None
) -> None:
    """Embed and score the shortest and the longest sequence."""
    source = samples_of(ds, model)
    by_length = ds.table.sort_by(f"{next(iter(source.modalities))}_length")["key"]
    source = replace(source, samples=[ds[by_length[row].as_py()] for row in (0, -1)])
    try:
        rows = np.concatenate([rows for _, rows in embed_source(model, source, device, precision)])
    except NotFiniteError:
        return  # after one step, BatchNorm's running statistics may still be far off
    retrieval_scores(rows, [0, 1], rows, [0, 1], **scoring_of(model, ds), device=device)


def score_tests(job: Job, test_sets: TestSets, device: torch.device) -> Report | None:
    """Embed and score whatever the run lacks for its checkpoint. Returns its own test's report."""
    if not test_sets:
        return None
    checkpoint = load_checkpoint(job.folder, job.recipe.network(), shared=True)
    if checkpoint.path and checkpoint.path.name == BEST:
        print_on_rank0(f"Scoring the checkpoint that validated best, of step {checkpoint.step:,}.")
    model, reports = prepared_model(checkpoint), {}
    for folder, ds in test_sets.items():
        source = samples_of(ds, model, job.settings.threads)
        provenance = provenance_of(checkpoint, model, source, job.settings.precision)
        if not on_first_rank(partial(_keep_if_current, folder, source, provenance)):
            write_source(model, source, folder / EMBEDDINGS, device, provenance)
        reports[folder] = on_first_rank(partial(_score, folder, device))
        if folder != job.folder:
            print_on_rank0(f"Saved in {folder}: {reports[folder]}")
    return reports.get(job.folder)


def _keep_if_current(folder: Path, source: SampleSource, wanted: Provenance) -> bool:
    """Whether the folder has these embeddings. If not, its scores go before they are replaced."""
    fields = _IDENTIFYING | ({"precision"} if wanted.precision else set())
    with suppress(CCGRError):
        saved = load_embeddings(folder)
        found = saved.provenance and saved.provenance.model_dump(include=fields)
        is_scored_alike = all(getattr(saved, name) == v for name, v in source.options.items())
        if is_scored_alike and found == wanted.model_dump(include=fields):
            return True
    (folder / SCORES).unlink(missing_ok=True)
    return False


def _score(folder: Path, device: torch.device) -> Report:
    with saving(folder / SCORES):
        return score_run(folder, device)
