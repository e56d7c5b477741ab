"""Paths as users type them, and local files that appear whole or not at all."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

AnyPath = str | os.PathLike[str]

# Windows gives "access denied" or "sharing violation" for replacing a file that is open elsewhere.
_OPEN_ELSEWHERE = (5, 32)
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1, 2, 4, 8)


def user_path(given: AnyPath) -> Path:
    """Every path from a user goes through here: a shell leaves the `~` in `--out=~/a.png`."""
    return Path(given).expanduser()


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, and move the result into place only if the block succeeds.

    Each write has a scratch file of its own, so two at once never mix: the later to finish stays.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with scratch.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        replace_file(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def replace_file(new: Path, old: Path) -> None:
    """Put `new` in the place of `old`. On Windows, wait a while for its readers to close it."""
    for pause in _PAUSES:
        try:
            new.replace(old)
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _OPEN_ELSEWHERE:
                raise
            time.sleep(pause)
        else:
            return
    raise PermissionError(f"Cannot replace {old} while another program has it open. Close that.")


def remove_scratch_files(folder: Path, name: str = "*") -> None:
    """Delete what killed writes of `name` left under a folder, whose lock the caller holds."""
    for scratch in folder.rglob(f".{name}.*partial"):
        scratch.unlink(missing_ok=True)
