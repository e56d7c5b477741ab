"""A run's folder: its lock, and the files that describe the run to people."""

import json
import platform
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from ccgr_data._runtime.files import atomic_write
from ccgr_data._runtime.ranks import current_rank
from ccgr_data._runtime.user_code import files_to_keep
from ccgr_data.errors import DataError, UsageError
from ccgr_data.evaluation.report.files import CHECKPOINT, RUN_JSON
from ccgr_data.evaluation.run.record import FORMAT, Run, TrainingJob
from ccgr_data.store.io.location import without_secrets

SOURCE = "source"

_LIBRARIES = ["ccgr-data", "torch", "numpy", "transformers", "timm", "torchvision"]
_LIBRARIES += ["av", "opencv-python", "opencv-python-headless"]


def kept_checkpoint(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step-{step:06d}.pt"


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Keep other jobs out of the folder. A new folder that stays empty is removed again."""
    is_new = not folder.exists()
    with saving(folder):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise UsageError(
            f"Another process is training in {folder}. Choose another --out."
        ) from None
    try:
        with lock:
            yield
    finally:
        if is_new and not (folder / CHECKPOINT).exists():
            (folder / ".lock").unlink(missing_ok=True)
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def saving(path: Path) -> Iterator[None]:
    """Explain a write that fails, as on a full disk."""
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Cannot write {path}: {error.strerror}. What was saved before is whole. Fix that, "
            "and repeat the command to resume."
        ) from None


def write_file(path: Path, data: bytes | memoryview) -> None:
    """Replace the file whole, or not at all."""
    with saving(path), atomic_write(path) as file:
        file.write(data)


def _update_file(path: Path, data: bytes) -> None:
    if not (path.is_file() and path.read_bytes() == data):
        write_file(path, data)


def write_run_json(folder: Path, run: Run) -> None:
    record = run.model_dump(mode="json", exclude={"data": {"gaps"}, "validation_data": {"gaps"}})
    _update_file(folder / RUN_JSON, json.dumps({"format": FORMAT} | record, indent=2).encode())


def copy_sources(folder: Path, network: type) -> None:
    for name, text in files_to_keep(network).items():
        _update_file(folder / SOURCE / name, text)


def set_sources_aside(folder: Path, step: int) -> None:
    """Keep the code that trained the run up to this step, before changed code replaces it."""
    kept = folder / f"{SOURCE}-until-step-{step}"
    if (folder / SOURCE).is_dir() and not kept.exists():
        (folder / SOURCE).rename(kept)


def this_job(first_step: int, device: torch.device, precision: str) -> TrainingJob:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return TrainingJob(
        first_step=first_step,
        command=shlex.join(_command()).encode(errors="replace").decode(),
        versions=versions | ({"cuda": torch.version.cuda} if torch.version.cuda else {}),
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        precision=precision,
        ranks=current_rank().world_size,
    )


def _command() -> list[str]:
    """Any argument of a user's script may be a credential. Of ours, only a URL can hold one."""
    program, *arguments = map(without_secrets, sys.argv)
    is_ours = Path(program).name == "ccgr" or Path(program).parent.name == "ccgr_data"
    return ["ccgr", *arguments] if is_ours else [program]
