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
from pydantic import ValidationError
from torch import nn

from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data.errors import DataError, UsageError
from ccgr_data.evaluation.report.files import BEST, CHECKPOINT
from ccgr_data.training.models.declaration import method_of
from ccgr_data.training.models.registry import Model
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.run import opengait
from ccgr_data.training.run.folder import write_file
from ccgr_data.training.run.record import Run, Seen, Start
from ccgr_data.training.weights import (
    build_model,
    class_axes,
    load_weights,
    reorder_classes,
)

#: Each format only adds fields that have defaults, so the earlier ones are read as they are.
FORMAT = 3

_DOS_FOLDER = 0x10


class Checkpoint(NamedTuple):
    run: Run
    state: dict[str, Any]  #: the trainer's, and as "reading" its step's line of the log

    def save(self, paths: Iterable[Path]) -> None:
        _save({**self.state, "format": FORMAT, "run": self.run.model_dump()}, paths)

    def build(self, source: object, given: Model | None = None) -> nn.Module:
        """A new model with these weights, on the CPU and in eval mode."""
        model = build_model(self.run.recipe, len(self.run.subjects), given)
        model.train()  # the mode that it was saved in, which matters to layers that merge weights
        load_weights(model, self.state, source)
        if (expect := method_of(model, "expect_frames")) and len(self.run.frame_shapes) == 1:
            expect(*self.run.frame_shapes.values())
        model.eval()
        return model


class Trained(NamedTuple):
    model: nn.Module  #: on the CPU, in eval mode
    recipe: Recipe  #: builds the model. Without a run, it says nothing of how that was trained.
    classes: int
    step: int
    run: Run | None  #: None for OpenGait's checkpoints, which record nothing else

    @property
    def seen(self) -> Seen:
        return self.run.seen if self.run else Seen(complete=False)


class CheckpointFile(NamedTuple):
    """Our checkpoint or OpenGait's, as it was read, which one rank can send to the others."""

    path: Path
    contents: Any

    @classmethod
    def at(cls, location: AnyPath) -> "CheckpointFile":
        """A run's folder means its best checkpoint if it validates, and otherwise its latest."""
        path = user_path(location)
        if path.is_dir():
            path /= BEST if (path / BEST).exists() else CHECKPOINT
        if not path.is_file():
            raise UsageError(f"There is no checkpoint at {path}. Give the --out of `ccgr train`.")
        return cls(path, _read(path))

    def checkpoint(self) -> Checkpoint:
        path, contents = self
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
            return Checkpoint(Run.model_validate(contents["run"]), contents)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise DataError(f"{path} is damaged: its record of the run, at {field}.") from None

    def trained(
        self, given: Model | None = None, model_args: Mapping[str, Any] | None = None
    ) -> Trained:
        """`model_args` replace those of a run, such as the folder of a backbone that has moved."""
        if opengait.is_opengait(self.contents):
            weights, step = self.contents["model"], self.contents["iteration"]
            recipe, classes, model = opengait.import_model(
                weights, self.path, given, model_args or {}
            )
            model.eval()
            return Trained(model, recipe, classes, step, None)
        run, state = self.checkpoint()
        if model_args:
            arguments = {"model_args": {**run.recipe.model_args, **model_args}}
            run = run.model_copy(update={"recipe": run.recipe.model_copy(update=arguments)})
        model = Checkpoint(run, state).build(self.path, given)
        return Trained(model, run.recipe, len(run.subjects), state["step"], run)

    def as_start(self, location: AnyPath) -> Start:
        if opengait.is_opengait(self.contents):
            step, seen = self.contents["iteration"], Seen(complete=False)
        else:
            run, state = self.checkpoint()
            step, seen = state["step"], run.seen
        digest = hashlib.sha256(self.path.read_bytes()).hexdigest()[:16]
        return Start(path=str(user_path(location).resolve()), step=step, seen=seen, digest=digest)

    def copy_into(self, model: nn.Module, run: Run) -> str:
        """Give a new run's model these weights, and return a sentence that says what it got.

        The classifier is copied only if it is for the same subjects.
        """
        axes = class_axes(run.recipe, len(run.subjects))
        if opengait.is_opengait(self.contents):
            theirs = self.trained(type(model), run.recipe.model_args)
            # The file does not name its subjects, so the same number is taken for the same ones.
            if same := theirs.classes == len(run.subjects):
                reorder_classes(theirs.model, axes, opengait.their_order(run.subjects).argsort())
            state: dict[str, Any] = {"model": theirs.model.state_dict()}
        else:
            earlier, state = self.checkpoint()
            same = (earlier.subjects, earlier.synthetic) == (run.subjects, run.synthetic)
        load_weights(model, state, self.path, keep=() if same else axes)
        classifier = " and a new classifier, since the subjects differ" if axes and not same else ""
        return f"Starting with the weights of {self.path}{classifier}."


def load_checkpoint(location: AnyPath) -> Checkpoint:
    return CheckpointFile.at(location).checkpoint()


def export(location: AnyPath, out: AnyPath, model: Model | None = None) -> None:
    """Write a run's or a checkpoint's model in OpenGait's form, with no optimizer state."""
    path, file = user_path(out), CheckpointFile.at(location)
    if path.suffix != ".pt" or path.is_dir():
        raise UsageError(f"A checkpoint goes to a file whose name ends in .pt; got {path}.")
    if path.exists() and not opengait.is_opengait(_read(path)):
        raise UsageError(f"{path} exists, and is no earlier export. Choose another --out.")
    trained = file.trained(model)
    views = opengait.their_weights(trained.model)
    contents: dict[str, Any] = {"optimizer": {}, "scheduler": {}, "iteration": trained.step}
    if trained.run:
        axes = class_axes(trained.recipe, trained.classes, model)
        reorder_classes(trained.model, axes, opengait.their_order(trained.run.subjects))
        contents["run_digest"] = trained.run.digest
    weights = {
        key: view.clone(memory_format=torch.contiguous_format) for key, view in views.items()
    }
    _save({"model": weights, **contents}, [path])


def rehearse_saving(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint as it would be read from its file."""
    data = io.BytesIO()
    try:
        torch.save(checkpoint.state, data)
        data.seek(0)
        state = _load(data)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise UsageError(
            "Opening a checkpoint never runs code, so the state of a model and its optimizer must "
            f"be tensors, NumPy arrays and plain values; got {_refused(error) or error}. Convert "
            "it in get_extra_state."
        ) from None
    return Checkpoint(checkpoint.run, state)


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
