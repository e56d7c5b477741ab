"""Scoring a model as it trains, on training subjects that it is never shown."""

import math
from collections.abc import Sequence
from contextlib import closing
from time import perf_counter

import numpy as np

from ccgr_data._runtime.cores import cores
from ccgr_data._runtime.ranks import current_rank, gather
from ccgr_data._runtime.threads import read_ahead
from ccgr_data.catalog import WALKS
from ccgr_data.catalog.hashing import mix
from ccgr_data.catalog.keys import CELLS, format_key
from ccgr_data.catalog.presets import lowest_hashes
from ccgr_data.catalog.subjects import split_of
from ccgr_data.errors import UsageError
from ccgr_data.evaluation import evaluate
from ccgr_data.roots import Root
from ccgr_data.training.distributed import share_buffers
from ccgr_data.training.embedding import scoring_options
from ccgr_data.training.held_out import whole_sequences
from ccgr_data.training.inference import embed_samples
from ccgr_data.training.run.record import Run, Subjects
from ccgr_data.training.settings import Settings
from ccgr_data.training.trainer import Trainer

#: The share of a run's time that validation is given.
SHARE = 0.02
_MOST_SEQUENCES = 2048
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


class Validation:
    """Retrieval as on Mini, on any store: two of each subject's sequences are the gallery."""

    def __init__(self, run: Run, root: Root, settings: Settings, first_step: int) -> None:
        chosen = {**run.filters, "subjects": run.validation, "world_size": 1}
        self._ds = whole_sequences(run.recipe, root, settings, **chosen)
        self._settings, self._last_step = settings, run.recipe.steps
        each = min(len(WALKS), max(4, _MOST_SEQUENCES // len(run.validation)))
        codes = lowest_hashes(self._ds._subset.codes, _SALT, each)
        most = np.bincount(codes // CELLS).max()
        if most < 2:
            raise UsageError("Validation needs two sequences of a subject, but each has only one.")
        self._gallery = list(map(format_key, lowest_hashes(codes, _SALT, 2 if most > 2 else 1)))
        rank, world_size = current_rank()
        self._keys = list(map(format_key, codes[rank::world_size]))

        # Until it has been timed, a frame is taken to cost as much as it does in training.
        rows = next(iter(self._ds._subset.rows.values()))
        frames = rows["frames"][np.isin(rows["code"], codes)].sum()
        self._cost_in_steps = frames / math.prod(run.recipe.batch) / np.mean(run.recipe.frames)
        self._previous = (first_step, perf_counter())  # when training last went on

    def is_due(self, step: int) -> bool:
        """All ranks get the same answer. The last step always is."""
        if step == self._last_step:
            return True
        if every := self._settings.validate_every:
            return step % every == 0
        # The steps since the last validation pay for this one, and those to come for the final one.
        paid_for = SHARE * min(step - self._previous[0], self._last_step - step)
        return step % self._settings.log_every == 0 and bool(paid_for >= self._cost_in_steps)

    def score(self, trainer: Trainer) -> dict[str, float]:
        began, model = perf_counter(), trainer.model
        share_buffers(model)
        threads = self._settings.threads or min(cores(), 4)
        with closing(read_ahead(self._ds.__getitem__, self._keys, threads, 64)) as samples:
            modalities, precision = trainer.recipe.modalities, self._settings.precision
            own = list(embed_samples(model, samples, modalities, trainer.device, precision))
        blocks = [block for share in gather(own) for block in share]
        options = scoring_options(model, self._ds)
        report = evaluate(
            np.concatenate([rows for _, rows in blocks]),
            [key for keys, _ in blocks for key in keys],
            gallery=self._gallery,
            metric=options["metric"],
            flatten=options["flatten"],
            device=trainer.device,
        )
        ended = perf_counter()
        step, when = self._previous
        seconds_a_step = (began - when) / (trainer.steps_done - step)
        self._cost_in_steps = max(gather((ended - began) / seconds_a_step))
        self._previous = (trainer.steps_done, ended)
        return {
            "validation_rank1": report.headline["rank1"],
            "validation_map": report.headline["map"],
            "validation_seconds": ended - began,
        }
