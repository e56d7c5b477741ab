"""Checkpoint files, and the models in them. A file holds tensors and plain values, never code."""

import hashlib
import io
import pickle
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data.errors import DataError, UsageError
from ccgr_data.evaluation.provenance import Provenance
from ccgr_data.evaluation.report.files import BEST, CHECKPOINT
from ccgr_data.evaluation.run import upgrade
from ccgr_data.evaluation.run.record import FORMAT, InitCheckpoint, Run, TrainedSubjects
from ccgr_data.evaluation.run.secrets import public_arguments
from ccgr_data.training.distributed import on_first_rank
from ccgr_data.training.models.declaration import method_of
from ccgr_data.training.models.registry import Model, model_class
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.run import opengait
from ccgr_data.training.run.folder import write_file
from ccgr_data.training.weights import build_model, class_axes, load_weights, reorder_classes

_DOS_FOLDER = 0x10


class Checkpoint(NamedTuple):
    """Ours or OpenGait's."""

    run: Run | None  #: None for OpenGait's, which record only their weights and their step
    recipe: Recipe  #: builds the model. Without a run, it says nothing of how that was trained.
    #: The trainer's. A saved one also has its "reading" of the log, and its "fingerprint".
    state: dict[str, Any]
    path: Path | None = None
    network: type[nn.Module] | None = None  #: if the recipe does not know its model's class

    @property
    def step(self) -> int:
        return self.state["step"]

    @property
    def record(self) -> Run:
        """`run`, where a checkpoint of OpenGait's will not do."""
        if self.run is None:
            raise UsageError(
                f"{self.path} is a checkpoint of OpenGait's, and has no run to resume."
            )
        return self.run

    @property
    def seen(self) -> TrainedSubjects:
        return self.run.seen if self.run else TrainedSubjects(complete=False)

    def build(self) -> nn.Module:
        """A new model with these weights, on the CPU and in eval mode."""
        classes = len(self.run.subjects) if self.run else self.state["classes"]
        model = build_model(self.recipe, classes, self.network)
        model.train()  # the mode that it was saved in, which matters to layers that merge weights
        load_weights(model, self.state, self.path or "The checkpoint")
        shapes = self.run.frame_shapes if self.run else {}
        if (expect := method_of(model, "expect_frames")) and len(shapes) == 1:
            expect(*shapes.values())
        model.eval()
        return model

    def provenance(
        self, *, synthetic: bool, subjects: Iterable[str] = (), **test_data: Any
    ) -> Provenance:
        """Of its embeddings of these `subjects`, who are real or `synthetic`."""
        path = self.path and self.path.resolve()
        fields = {"step": self.step, "run": path and str(_run_or_file(path)), **test_data}
        if self.run is None:
            return Provenance(model=self.recipe.model, **fields)
        if set(seen := self.seen.among(synthetic=synthetic)).intersection(subjects):
            fields["trained_on"] = seen  # worth saying, even if it may have seen more
        return self.run.provenance(synthetic=synthetic, **fields)

    def as_init(self, location: AnyPath) -> InitCheckpoint:
        digest = hashlib.sha256(_file_at(location).read_bytes()).hexdigest()[:16]
        path = str(user_path(location).resolve())
        return InitCheckpoint(path=path, step=self.step, seen=self.seen, digest=digest)

    def copy_into(self, model: nn.Module, run: Run, recipe: Recipe) -> str:
        """Give a new run's model these weights, and return a sentence that says what it got.

        The classifier is copied only if it is known to be for the same subjects.
        """
        axes, ours = class_axes(recipe, len(run.subjects)), self.run
        is_same = ours and (ours.subjects, ours.synthetic) == (run.subjects, run.synthetic)
        load_weights(model, self.state, self.path, keep=() if is_same else axes)
        why = "the subjects differ" if ours else "the file does not name its subjects"
        classifier = f" and a new classifier, since {why}" if axes and not is_same else ""
        return f"Starting with the weights of {self.path}{classifier}."


def load_checkpoint(
    location: AnyPath,
    model: Model | None = None,
    model_args: Mapping[str, Any] | None = None,
    *,
    shared: bool = False,
) -> Checkpoint:
    """A run's folder means its best checkpoint if it validates, and otherwise its latest.

    `model_args` replace the run's, such as the folder of a backbone that has moved. With `shared`,
    all ranks make the call and only rank 0 reads the file.
    """

    def read() -> tuple[Path, Any]:
        return (path := _file_at(location)), _read(path)

    path, contents = on_first_rank(read) if shared else read()
    network, model_args = model_class(model) if model else None, model_args or {}
    if opengait.is_opengait(contents):
        recipe, state = opengait.import_weights(contents["model"], path, network, model_args)
        return Checkpoint(None, recipe, state | {"step": contents["iteration"]}, path, network)

    run, recipe = _record_in(contents, path)
    if model_args:
        recipe = recipe.model_copy(update={"model_args": {**recipe.model_args, **model_args}})
        changed = run.recipe | {"model_args": public_arguments(recipe.model_args)}
        run = run if changed == run.recipe else run.replace(recipe=changed).with_new_digest()
    return Checkpoint(run, recipe, contents, path, network)


def save_checkpoint(run: Run, state: Mapping[str, Any], paths: Iterable[Path]) -> None:
    record = run.replace(step=state["step"]).model_dump()
    _save({**state, "format": FORMAT, "run": record}, paths)


def export(location: AnyPath, out: AnyPath, model: Model | None = None) -> None:
    """Write a run's or a checkpoint's model in OpenGait's form, with no optimizer state."""
    path, checkpoint = user_path(out), load_checkpoint(location, model)
    if path.suffix != ".pt" or path.is_dir():
        raise UsageError(f"A checkpoint goes to a file whose name ends in .pt; got {path}.")
    if path.exists() and not opengait.is_opengait(_read(path)):
        raise UsageError(f"{path} exists, and is no earlier export. Choose another --out.")
    trained = checkpoint.build()
    views = opengait.their_weights(trained)
    contents: dict[str, Any] = {"optimizer": {}, "scheduler": {}, "iteration": checkpoint.step}
    if run := checkpoint.run:
        axes = class_axes(checkpoint.recipe, len(run.subjects), model)
        reorder_classes(trained, axes, opengait.their_order(run.subjects))
        contents["run_digest"] = run.digest
    weights = {
        key: view.clone(memory_format=torch.contiguous_format) for key, view in views.items()
    }
    _save({"model": weights, **contents}, [path])


def rehearse_saving(state: Mapping[str, Any]) -> dict[str, Any]:
    """A trainer's state, as it would be read from its file."""
    data = io.BytesIO()
    try:
        torch.save(state, data)
        data.seek(0)
        return _load(data)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise UsageError(
            "Opening a checkpoint never runs code, so the state of a model and its optimizer must "
            f"be tensors, NumPy arrays and plain values; got {_refused(error) or error}. Convert "
            "it in get_extra_state."
        ) from None


def _file_at(location: AnyPath) -> Path:
    path = user_path(location)
    if path.is_dir():
        path /= BEST if (path / BEST).exists() else CHECKPOINT
    if not path.is_file():
        raise UsageError(f"There is no checkpoint at {path}. Give the --out of `ccgr train`.")
    return path


def _run_or_file(path: Path) -> Path:
    """The run's folder, if that stands for this checkpoint."""
    return (
        path.parent if path.name in (BEST, CHECKPOINT) and _file_at(path.parent) == path else path
    )


def _record_in(contents: Any, path: Path) -> tuple[Run, Recipe]:
    if not isinstance(contents, dict) or not {"format", "run"} <= contents.keys():
        raise DataError(
            f"{path} is a torch file, but no checkpoint of `ccgr train` or of OpenGait. Load "
            "other weights into your module yourself, and give that to embed_model."
        )
    if contents["format"] not in range(1, FORMAT + 1):
        raise DataError(
            f"{path} has format {contents['format']}, and this release reads up to format "
            f"{FORMAT}. Upgrade ccgr-data."
        )
    try:
        return upgrade.from_checkpoint(contents), Recipe.model_validate(contents["run"]["recipe"])
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DataError(f"{path} is damaged: its record of the run cannot be read.") from error


def _save(contents: Mapping[str, object], paths: Iterable[Path]) -> None:
    data = io.BytesIO()  # torch reports a full disk as a RuntimeError that names no cause
    torch.save(contents, data)
    for path in paths:
        write_file(path, data.getbuffer())


def _read(path: Path) -> object:
    with path.open("rb") as file:
        try:
            if file.read(2) == b"PK":  # torch's older format is no zip, and has no checksums
                _check_zip(file)
            file.seek(0)
            return _load(file)
        except MemoryError:
            raise
        except Exception as error:  # zipfile and torch raise a dozen kinds for a damaged file
            if name := _refused(error):
                raise DataError(
                    f"{path} holds a {name}, which is never loaded because that could run code. It "
                    "is no checkpoint of `ccgr train`."
                ) from error
            raise DataError(f"{path} is damaged, or is no checkpoint of `ccgr train`.") from error


def _check_zip(file: io.BufferedReader) -> None:
    """torch checks no checksums, and reads an entry that is marked as a folder as garbage."""
    with zipfile.ZipFile(file) as archive:
        if archive.testzip() or any(m.external_attr & _DOS_FOLDER for m in archive.infolist()):
            raise zipfile.BadZipFile


def _load(file: Any) -> Any:
    """Optimizers and schedulers often hold NumPy numbers, so those are allowed too."""
    builders: Any = (np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0])
    allowed: list[Any] = [
        *(
            (f, f"numpy.{core}.multiarray.{f.__name__}")
            for f in builders
            for core in ("core", "_core")
        ),
        *{type(np.dtype(code)) for code in "?bhilqBHILQefdFD"},
        np.dtype,
        np.ndarray,
    ]
    already = torch.serialization.get_safe_globals()  # the block's end would remove these too
    with torch.serialization.safe_globals([item for item in allowed if item not in already]):
        return torch.load(file, map_location="cpu", weights_only=True)


def _refused(error: Exception) -> str | None:
    """The class or function that torch would not load, which it names only in its message."""
    found = re.search(r"Unsupported global: GLOBAL ([\w.]+)", str(error))
    return found[1] if found else None
