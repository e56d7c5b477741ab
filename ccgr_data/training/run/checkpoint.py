"""Writing and reading checkpoint files. They hold only tensors and plain values."""

import io
import pickle
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import ValidationError

from ccgr_data._runtime.files import AnyPath, atomic_write, user_path
from ccgr_data.errors import DataError, UsageError
from ccgr_data.training.run.folder import BEST, CHECKPOINT, saving
from ccgr_data.training.run.record import Run

#: Format 2 only adds fields that have defaults, so format 1 is read as it is.
FORMAT = 2


class Checkpoint(NamedTuple):
    run: Run
    state: dict[str, Any]  #: the trainer's, the loader's, and any validation scores


def save_torch_file(contents: Mapping[str, object], paths: Iterable[Path]) -> None:
    """Replace each of the files, whole or not at all."""
    data = io.BytesIO()  # torch reports a full disk as a RuntimeError that names no cause
    torch.save(contents, data)
    for path in paths:
        with saving(path), atomic_write(path) as file:
            file.write(data.getbuffer())


def save_checkpoint(checkpoint: Checkpoint, paths: Iterable[Path]) -> None:
    run = checkpoint.run.model_dump(mode="json")
    save_torch_file({**checkpoint.state, "format": FORMAT, "run": run}, paths)


def checkpoint_path(location: AnyPath) -> Path:
    """A run's folder stands for its best checkpoint if it validates, and else for its latest."""
    path = user_path(location)
    if path.is_dir():
        path /= BEST if (path / BEST).exists() else CHECKPOINT
    if not path.is_file():
        raise UsageError(f"There is no checkpoint at {path}. Give the --out of `ccgr train`.")
    return path


def read_torch_file(path: Path) -> object:
    """The file's contents, on the CPU. No code in it is ever run."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load checks no checksums
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(damaged)
        return torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError) as error:
        raise DataError(f"{path} is damaged, or is no checkpoint of `ccgr train`.") from error


def as_checkpoint(contents: object, path: Path) -> Checkpoint:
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


def load_checkpoint(location: AnyPath) -> Checkpoint:
    path = checkpoint_path(location)
    return as_checkpoint(read_torch_file(path), path)
