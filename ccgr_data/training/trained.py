"""A trained model from any checkpoint: opening it, starting from it, and exporting it."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data.errors import UsageError
from ccgr_data.training.distributed import say
from ccgr_data.training.models.registry import Model
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.run import opengait
from ccgr_data.training.run.checkpoint import (
    as_checkpoint,
    checkpoint_path,
    read_torch_file,
    save_torch_file,
)
from ccgr_data.training.run.record import Run, Seen, Start
from ccgr_data.training.weights import build_model, check_fit, class_axes


class Trained(NamedTuple):
    model: nn.Module  #: on the CPU, in evaluation mode
    recipe: Recipe  #: builds the model. Without a run, it says nothing of how it was trained.
    classes: int
    step: int
    run: Run | None  #: None for OpenGait's checkpoints, which record nothing else

    @property
    def seen(self) -> Seen:
        return self.run.seen if self.run else Seen(complete=False)


class TorchFile(NamedTuple):
    """A checkpoint as it was read, which one rank can send to the others."""

    path: Path
    contents: Any

    @classmethod
    def at(cls, location: AnyPath) -> "TorchFile":
        path = checkpoint_path(location)
        return cls(path, read_torch_file(path))

    def trained(self, given: Model | None = None) -> Trained:
        if opengait.is_opengait(self.contents):
            recipe, classes, model = opengait.import_model(self.contents["model"], self.path, given)
            return Trained(model.eval(), recipe, classes, self.contents["iteration"], None)
        run, state = as_checkpoint(self.contents, self.path)
        model = build_model(run.recipe, len(run.subjects), given)
        check_fit(state["model"], model.state_dict(), self.path, type(model).__name__)
        model.load_state_dict(state["model"])
        return Trained(model.eval(), run.recipe, len(run.subjects), state["step"], run)

    def as_start(self, location: AnyPath) -> Start:
        path = str(user_path(location).resolve())
        if opengait.is_opengait(self.contents):
            return Start(path=path, step=self.contents["iteration"], seen=Seen(complete=False))
        run, state = as_checkpoint(self.contents, self.path)
        return Start(path=path, step=state["step"], seen=run.seen)

    def copy_into(self, model: nn.Module, run: Run) -> None:
        """Give a new run's model these weights, with their classifier if it fits its subjects."""
        axes = class_axes(run.recipe, len(run.subjects))
        if opengait.is_opengait(self.contents):
            theirs = self.trained(type(model))
            # The file does not name its subjects, so the same number is taken for the same ones.
            if same := theirs.classes == len(run.subjects):
                _reorder(theirs.model, axes, opengait.their_order(run.subjects).argsort())
            weights = theirs.model.state_dict()
        else:
            earlier, state = as_checkpoint(self.contents, self.path)
            same = (earlier.subjects, earlier.synthetic) == (run.subjects, run.synthetic)
            weights = state["model"]
        own = model.state_dict()
        weights = {**weights, **({} if same else {key: own[key] for key in axes})}
        check_fit(weights, own, self.path, run.recipe.model)
        model.load_state_dict(weights)
        classifier = " and a new classifier, since the subjects differ" if axes and not same else ""
        say(f"Starting with the weights of {self.path}{classifier}.")


def load_model(location: AnyPath, model: Model | None = None) -> nn.Module:
    """The model of a run, of one of its checkpoints or of OpenGait's, on the CPU, for evaluation.

    For a model of your own, pass its class again: opening a run never imports code.
    """
    return TorchFile.at(location).trained(model).model


def export(location: AnyPath, out: AnyPath, model: Model | None = None) -> None:
    """Write a run's or a checkpoint's model in OpenGait's form, with no optimiser state."""
    path, file = user_path(out), TorchFile.at(location)
    if path.suffix != ".pt" or path.is_dir():
        raise UsageError(f"A checkpoint goes to a file whose name ends in .pt; got {path}.")
    if path.exists() and not opengait.is_opengait(read_torch_file(path)):
        raise UsageError(f"{path} exists, and is no earlier export. Choose another --out.")
    trained = file.trained(model)
    views = opengait.their_weights(trained.model)
    if trained.run:
        axes = class_axes(trained.recipe, trained.classes, model)
        _reorder(trained.model, axes, opengait.their_order(trained.run.subjects))
    weights = {
        key: view.clone(memory_format=torch.contiguous_format) for key, view in views.items()
    }
    contents = {"model": weights, "optimizer": {}, "scheduler": {}, "iteration": trained.step}
    save_torch_file(contents, [path])


def _reorder(model: nn.Module, axes: dict[str, int], order: torch.Tensor) -> None:
    """Put the classifier's classes in another order, in place."""
    weights = model.state_dict()
    for key, axis in axes.items():
        weights[key].copy_(weights[key].index_select(axis, order))
