"""Byte ranges: merging neighbours, and reading them from local files."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from io import FileIO
from itertools import groupby
from operator import attrgetter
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
    """One read, which serves the spans with these numbers."""

    file: File
    start: int
    stop: int
    spans: list[int]

    @property
    def size(self) -> int:
        return self.stop - self.start


#: Gives the bytes of each range. They may be short or wrong: the caller checks.
Fetch = Callable[[Sequence[Range]], Sequence[bytes]]


def merge(spans: Sequence[Span], numbers: Iterable[int], gap: int = NEIGHBOUR_GAP) -> list[Range]:
    """The fewest reads that cover the numbered spans and cross no `gap` bytes between two."""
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


def read_files(ranges: Sequence[Range], path_of: Callable[[File], str]) -> list[bytes]:
    """Read from local files, one open at a time. What cannot be read comes back empty."""
    bodies: list[bytes] = []
    for _, group in groupby(ranges, attrgetter("file.path")):
        parts = list(group)
        try:
            with open(path_of(parts[0].file), "rb", buffering=0) as file:  # noqa: PTH123
                bodies += [_read_at(file, part.start, part.size) for part in parts]
        except OSError:
            bodies += [b""] * len(parts)
    return bodies


def _read_at(file: FileIO, start: int, size: int) -> bytes:
    if sys.platform == "win32":
        file.seek(start)
        return file.read(size)
    return os.pread(file.fileno(), size, start)
