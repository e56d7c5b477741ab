"""Reading the runs of earlier releases. No other file knows their formats.

| format | release | what it lacks |
|---|---|---|
| 3 | 0.3.0 | Fingerprints. Subjects are CCGR's numbers, and sequences a bitmap of its codes. |
| 2 | 0.2.0 | Also digests, code, and a list of its sequences: it has a digest of their lengths. |
| 1 | 0.1.0 | Also validation, `init`, and most fields of the recipe. |
"""

import base64
import zlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ccgr_data.errors import UsageError
from ccgr_data.evaluation.provenance import CCGR, qualified
from ccgr_data.evaluation.run.record import FORMAT, Run, SequenceIds
from ccgr_data.evaluation.run.secrets import public_arguments

if TYPE_CHECKING:
    from ccgr_data.loading import GaitDataset

_DATASETS = {None: None, False: CCGR, True: "ccgr-mini"}
#: The fields that a recipe has gained, with the values that mean what was done before.
_RECIPE_DEFAULTS = {
    "model_args": {},
    "balanced": True,
    "rgb_size": (128, 64),
    "rgb_fit": "stretch",
    "warmup": 0,
    "clip_norm": 0.0,
    "accumulate": 1,
}
_DROPPED = ("fingerprint", "mini", "scored_step", "settings", "embedded")


def from_run_json(fields: Mapping[str, Any]) -> Run:
    """Before format 4 the file did not name its format."""
    fields = dict(fields)
    return Run.model_validate(fields) if fields.pop("format", 0) == FORMAT else _upgraded(fields)


def from_checkpoint(contents: Mapping[str, Any]) -> Run:
    if contents["format"] == FORMAT:
        return Run.model_validate(contents["run"])
    return _upgraded({**contents["run"], "step": contents["step"]})


def _upgraded(old: dict[str, Any]) -> Run:
    new = {name: value for name, value in old.items() if name not in _DROPPED}
    if "validation_subjects" not in old:  # which only the run.json of format 3 has
        new["validation_subjects"] = new.pop("validation", ())
    for name in ("subjects", "validation_subjects"):
        new[name] = _names(new[name])
    if start := old.get("start"):
        seen = {name: _names(start["seen"][name]) for name in ("real", "synthetic")}
        new["start"] = start | {"seen": start["seen"] | seen}
    for name in ("data", "validation_data"):
        if (data := old.get(name)) and "bitmap" in data:
            bits = np.frombuffer(zlib.decompress(base64.b64decode(data["bitmap"])), np.uint8)
            new[name] = SequenceIds.of(np.flatnonzero(np.unpackbits(bits)), data["digest"])
    new["code"] = {role: _source_hash(**code) for role, code in old.get("code", {}).items()}
    new["recipe"] = _RECIPE_DEFAULTS | old["recipe"]
    run = Run.model_validate(new | {"dataset": _DATASETS[old.get("mini")]})
    if run.data and not run.digest:  # format 3 computed it, from the same settings
        run = run.with_new_digest()
    if arguments := run.recipe.get("model_args"):
        return run.replace(recipe=run.recipe | {"model_args": public_arguments(arguments)})
    return run


def _names(numbers: list[int]) -> list[str]:
    return [qualified(number, CCGR) for number in numbers]


def _source_hash(*, in_script: bool, **code: Any) -> dict[str, Any]:
    """A script's `files` had the whole script, most of which is free to change."""
    return code | {"files": {}} if in_script else code


def find_sequences(
    run: Run,
    contents: Mapping[str, Any],
    store: "GaitDataset",
    select: Callable[[NDArray[Any]], "GaitDataset"],
) -> NDArray[Any] | None:
    """The ids of the sequences that a checkpoint of format 1 or 2 trained on, if they are there.

    `store` has the run's filters, and `select` opens some of its ids. If the run's subjects have
    gained sequences since, those that a format 1 or 2 store first held are tried as well.
    """
    of_its_subjects = np.isin(store.qualified_subjects, run.subjects)[
        store.table["label"].to_numpy()
    ]
    for rows in (of_its_subjects, of_its_subjects & store.from_old_store):
        if rows.sum() != run.sequences:
            continue
        ds = select(store.ids[rows])
        if ds.lengths_digest() != contents["run"]["fingerprint"]:
            continue
        stream = ds.samples()
        try:
            stream.load_state_dict(stream.state_dict() | {"data": contents["loader"]["data"]})
        except UsageError:
            raise UsageError(
                "The run is from an earlier release, which knew data only by its compressed "
                f"bytes, and those differ in {store.root}. Resume on the store that it trained on, "
                "or on a copy of that made with: ccgr ingest OLD_STORE --to NEW_STORE"
            ) from None
        return ds.ids
    return None
