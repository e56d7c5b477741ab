"""From what a user asks for to a run's record and datasets. Nothing is written yet."""

from collections.abc import Mapping
from pathlib import Path
from textwrap import shorten
from typing import Any, NamedTuple

import numpy as np

from ccgr_data import CCGR
from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data._runtime.filters import FILTERS
from ccgr_data._runtime.user_code import Code, digest_of
from ccgr_data.catalog.keys import CELLS
from ccgr_data.catalog.selection import Selection
from ccgr_data.loading import Sampler
from ccgr_data.modalities.derived import Derived
from ccgr_data.roots import Root
from ccgr_data.training import validation
from ccgr_data.training.data import dataset_codes, frame_shapes, training_data, whole_sequences
from ccgr_data.training.distributed import on_first_rank, print_on_rank0
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.run.checkpoint import Checkpoint, CheckpointFile
from ccgr_data.training.run.record import CodeRecord, Run, Sequences, Start
from ccgr_data.training.run.resume import (
    check_choices,
    check_data,
    latest_checkpoint,
    resume_run,
    user_code,
)
from ccgr_data.training.settings import Settings


class Plan(NamedTuple):
    run: Run
    latest: Checkpoint | None  #: to resume from
    code: dict[str, Code]
    training_set: CCGR
    validation_set: CCGR | None


def plan_run(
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
) -> Plan:
    """A run that resumes keeps its own sequences, whatever else has been ingested since."""
    latest = on_first_rank(lambda: latest_checkpoint(folder))
    earlier = latest.run if latest else None
    code = on_first_rank(lambda: user_code(recipe.network(), settings, sampler))
    start = on_first_rank(lambda: _start(init, earlier))

    selection = training_data(recipe, root, **{**filters, **settings.loader})
    mini = selection.mini if earlier is None or earlier.mini is None else earlier.mini
    seen = start.seen.among(synthetic=selection.synthetic) if start else ()
    is_same_split = earlier and len(earlier.validation) == validate
    held_out = earlier.validation if earlier and is_same_split else None
    run = Run(
        recipe=recipe.for_store(mini=mini),
        root=selection.root,
        filters=Selection(**{"split": "train", **filters}).filters,
        subjects=(),
        sequences=0,
        synthetic=selection.synthetic,
        validation=held_out or validation.choose_subjects(selection.subjects, validate, seen),
        start=start,
        mini=mini,
        validate_every=settings.validate_every if validate else None,
        loader=_in_brief(settings.sample_options),
        code={role: CodeRecord.of(own) for role, own in code.items()},
    )
    if latest:
        check_choices(folder, run, latest.run)
        run = resume_run(folder, run, latest, code_changed=code_changed)

    trained, validated = _sequences(run, selection, earlier)
    arguments = {name: value for name, value in settings.loader.items() if name not in FILTERS}
    training_set = training_data(run.recipe, root, **arguments, split="all", keys=trained.keys())
    validation_set = None
    if validated:
        validation_set = whole_sequences(
            run.recipe, root, settings, split="all", keys=validated.keys()
        )
    transformed = "transform" in code
    data = {
        "subjects": training_set.subjects,
        "sequences": len(training_set.table),
        "frame_shapes": frame_shapes(training_set, transformed=transformed, what="training data"),
        "derived": {
            name: modality.description
            for name, modality in training_set.modalities.items()
            if isinstance(modality, Derived)
        },
        "data": _with_digest(training_set),
        "validation_data": None if validation_set is None else _with_digest(validation_set),
    }
    run = run.model_copy(update=data)
    if latest:
        check_data(folder, run, training_set, latest)
    return Plan(run, latest, code, training_set, validation_set)


def _start(init: AnyPath | None, earlier: Run | None) -> Start | None:
    """A run that resumes does not need the checkpoint that it started from."""
    if init is None:
        return None
    if earlier and earlier.start and earlier.start.path == str(user_path(init).resolve()):
        return earlier.start
    return CheckpointFile.at(init).as_start(init)


def _sequences(
    run: Run, selection: CCGR, earlier: Run | None
) -> tuple[Sequences, Sequences | None]:
    """Those to train on, and those to validate on."""
    codes = dataset_codes(selection)
    trained = codes[~np.isin(codes // CELLS, run.validation)]
    if earlier and len(trained) > earlier.sequences:
        print_on_rank0(
            f"The store now has {len(trained):,} sequences that fit the filters. The run keeps to "
            f"its own {earlier.sequences:,}."
        )
    if earlier and earlier.data:
        return earlier.data, earlier.validation_data
    if earlier:  # formats 1 and 2 recorded the subjects, and not the sequences
        trained = trained[np.isin(trained // CELLS, earlier.subjects)]
    validated = validation.choose_sequences(codes, run.validation) if run.validation else None
    return Sequences.of(trained), None if validated is None else Sequences.of(validated)


def _with_digest(ds: CCGR) -> Sequences:
    return Sequences.of(dataset_codes(ds), on_first_rank(ds.contents_digest))


def _in_brief(options: Mapping[str, Any]) -> str:
    text = ", ".join(f"{name}={options[name]!r}" for name in sorted(options))
    return text if len(text) <= 80 else f"{shorten(text, 60)} {digest_of(text)}"
