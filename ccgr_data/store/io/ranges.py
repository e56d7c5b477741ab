"""Byte ranges: merging neighbours into one request."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from ccgr_data.store.format.manifest import File

# Between neighbouring members lie padding, a header, a .json and a header: under four tar blocks.
# Any wider gap holds a sequence that was not asked for.
NEIGHBOUR_GAP = 4 * 512
# About what can be transferred in the time that one more request would take.
BRIDGED_GAP = 2**16
_LARGEST_MERGE = 2**24
# Once this share of a file is wanted, the rest costs less than the requests that it saves.
_WORTH_THE_WHOLE = 1 / 8


class Span(NamedTuple):
    """Bytes that are wanted, and their CRC-32."""

    file: File
    offset: int
    size: int
    checksum: int
    code: int | None = None  #: of the sequence, to name it in an error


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


def widen(ranges: list[Range]) -> list[Range]:
    """Merged ranges, with one request for the whole of each small file that they want much of."""
    widened = []
    for _, group in groupby(ranges, lambda part: part.file.path):
        own = list(group)
        file, wanted = own[0].file, sum(part.size for part in own)
        if len(own) > 1 and file.size <= min(_LARGEST_MERGE, wanted / _WORTH_THE_WHOLE):
            own = [Range(file, 0, file.size, [number for part in own for number in part.spans])]
        widened += own
    return widened
