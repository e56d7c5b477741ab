"""Whether a user's code is still a run's own: by its syntax, and by what it computes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from ccgr_data import GaitDataset
from ccgr_data._runtime.devices import compute_device
from ccgr_data._runtime.ranks import gather
from ccgr_data._runtime.user_code import Source, source_of
from ccgr_data.errors import UsageError
from ccgr_data.evaluation import load_embeddings
from ccgr_data.evaluation.provenance import Fingerprint, Measurement
from ccgr_data.evaluation.report.files import EMBEDDINGS, SCORES
from ccgr_data.evaluation.run.record import Run, SampleSpec, SourceHash
from ccgr_data.loading import Sample, Sampler
from ccgr_data.roots import Root
from ccgr_data.training.data import some_training_data, whole_sequences
from ccgr_data.training.distributed import on_first_rank
from ccgr_data.training.inference import embed_samples
from ccgr_data.training.models.registry import BUILT_IN, name_of
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.run import fingerprint
from ccgr_data.training.run.checkpoint import Checkpoint, load_checkpoint
from ccgr_data.training.run.folder import SOURCE
from ccgr_data.training.seeding import seeded
from ccgr_data.training.settings import Settings, Transform

#: For each role whose code has changed, how.
Changes = dict[str, str]

_ROLES = ("model", "transform", "sampler", "test_transform")
_OTHER_PRECISION = 0.05  # saved embeddings may have been made in bfloat16


@dataclass
class UserCode:
    """What the user has written for a job, and the data to try it on. All ranks use it together."""

    recipe: Recipe
    root: Root
    settings: Settings
    sampler: Sampler | None
    training_set: GaitDataset

    def recorded_in(self, run: Run) -> Run:
        """The run with this code's hashes and fingerprint."""
        if not (sources := self._sources()):
            return run.replace(code={}, samples={}, fingerprint={})
        code = {role: _hash_of(source) for role, source in sources.items()}
        run = run.replace(code=code, samples=self._sample_specs())
        return run.replace(fingerprint=fingerprint.measure(partial(self._probe, run, self.recipe)))

    def changes_since(self, latest: Checkpoint, folder: Path) -> Changes:
        earlier, changes = latest.record, {}
        if earlier.data:  # before that, a run did not name its code
            changes = _edits(earlier, self._sources(), _ROLES)
        if earlier.fingerprint:
            length = {name: earlier.recipe[name] for name in ("steps", "schedule", "drops")}
            probe = partial(self._probe, earlier, self.recipe.model_copy(update=length))
            results = fingerprint.changed_results(earlier.fingerprint, probe)
            return _by_role([*results, *gather(_changed_embedding(latest))[0]]) | changes
        if changes.keys() & {"model", "test_transform"}:
            return changes
        return changes | on_first_rank(lambda: self._against_saved_embeddings(folder))

    def _sources(self) -> dict[str, Source]:
        given = {
            "model": _unless_built_in(self.recipe.network()),
            "transform": self.settings.loader.get("transform"),
            "sampler": self.sampler,
            "test_transform": self.settings.test_transform,
        }
        sources = {role: code for role, code in given.items() if code is not None}
        return gather({role: source_of(code) for role, code in sources.items()})[0]

    def _probe(self, run: Run, recipe: Recipe) -> Fingerprint:
        """Every rank computes it, since a user's code may wait for the others."""
        labels = self.training_set.table["label"].to_numpy()
        found: Fingerprint = {}
        if _unless_built_in(recipe.network()):
            pairs = [np.resize(np.flatnonzero(labels == label), 2) for label in (0, labels.max())]
            with seeded(0):
                batch = list(self._clips(np.concatenate(pairs)))
            found |= fingerprint.of_training(recipe, run, self.training_set, batch)
        if "transform" in run.code:
            rows = np.linspace(0, len(labels) - 1, fingerprint.DRAWS, dtype=int)
            found |= fingerprint.of_samples("transform", self._clips(rows))
        if self.sampler:
            found |= fingerprint.of_sampler(self.sampler, self.training_set)
        if self.settings.test_transform:
            found |= fingerprint.of_test_transform(self.settings.test_transform, run)
        return gather(found)[0]

    def _clips(self, rows: Any) -> Iterable[Sample]:
        """Those rows of the training set, as a run with seed 0 gets them."""
        keys = self.training_set.table["key"].take(rows).to_pylist()
        recipe = self.recipe.model_copy(update={"seed": 0})
        ds = some_training_data(recipe, self.root, self.settings, keys)
        return (ds[key] for key in keys)

    def _sample_specs(self) -> dict[str, SampleSpec]:
        """Of the sequence that is most nearly as long as a clip."""
        table, transform = self.training_set.table, self.settings.test_transform
        lengths = table[f"{self.recipe.modalities[0]}_length"].to_numpy().astype(int)
        key = table["key"][np.abs(lengths - self.recipe.frames[1]).argmin()].as_py()
        untransformed = Settings(loader=self.settings.access)
        ds = whole_sequences(self.recipe, self.root, untransformed, split="all", keys=[key])
        stored = fingerprint.spec_of(ds[key])
        with seeded(0):
            tested = fingerprint.spec_of(transform(ds[key])) if transform else stored
        # Text that a transform adds never reaches the model, and could be a signed URL.
        arrays = {name: one for name, one in tested.items() if not isinstance(one, str)}
        return {"stored": stored, "tested": arrays | {"key": key}}

    def _against_saved_embeddings(self, folder: Path) -> Changes:
        """A run of an earlier release has no fingerprint, but its embeddings serve as one."""
        network = _unless_built_in(self.recipe.network())
        if not ((network or self.settings.test_transform) and (folder / SCORES).exists()):
            return {}
        role = "model" if network else "test_transform"
        if not (folder / EMBEDDINGS).exists():
            return {role: f"the {role} cannot be checked, since the run has no {EMBEDDINGS}"}
        saved, scored = load_embeddings(folder / EMBEDDINGS), load_checkpoint(folder, network)
        if saved.provenance and saved.provenance.step != scored.step:
            return {}
        rows = np.unique(np.linspace(0, len(saved.keys) - 1, 4, dtype=int))
        keys = [saved.keys[row] for row in rows]
        ds = whole_sequences(self.recipe, self.root, self.settings, split="all", keys=keys)
        samples, device = (ds[key] for key in keys), compute_device(self.settings.device)
        blocks = embed_samples(scored.build(), samples, ds.modalities, device, "float32")
        now = np.concatenate([block for _, block in blocks])
        then = Measurement.of(saved.embeddings[rows], _OTHER_PRECISION)
        is_same = then.agrees_with(Measurement.of(now))
        return {} if is_same else {role: f"the {role} no longer gives the run's {EMBEDDINGS}"}


def with_fingerprint(checkpoint: Checkpoint) -> dict[str, Any]:
    """Its state, with what its weights compute, which `checked` compares."""
    run = checkpoint.record
    found = fingerprint.of_weights(checkpoint.build(), run) if "model" in run.code else {}
    return checkpoint.state | {"fingerprint": {name: m.model_dump() for name, m in found.items()}}


def checked(
    checkpoint: Checkpoint, *, code_changed: bool = False, syntax: bool = True
) -> Checkpoint:
    """Refuse to embed with a model other than the run's. With `code_changed`, record it instead."""
    if (run := checkpoint.run) is None:
        return checkpoint
    network = _unless_built_in(checkpoint.recipe.network(checkpoint.network))
    sources = {"model": source_of(network)} if network else {}
    edits = _edits(run, sources, ["model"]) if syntax and run.data else {}
    if not (changes := _by_role(_changed_embedding(checkpoint)) | edits):
        return checkpoint
    if not code_changed:
        raise UsageError(
            f"The run was made with other code: {changes['model']}. Its model's modules are in its "
            f"folder, under {SOURCE}/. To embed with this code anyway, add --code-changed "
            "(code_changed=True), and the embeddings will record that."
        )
    run = run.replace(
        code=run.code | {role: _hash_of(source) for role, source in sources.items()},
        code_changes=(*run.code_changes, (checkpoint.step, changes["model"])),
        fingerprint=fingerprint.of_weights(checkpoint.build(), run) if run.samples else {},
    )
    return checkpoint._replace(run=run.with_new_digest())


def is_test_transform(run: Run, transform: Transform | None) -> bool:
    """Whether the run is tested with this one, or like it with none."""
    sources = {} if transform is None else {"test_transform": source_of(transform)}
    if (edits := _edits(run, sources, ["test_transform"])) or transform is None:
        return not edits
    probe = partial(fingerprint.of_test_transform, transform, run)
    return not fingerprint.changed_results(run.fingerprint, probe)


def _changed_embedding(checkpoint: Checkpoint) -> list[str]:
    recorded = {
        name: Measurement.model_validate(measured)
        for name, measured in checkpoint.state.get("fingerprint", {}).items()
    }
    return fingerprint.changed_results(
        recorded, lambda: fingerprint.of_weights(checkpoint.build(), checkpoint.record)
    )


def _by_role(results: Iterable[str]) -> Changes:
    """From the names of changed results, such as "loss" and "transform silhouette"."""
    kinds = dict.fromkeys(name.split()[0] for name in results)
    changes = {role: f"the {role} gives other results" for role in _ROLES if role in kinds}
    causes = _ROLES + ("loss",) * ("transform" in kinds)  # another transform gives another loss
    if models := [kind for kind in kinds if kind not in causes]:
        changes["model"] = f"the model gives another {' and '.join(models)} for the same input"
    return changes


def _edits(run: Run, sources: Mapping[str, Source], roles: Iterable[str]) -> Changes:
    edits = {role: _edit(run.code.get(role), sources.get(role)) for role in roles}
    return {role: f"the {role} {edit}" for role, edit in edits.items() if edit}


def _edit(old: SourceHash | None, new: Source | None) -> str | None:
    """How the syntax differs. A file may be renamed or moved, and a script may be imported."""
    before, after = (code.name if code else "not given" for code in (old, new))
    if not (old and new) or before != after:
        return None if before == after else f"was {before}, now {after}"
    gone = [name for name, digest in old.files.items() if digest not in new.files.values()]
    edited = [name for name in gone if new.hash_of(name) not in (None, old.files[name])]
    if old.definitions != new.definitions and not edited:
        if gone:  # edited and renamed
            edited = [name for name, one in new.files.items() if one not in old.files.values()]
        elif old.definitions and new.definitions:
            edited = [after]
    return f"has changed in {', '.join(edited)}" if edited else None


def _hash_of(source: Source) -> SourceHash:
    return SourceHash(
        name=source.name, digest=source.digest, files=source.files, definitions=source.definitions
    )


def _unless_built_in(network: type[nn.Module]) -> type[nn.Module] | None:
    """The built-in models are held to their results by this library's own tests."""
    return None if name_of(network) in BUILT_IN else network
