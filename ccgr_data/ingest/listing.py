"""Every data file of the sources, grouped by shard. It is kept on disk: there are millions."""

import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ccgr_data._runtime.ranks import Rank
from ccgr_data.catalog.keys import CELLS, Codes, format_key
from ccgr_data.errors import DataError
from ccgr_data.ingest import layout
from ccgr_data.ingest.sources import Entry, Source
from ccgr_data.store.manifest import Gap


class SourceFile(NamedTuple):
    source: Source
    entry: Entry


class Plan(NamedTuple):
    """The files for one shard, by code. More than one for a code is a fault."""

    modality: str
    subject: int
    files: dict[int, list[SourceFile]]
    size: int
    stamp: str  #: changes when any of the files does


def gap(name: str, cause: str, modality: str | None = None, code: int | None = None) -> Gap:
    name, cause = (text.encode(errors="backslashreplace").decode() for text in (name, cause))
    key = None if code is None else format_key(code)
    return Gap(source=name, cause=cause, modality=modality, key=key)


class Listing:
    """This rank's share of the sources. Subjects are dealt out by their ID."""

    def __init__(self, sources: Sequence[Source], rank: Rank) -> None:
        self._sources, self._rank = sources, rank
        self._files = sqlite3.connect("")  # a temporary file that vanishes even after a kill
        self._files.execute("CREATE TABLE files (modality, code, source, name, size, stamp, place)")
        self.faults: dict[str, Gap] = {}
        self.files = self.size = self.ignored = 0
        #: For each source with data, whether it is marked synthetic.
        self.synthetic: set[bool] = set()

    def scan(self, advance: Callable[[int], None]) -> None:
        for number in range(len(self._sources)):
            self._files.executemany(
                "INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?)", self._scan(number, advance)
            )

    def plans(self) -> Iterator[Plan]:
        rows = self._files.execute(f"SELECT * FROM files ORDER BY code / {CELLS}, 1, 2, 3, 4")
        for (modality, subject), group in groupby(rows, lambda row: (row[0], row[1] // CELLS)):
            files: dict[int, list[SourceFile]] = {}
            digest, total = hashlib.sha256(), 0
            for _, code, number, name, size, stamp, place in group:
                file = SourceFile(
                    self._sources[number], Entry(os.fsdecode(name), size, stamp, place)
                )
                files.setdefault(code, []).append(file)
                digest.update(repr((code, name, size, stamp)).encode())
                total += size
            yield Plan(modality, subject, files, total, digest.hexdigest())

    def codes(self) -> Codes:
        found = self._files.execute("SELECT DISTINCT code FROM files")
        return np.fromiter((code for (code,) in found), np.int32)

    def modalities(self) -> set[str]:
        return {name for (name,) in self._files.execute("SELECT DISTINCT modality FROM files")}

    def close(self) -> None:
        self._files.close()

    def _is_mine(self, subject: int | None) -> bool:
        return subject is None or subject % self._rank.world_size == self._rank.rank

    def _scan(self, number: int, advance: Callable[[int], None]) -> Iterator[tuple[object, ...]]:
        source, before = self._sources[number], self.files
        above = source.path.parts[-3:]  # the source may itself be a subject's or a walk's folder
        marked = any((up / layout.SYNTHETIC_MARK).exists() for up in source.path.parents[:3])

        def wanted(folder: str) -> bool:
            return self._is_mine(layout.subject_of_walk((*above, *folder.split("/"))))

        for entry in source.entries(wanted):
            advance(1)
            parts = entry.name.split("/")
            marked |= parts[-1] == layout.SYNTHETIC_MARK
            if found := self._place(entry, above, parts):
                modality, code = found
                if self._is_mine(code // CELLS):
                    self.files += 1
                    self.size += entry.size
                    yield (modality, code, number, os.fsencode(entry.name), *entry[1:4])
        if self.files > before:
            self.synthetic.add(marked)

    def _place(
        self, entry: Entry, above: Sequence[str], parts: Sequence[str]
    ) -> tuple[str, int] | None:
        try:
            if not any(layout.is_clutter(part) for part in parts if part != ".."):
                if entry.problem:
                    raise DataError(entry.problem)
                if found := layout.identify((*above, *parts)):
                    return found
            self.ignored += 1
        except DataError as error:
            # One fault for an unknown folder, not one for each file under it.
            levels = error.levels if isinstance(error, layout.UnknownFolderError) else 0
            name = "/".join(parts[: len(parts) - levels]) or entry.name
            self.faults[name] = gap(name, str(error))
        return None
