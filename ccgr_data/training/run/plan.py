"""From what a user asks for to a run's record and datasets. Nothing is written yet."""

from collections.abc import Mapping
from pathlib import Path
from textwrap import shorten
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ccgr_data import GaitDataset
from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data._runtime.user_code import digest_of
from ccgr_data.errors import UsageError
from ccgr_data.evaluation.run import upgrade
from ccgr_data.evaluation.run.record import InitCheckpoint, Run, SequenceIds
from ccgr_data.evaluation.run.secrets import refuse_secrets
from ccgr_data.loading import Sampler
from ccgr_data.modalities.derived import Derived
from ccgr_data.roots import Root
from ccgr_data.training import validation
from ccgr_data.training.data import (
    frame_shapes,
    keys_of,
    some_training_data,
    training_data,
    whole_sequences,
)
from ccgr_data.training.distributed import on_first_rank, print_on_rank0
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.run.checkpoint import Checkpoint, load_checkpoint
from ccgr_data.training.run.code import UserCode
from ccgr_data.training.run.resume import check_choices, continued, latest_checkpoint
from ccgr_data.training.settings import Settings

Ids = NDArray[np.int64]


class Job(NamedTuple):
    """One call of `train`, checked against the run that its folder holds."""

    run: Run
    recipe: Recipe
    folder: Path
    settings: Settings
    sampler: Sampler | None
    training_set: GaitDataset
    validation_set: GaitDataset | None
    latest: Checkpoint | None  #: to resume from
    init: Checkpoint | None  #: or else to take the first weights from


def plan_job(
    recipe: Recipe,
    folder: Path,
    root: Root,
    settings: Settings,
    *,
    filters: Mapping[str, Any],
    validate: int,
    init: AnyPath | None,
    sampler: Sampler | None,
    code_changed: bool,
) -> Job:
    """A run that resumes keeps its own sequences, whatever else has been ingested since."""
    latest = latest_checkpoint(folder, recipe.network())
    earlier = latest.record if latest else None
    selection = training_data(recipe, root, **{**filters, **settings.loader})
    # A store that grows may stop being taken for Mini.
    dataset = (earlier and earlier.dataset) or selection.dataset.name
    recipe = recipe.for_dataset(selection.dataset if dataset == selection.dataset.name else dataset)
    refuse_secrets(recipe.model_args)

    start, weights = _start(init, recipe, earlier)
    if earlier and len(earlier.validation_subjects) == validate:
        held_out = earlier.validation_subjects
    else:
        seen = start.seen.among(synthetic=selection.synthetic) if start else ()
        held_out = validation.choose_subjects(selection, validate, seen)
    run = Run(
        recipe=recipe.model_dump(),
        step=0,
        start=start,
        dataset=dataset,
        root=selection.root,
        synthetic=selection.synthetic,
        filters={name: v for name, v in selection.filters.items() if name not in settings.loader},
        loader=_in_brief(settings.sample_options),
        validate_every=settings.validate_every if validate else None,
        validation_subjects=held_out,
    )
    if earlier:
        check_choices(folder, run, earlier)

    run, training_set, validation_set = _with_data(run, recipe, root, settings, selection, latest)
    code = UserCode(recipe, root, settings, sampler, training_set)
    if latest:
        run = continued(folder, run, latest, code, code_changed=code_changed)
    else:
        run = code.recorded_in(run).with_new_digest()
    return Job(
        run, recipe, folder, settings, sampler, training_set, validation_set, latest, weights
    )


def _start(
    init: AnyPath | None, recipe: Recipe, earlier: Run | None
) -> tuple[InitCheckpoint | None, Checkpoint | None]:
    """A run that resumes does not need the checkpoint that it started from, and that may move."""
    if init is None:
        return None, None
    recorded = earlier.start if earlier else None
    if recorded and recorded.path == str(user_path(init).resolve()):
        return recorded, None
    checkpoint = load_checkpoint(init, recipe.network(), recipe.model_args, shared=True)
    start = on_first_rank(lambda: checkpoint.as_init(init))
    return recorded if recorded and recorded.digest == start.digest else start, checkpoint


def _with_data(
    run: Run,
    recipe: Recipe,
    root: Root,
    settings: Settings,
    selection: GaitDataset,
    latest: Checkpoint | None,
) -> tuple[Run, GaitDataset, GaitDataset | None]:
    """The run with a record of its data, its training set and its validation set."""
    is_held_out = np.isin(selection.qualified_subjects, run.validation_subjects)
    is_held_out = is_held_out[selection.table["label"].to_numpy()]
    trained, validated = selection.ids[~is_held_out], validation.choose_ids(selection, is_held_out)
    store, fitting = selection, len(trained)
    if latest:
        store = some_training_data(recipe, root, settings, None)  # a preset's draw may have moved
        trained, validated = _recorded_ids(latest, selection, validated, recipe, root, settings)
        if missing := np.isin(trained, store.ids, invert=True).sum():
            raise _other_data(latest, f"{missing:,} are missing", run.root)
        if fitting > len(trained):
            print_on_rank0(
                f"The store now has {fitting:,} sequences that fit the filters. The run keeps to "
                f"its own {len(trained):,}."
            )

    training_set = some_training_data(recipe, root, settings, keys_of(store, trained))
    validation_set = None
    if len(validated):
        keys = keys_of(store, validated)
        validation_set = whole_sequences(recipe, root, settings, split="all", keys=keys)
    transformed = "transform" in settings.loader
    run = run.replace(
        subjects=tuple(training_set.qualified_subjects),
        sequences=len(trained),
        frame_shapes=frame_shapes(training_set, transformed=transformed, what="training data"),
        derived={
            name: modality.description
            for name, modality in training_set.modalities.items()
            if isinstance(modality, Derived)
        },
        data=_sequence_ids(training_set),
        validation_data=None if validation_set is None else _sequence_ids(validation_set),
    )
    if latest and latest.record.subjects != run.subjects:
        raise _other_data(latest, "the subjects have other names", run.root)
    if latest and latest.record.data_digest not in ("", run.data_digest):
        raise _other_data(latest, "some have changed", run.root)
    return run, training_set, validation_set


def _recorded_ids(
    latest: Checkpoint,
    selection: GaitDataset,
    validated: Ids,
    recipe: Recipe,
    root: Root,
    settings: Settings,
) -> tuple[Ids, Ids]:
    """Those that the run trains on, and those that it validates on."""
    earlier = latest.record
    if earlier.data:
        held_out = earlier.validation_data
        return earlier.data.ids(), held_out.ids() if held_out else validated

    def select(ids: Ids) -> GaitDataset:
        return some_training_data(recipe, root, settings, keys_of(selection, ids))

    if (trained := upgrade.find_sequences(earlier, latest.state, selection, select)) is None:
        raise _other_data(latest, "some are missing, changed or joined by others", selection.root)
    return trained, validated


def _other_data(latest: Checkpoint, change: str, root: str) -> UsageError:
    return UsageError(
        f"{latest.path} is of a run on other data: of its {latest.record.describe_data()}, "
        f"{change} in {root}. Resume on the data that it trained on, or choose another --out."
    )


def _sequence_ids(ds: GaitDataset) -> SequenceIds:
    return SequenceIds.of(ds.ids, on_first_rank(ds.contents_digest))


def _in_brief(options: Mapping[str, Any]) -> str:
    text = ", ".join(f"{name}={options[name]!r}" for name in sorted(options))
    return text if len(text) <= 80 else f"{shorten(text, 60)} {digest_of(text)}"
