"""A run's folder: the names of its files, and holding it for one job."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ccgr_data._runtime.files import remove_scratch_files
from ccgr_data.errors import DataError, UsageError

CHECKPOINT = "checkpoint.pt"
BEST = "best.pt"
SUMMARY = "run.json"
LOG = "log.jsonl"
EMBEDDINGS = "embeddings.npz"
SCORES = "scores.json"
#: Says which checkpoint and test set the embeddings and scores are of.
STAMP = ".scored"


def kept_checkpoint(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step-{step:06d}.pt"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other jobs out of the folder. One that was made for nothing is removed again."""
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
            for name in (CHECKPOINT, BEST, "step-*.pt", SUMMARY, LOG, EMBEDDINGS):
                remove_scratch_files(folder, name)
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
            f"Cannot write {path}: {error.strerror}. What was saved before is whole. Mend that, "
            "and repeat the command to go on from there."
        ) from None
