"""A run's folder: its lock, and the files that describe the run to people."""

import json
import os
import platform
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from ccgr_data._runtime.files import atomic_write
from ccgr_data._runtime.ranks import current_rank
from ccgr_data._runtime.user_code import Code
from ccgr_data.errors import DataError, UsageError
from ccgr_data.evaluation.report.files import CHECKPOINT, RUN_JSON
from ccgr_data.store.io.location import without_secrets
from ccgr_data.training.run.record import Run, TrainingJob

SOURCE = "source"

_LIBRARIES = ("ccgr-data", "torch", "numpy", "av", "transformers", "timm", "torchvision")
_SECRET_OPTIONS = ("key", "secret", "token", "password", "credential")
_SECRET_VARIABLE = re.compile(r".*(KEY|KEY_ID|SECRET|TOKEN|PASSWORD)")
_SHORTEST_SECRET = 8  # a variable's shorter value, such as "1", would match ordinary code
_URL = re.compile(rb"""://[^\s"'`]+""")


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


def read_run_json(folder: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged, since the checkpoint has all that it says."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        return dict(json.loads((folder / RUN_JSON).read_bytes()))
    return {}


def write_run_json(folder: Path, run: Run, step: int, best: Mapping[str, Any] | None) -> None:
    """`best` has the step and scores of the best validation so far."""
    without_bitmaps: Any = {"data": {"bitmap"}, "validation_data": {"bitmap"}, "validation": True}
    update_run_json(
        folder,
        digest=run.digest,
        step=step,
        scored_step=best["step"] if best else step,
        settings=run.settings(),
        validation=best,
        validation_subjects=run.validation,
        **run.model_dump(mode="json", exclude=without_bitmaps),
    )


def update_run_json(folder: Path, **fields: object) -> None:
    _update_file(folder / RUN_JSON, json.dumps(read_run_json(folder) | fields, indent=2).encode())


def copy_sources(folder: Path, code: Iterable[Code], storage_options: Mapping[str, Any]) -> None:
    """Keep the user's files beside the run. A script may spell out its credentials."""
    for name, text in {name: text for own in code for name, text in own.sources.items()}.items():
        _update_file(folder / SOURCE / name, _redacted(text, storage_options))


def set_sources_aside(folder: Path, step: int) -> None:
    """Keep the code that trained the run up to this step, before changed code replaces it."""
    kept = folder / f"{SOURCE}-until-step-{step}"
    if (folder / SOURCE).is_dir() and not kept.exists():
        (folder / SOURCE).rename(kept)


def this_job(
    first_step: int, device: torch.device, precision: str, storage_options: Mapping[str, Any]
) -> TrainingJob:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    program, *arguments = map(without_secrets, sys.argv)
    is_ccgr = Path(program).name == "ccgr" or Path(program).parent.name == "ccgr_data"
    command = shlex.join(["ccgr" if is_ccgr else program, *arguments]).encode(errors="replace")
    return TrainingJob(
        first_step=first_step,
        command=_redacted(command, storage_options).decode(),
        versions=versions | ({"cuda": torch.version.cuda} if torch.version.cuda else {}),
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        precision=precision,
        ranks=current_rank().world_size,
    )


def _redacted(text: bytes, storage_options: Mapping[str, Any]) -> bytes:
    """Without the secrets that are in the options, in the environment or in a URL."""
    variables = [
        value
        for name, value in os.environ.items()
        if _SECRET_VARIABLE.fullmatch(name) and len(value) >= _SHORTEST_SECRET
    ]
    for secret in sorted([*_secrets_in(storage_options), *variables], key=len, reverse=True):
        text = text.replace(os.fsencode(secret), b"<removed>")
    return _URL.sub(lambda url: os.fsencode(without_secrets(os.fsdecode(url[0]))), text)


def _secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif value and isinstance(value, str) and any(w in name.lower() for w in _SECRET_OPTIONS):
            yield value
