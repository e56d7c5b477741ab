"""Checked reads: from the disk, or from the cache and then the network."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine  # as zlib's, but ten times as fast

from ccgr_data._runtime.processes import PerProcess
from ccgr_data._runtime.threads import stop_if_abandoned, waiting
from ccgr_data.errors import DataError, LostError
from ccgr_data.store.format.manifest import File
from ccgr_data.store.format.packed import Packed
from ccgr_data.store.io.cache import Cache
from ccgr_data.store.io.local import read_files
from ccgr_data.store.io.location import Location
from ccgr_data.store.io.ranges import BRIDGED_GAP, NEIGHBOUR_GAP, Range, Span, merge, widen

if TYPE_CHECKING:
    from ccgr_data.store.io.remote import Remote

_TRIES_FOR_A_CHECKSUM = 3
# Timeout for another process's download.
_LONGEST_WAIT = 10.0


class Reader:
    """Reads spans of a store's files. Safe to use from any thread, and to fork or pickle."""

    def __init__(self, location: Location, cache: Cache | None = None) -> None:
        self.location = location
        self.cache = None if location.folder else cache
        #: Gives the key of a span's code.
        self.key_of: Callable[[int], str] = str
        self._remote = PerProcess(partial(_connect, location))

    def read_small(self, name: str, limit: int) -> bytes | None:
        """A file of unknown size and checksum, up to `limit` bytes. None if it does not exist."""
        try:
            if self.location.folder:
                with (self.location.folder / name).open("rb") as file:
                    return file.read(min(limit, os.fstat(file.fileno()).st_size))
            [body] = self._remote.get().fetch([(name, 0, limit)], exact=False)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            body = DataError(error.strerror)
        if isinstance(body, DataError):
            raise DataError(f"Cannot read {self.location}/{name}: {body}.")
        return body

    def read(self, spans: Sequence[Span], *, bridge: bool = False) -> Packed:
        """Each span's bytes, which have passed their checksum."""
        members = Packed.allocate([span.size for span in spans])
        self.read_into(spans, members, bridge=bridge)
        return members

    def read_into(self, spans: Sequence[Span], members: Packed, *, bridge: bool = False) -> None:
        """`read`, into memory that the caller gives."""
        wanted = _Wanted(spans, members)
        if self.location.folder:
            wanted.read_files(self._local_path)
        else:
            if self.cache:
                self._read_through(self.cache, wanted, bridge)
            # A cache may already have what lies in a gap.
            gap = BRIDGED_GAP if bridge and not self.cache else NEIGHBOUR_GAP
            for _ in range(_TRIES_FOR_A_CHECKSUM):
                if missing := wanted.missing():
                    self._download(spans, members, merge(spans, missing, gap))
                    wanted.check(missing)
        for number in wanted.missing():
            raise self._error(spans[number], self._diagnose(spans[number]))

    def peek(self, spans: Sequence[Span], *, download: bool) -> Packed:
        """Each span's bytes, unchecked, for a caller that can check them and can do without them.

        What is not on this machine's disk comes back as zeros, unless `download` is true.
        """
        members = Packed.allocate([span.size for span in spans], np.zeros)
        if self.location.folder or self.cache:
            read_files(spans, range(len(spans)), self._local_path, members)
        holes = [number for number, member in enumerate(members) if not any(member)]
        if holes and download and not self.location.folder:
            self._download(spans, members, merge(spans, holes))
        return members

    def _local_path(self, file: File) -> str:
        return self.cache.mirror(file) if self.cache else f"{self.location.folder}/{file.path}"

    def _read_through(self, cache: Cache, wanted: "_Wanted", bridge: bool) -> None:
        spans = wanted.spans

        def requests(numbers: list[int]) -> list[Range]:
            exact = merge(spans, numbers)
            wide = widen(exact) if bridge else exact
            return wide if cache.has_room(sum(part.size for part in wide)) else exact

        wanted.read_files(cache.mirror)
        others, deadline = wanted.missing(), time.monotonic() + _LONGEST_WAIT
        while others and time.monotonic() < deadline:
            with cache.claim(requests(others)) as ranges:
                mine = {number for part in ranges for number in part.spans}
                wanted.read_files(cache.mirror, mine)  # perhaps fetched just now
                if missing := wanted.missing(mine):
                    self._download(spans, wanted.members, requests(missing))
                    wanted.check(missing)
            if others := [number for number in others if number not in mine]:
                stop_if_abandoned()
                with waiting():
                    time.sleep(0.01)

    def _download(self, spans: Sequence[Span], members: Packed, ranges: list[Range]) -> None:
        requests = [(part.file.path, part.start, part.stop) for part in ranges]
        for part, body in zip(ranges, self._remote.get().fetch(requests), strict=True):
            if isinstance(body, DataError):
                raise self._error(spans[part.spans[0]], body)
            if self.cache:
                self.cache.write(part, body)
            for number in part.spans:
                start = spans[number].offset - part.start
                members[number][:] = memoryview(body)[start : start + spans[number].size]

    def _diagnose(self, span: Span) -> DataError:
        if self.location.folder:
            try:
                with (self.location.folder / span.file.path).open("rb") as file:
                    size = os.fstat(file.fileno()).st_size
                    file.seek(span.offset)
                    file.read(span.size)
            except FileNotFoundError:
                return LostError("the file is missing")
            except OSError as error:
                return DataError(str(error.strerror).lower())
            if size != span.file.size:
                return LostError(f"the file has {size:,} bytes and should have {span.file.size:,}")
        return LostError("its checksum does not match")

    def _error(self, span: Span, cause: DataError) -> DataError:
        what = "" if span.code is None else f"{self.key_of(span.code)} from "
        return type(cause)(
            f"Cannot read {what}{self.location}/{span.file.path}: {cause}. "
            "`ccgr verify` lists all that is wrong with a store."
        )


def _connect(location: Location) -> "Remote":
    from ccgr_data.store.io.remote import Remote  # aiohttp takes 0.1 s to import

    return Remote(location)


class _Wanted:
    """Spans, room for their bytes, and which of those have yet to pass their checksum."""

    def __init__(self, spans: Sequence[Span], members: Packed) -> None:
        self.spans, self.members = spans, members
        self._missing = set(range(len(spans)))

    def missing(self, among: Iterable[int] | None = None) -> list[int]:
        return sorted(self._missing if among is None else self._missing.intersection(among))

    def read_files(
        self, path_of: Callable[[File], str], among: Iterable[int] | None = None
    ) -> None:
        self.check(read_files(self.spans, self.missing(among), path_of, self.members))

    def check(self, filled: list[int]) -> None:
        """Accept those of the numbered members that pass their checksum."""
        spans, members = self.spans, self.members
        if len(filled) < len(self._missing) or not self._all_pass():
            filled = [n for n in filled if crc32(members[n]) == spans[n].checksum]
        self._missing.difference_update(filled)

    def _all_pass(self) -> bool:
        """Check every member, once all are filled, in one call: each call gives up the GIL."""
        expected = 0
        for _, _, size, checksum, _ in self.spans:
            expected = crc32_combine(expected, checksum, size)
        return crc32(self.members.data) == expected
