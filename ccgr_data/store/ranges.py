"""Byte ranges: reading them from local files, and merging neighbours into one request."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from ccgr_data.store.manifest import File

# Between neighbouring members lie padding, a header, a .json and a header: under four tar blocks.
# Any wider gap holds a sequence that was not asked for.
NEIGHBOUR_GAP = 4 * 512
# About what can be transferred in the time that one more request would take.
BRIDGED_GAP = 2**16
_LARGEST_MERGE = 2**24


class Span(NamedTuple):
    """Bytes that are wanted, and their CRC-32."""

    file: File
    offset: int
    size: int
    checksum: int
    code: int | None = None


@dataclass(slots=True)
class Range:
    """One request, which serves the spans with these numbers."""

    file: File
    start: int
    stop: int
    spans: list[int]

    @property
    def size(self) -> int:
        return self.stop - self.start


def merge(spans: Sequence[Span], numbers: Iterable[int], gap: int = NEIGHBOUR_GAP) -> list[Range]:
    """The fewest requests that cover the numbered spans and cross no `gap` bytes between two."""
    ranges: list[Range] = []
    last = None
    for _, offset, number in sorted([(spans[n].file.path, spans[n].offset, n) for n in numbers]):
        file, stop = spans[number].file, offset + spans[number].size
        if (
            last is not None
            and last.file is file
            and offset - last.stop < gap
            and stop - last.start <= _LARGEST_MERGE
        ):
            last.stop = max(last.stop, stop)
            last.spans.append(number)
        else:
            ranges.append(last := Range(file, offset, stop, [number]))
    return ranges


def read_files(
    spans: Sequence[Span], numbers: Iterable[int], path_of: Callable[[File], str]
) -> Iterator[tuple[int, bytes]]:
    """Each numbered span's bytes, unchecked, with one file open at a time. Failures are left out.

    Nothing is merged: the kernel's read-ahead does that for less.
    """
    by_file: dict[str, list[int]] = {}
    for number in numbers:
        by_file.setdefault(spans[number].file.path, []).append(number)
    for own in by_file.values():
        with suppress(OSError):
            descriptor = os.open(path_of(spans[own[0]].file), os.O_RDONLY | BINARY)
            try:
                for number in own:
                    yield number, _read_at(descriptor, spans[number].size, spans[number].offset)
            finally:
                os.close(descriptor)


if sys.platform == "win32":
    BINARY = os.O_BINARY

    def _read_at(descriptor: int, size: int, offset: int) -> bytes:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, size)
else:
    BINARY, _read_at = 0, os.pread
