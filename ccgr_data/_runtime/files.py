"""Paths as users type them, and local files that appear whole or not at all."""

import os
import platform
import re
import secrets
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

AnyPath = str | os.PathLike[str]

# Windows gives "access denied" or "sharing violation" for replacing a file that is open elsewhere.
_OPEN_ELSEWHERE = (5, 32)
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1, 2, 4, 8)

_HOST = f"{zlib.crc32(os.fsencode(platform.node())):08x}"
_SCRATCH = re.compile(r"\.(?P<name>.+)\.(?P<host>[0-9a-f]{8})?[0-9a-f]{8}\.partial")
#: Seconds without a write after which a scratch file is removed where locks cannot be trusted.
_ABANDONED_AFTER = 24 * 3600


def user_path(given: AnyPath) -> Path:
    """Every path from a user goes through here: a shell leaves the `~` in `--out=~/a.png`."""
    return Path(given).expanduser()


@contextmanager
def atomic_write(path: Path, *, clean_folder: bool = True) -> Iterator[BinaryIO]:
    """Write beside `path`, and move the result into place only if the block succeeds.

    Each write has its own scratch file, so two at once never mix: the later to finish stays.
    With `clean_folder`, the scratch files that killed jobs left in the folder are removed first.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if clean_folder:
        _remove_abandoned(path)
    with _new_scratch_file(path) as (scratch, file):
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        replace_file(scratch, path)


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


@contextmanager
def _new_scratch_file(path: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """A file that stays locked for the whole block, even once closed, to show that it is in use."""
    while True:
        scratch = path.with_name(f".{path.name}.{_HOST}{secrets.token_hex(4)}.partial")
        with ExitStack() as stack:
            stack.callback(scratch.unlink, missing_ok=True)
            file = stack.enter_context(scratch.open("xb"))
            if sys.platform != "win32":
                stack.callback(os.close, held := os.dup(file.fileno()))
                with suppress(OSError):  # the filesystem has no locks
                    fcntl.flock(held, fcntl.LOCK_EX)
            if scratch.exists():  # another job may have cleaned the folder just before the lock
                yield scratch, file
                return


def _remove_abandoned(path: Path) -> None:
    """Remove the scratch files beside `path` that no running job is writing."""
    for scratch in path.parent.glob(".*.partial"):
        if (match := _SCRATCH.fullmatch(scratch.name)) is None:
            continue
        with suppress(OSError):  # it is gone already, or another user's
            is_old = time.time() - scratch.stat().st_mtime > _ABANDONED_AFTER
            # Some network filesystems hide one machine's locks from another.
            is_ours = match["host"] == _HOST or match["name"] == path.name
            if is_old or is_ours:
                _remove_unless_locked(scratch, is_old)


def _remove_unless_locked(scratch: Path, is_old: bool) -> None:
    if sys.platform != "win32":
        with scratch.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            except OSError:  # the filesystem has no locks
                if not is_old:
                    return
            scratch.unlink()
    elif is_old:
        scratch.unlink()
