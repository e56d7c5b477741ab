"""Recording and listing the files that could not be ingested."""

import errno
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ccgr_data.errors import DataError
from ccgr_data.store.format.manifest import SkippedFile

_LISTED_IN_FULL, _EXAMPLES = 20, 3
# What differs between faults of one cause: numbers and quoted names.
_DETAILS = re.compile(r"\d[\d,]*|'[^']*'")


class LeftOut(NamedTuple):
    """The files of one shard that were not stored."""

    faults: list[SkippedFile]
    ignored: list[str]  #: the paths of a companion's files that hold something else


class BadFileError(DataError):
    """A file or folder that gives no walk."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path} {self.cause}."


@contextmanager
def blaming(path: str) -> Iterator[None]:
    """Say which file an error is about."""
    try:
        yield
    except BadFileError:
        raise
    except DataError as error:
        raise BadFileError(path, str(error)) from None
    except OSError as error:
        if error.errno == errno.ENOMEM:  # not the file's fault
            raise MemoryError from None
        raise BadFileError(path, f"cannot be read: {error.strerror or error}") from None


def printable(name: str) -> str:
    """Escape the bytes of a file name that are not valid text."""
    return name.encode(errors="backslashreplace").decode()


def gap(name: str, cause: str, modality: str | None = None, key: str | None = None) -> SkippedFile:
    return SkippedFile(source=printable(name), cause=printable(cause), modality=modality, key=key)


def lost(modality: str, key: str) -> SkippedFile:
    cause = "is lost from the store, and these sources have no good copy of it"
    return gap(key, cause, modality, key)


def describe_faults(faults: Sequence[SkippedFile], *, in_full: bool = False) -> list[str]:
    """A line for each fault or, in a long list, a few for each cause and a count of the rest."""
    by_cause = defaultdict(list)
    for fault in faults:
        by_cause[_DETAILS.sub("", fault.cause)].append(f"{fault.source} {fault.cause}.")
    shown = len(faults) if in_full or len(faults) <= _LISTED_IN_FULL else _EXAMPLES
    lines = []
    for alike in sorted(by_cause.values(), key=len, reverse=True):
        lines += alike[:shown]
        if len(alike) > shown:
            lines.append(f"  ... and {len(alike) - shown:,} more with this cause.")
    return lines
