"""A run's folder and its checkpoint."""

import hashlib
import io
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from textwrap import shorten
from typing import Any

import torch
from filelock import FileLock, Timeout

from ccgr_data import CCGR
from ccgr_data._runtime.files import atomic_write, user_path
from ccgr_data.catalog.names import Record
from ccgr_data.catalog.selection import Selection
from ccgr_data.errors import DataError, UsageError
from ccgr_data.training.models import GaitModel
from ccgr_data.training.recipes import Recipe
from ccgr_data.training.trainer import build_model

FORMAT = 1
CHECKPOINT = "checkpoint.pt"
SUMMARY = "run.json"
LOG = "log.jsonl"
EMBEDDINGS = "embeddings.npz"

AnyPath = str | PathLike[str]
Checkpoint = dict[str, Any]


class Run(Record):
    """A recipe and the data that it is given."""

    recipe: Recipe
    root: str
    filters: dict[str, list[Any]]
    subjects: tuple[int, ...]
    sequences: int
    fingerprint: str  #: of the keys and lengths, so the same data may move to another root
    synthetic: bool

    @classmethod
    def of(cls, recipe: Recipe, ds: CCGR, filters: Mapping[str, Any]) -> "Run":
        digest = hashlib.sha256()
        for rows in ds.table.select(["key", f"{recipe.modality}_length"]).to_batches(65_536):
            pairs = zip(*(column.to_pylist() for column in rows.columns), strict=True)
            digest.update("".join(f"{key} {length}\n" for key, length in pairs).encode())
        return cls(
            recipe=recipe,
            root=ds.root,
            filters=Selection(**{"split": "train", **filters}).filters,
            subjects=tuple(ds.subjects),
            sequences=len(ds),
            fingerprint=digest.hexdigest()[:16],
            synthetic=ds.synthetic,
        )

    def describe(self) -> str:
        recipe = self.recipe
        return (
            f"{recipe.model} for {recipe.steps:,} steps with {self.sequences:,} "
            f"{'synthetic ' if self.synthetic else ''}{recipe.modality} sequences "
            f"of {len(self.subjects)} subjects"
        )

    def differences(self, earlier: "Run") -> list[str]:
        """What makes this another run than `earlier`, in words."""
        old, new = earlier._identity(), self._identity()
        return [
            f"{name} was {old.get(name, 'not given')}, now {new.get(name, 'not given')}"
            for name in new | old
            if old.get(name) != new.get(name)
        ]

    def _identity(self) -> dict[str, Any]:
        kind = "synthetic sequences" if self.synthetic else "sequences"
        return {
            **self.recipe.model_dump(),
            **{name: shorten(str(values), 80) for name, values in self.filters.items()},
            "the data": f"{self.sequences:,} {kind} (fingerprint {self.fingerprint})",
        }


def save_checkpoint(folder: Path, run: Run, state: Mapping[str, Any]) -> None:
    """Replace the checkpoint, whole or not at all. It holds only tensors and plain values."""
    contents = io.BytesIO()  # torch reports a full disk as a RuntimeError that names no cause
    torch.save({"format": FORMAT, "run": run.model_dump(mode="json"), **state}, contents)
    with atomic_write(folder / CHECKPOINT) as file:
        file.write(contents.getbuffer())
    with atomic_write(folder / SUMMARY) as file:  # for people to read
        file.write(run.model_dump_json(indent=2).encode())


def load_checkpoint(location: AnyPath) -> tuple[Run, Checkpoint]:
    """Read a run's folder, or a checkpoint file, onto the CPU. No code in it is ever run."""
    path = user_path(location)
    path = path / CHECKPOINT if path.is_dir() else path
    if not path.is_file():
        raise UsageError(f"There is no checkpoint at {path}. Give the --out of `ccgr train`.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load checks no checksums
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(damaged)
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError) as error:
        raise DataError(f"{path} is damaged, or is no checkpoint of `ccgr train`.") from error
    if not isinstance(checkpoint, dict) or not {"format", "run"} <= checkpoint.keys():
        raise DataError(f"{path} is a torch file, but no checkpoint of `ccgr train`.")
    if checkpoint["format"] != FORMAT:
        raise DataError(
            f"{path} has format {checkpoint['format']}, and this release reads format {FORMAT}. "
            "Upgrade ccgr-data."
        )
    return Run.model_validate(checkpoint["run"]), checkpoint


def load_model(location: AnyPath) -> GaitModel:
    """The model of a run's folder or checkpoint file, on the CPU and in evaluation mode."""
    return restore_model(*load_checkpoint(location))


def restore_model(run: Run, checkpoint: Checkpoint) -> GaitModel:
    model = build_model(run.recipe, len(run.subjects))
    model.load_state_dict(checkpoint["model"])
    return model.eval()


@contextmanager
def claimed(folder: Path, run: Run) -> Iterator[Checkpoint | None]:
    """Hold `folder` for `run`. Yields the checkpoint to resume from, if there is one."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise UsageError(
            f"Another process is training in {folder}. Choose another --out."
        ) from None
    with lock:
        yield _resumable(folder, run)


def _resumable(folder: Path, run: Run) -> Checkpoint | None:
    if not (folder / CHECKPOINT).exists():
        if taken := [name for name in (SUMMARY, LOG, EMBEDDINGS) if (folder / name).exists()]:
            raise UsageError(
                f"{folder} holds {taken[0]} but no checkpoint to resume. Choose another --out."
            )
        return None
    earlier, checkpoint = load_checkpoint(folder)
    if not (differences := run.differences(earlier)):
        return checkpoint
    log = folder / LOG
    if checkpoint["step"] == 0 and not (log.exists() and log.stat().st_size):
        return None  # it never got going, perhaps for lack of memory, so there is nothing to lose
    raise UsageError(
        f"{folder} holds a different run: {'; '.join(differences)}. "
        "Repeat its command to resume it, or choose another --out."
    )
