"""Listing CCGR's download and grouping its files by shard, in SQLite: there may be millions."""

import os
import posixpath
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from fnmatch import fnmatch
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.ranks import Rank
from ccgr_data.catalog.keys import CELLS, GRID, format_key, parse_key
from ccgr_data.datasets.ccgr import CCGR
from ccgr_data.errors import DataError
from ccgr_data.ingest.ccgr import paths as layout
from ccgr_data.ingest.from_files import SequenceFiles
from ccgr_data.ingest.source import Survey
from ccgr_data.modalities import COMPANIONS
from ccgr_data.modalities.base import Array, Modality
from ccgr_data.sources.archives import Source, SourceEntry, SourceFile
from ccgr_data.sources.clutter import PACKED, SYNTHETIC_MARK, is_clutter
from ccgr_data.sources.convert import Video, read_copies
from ccgr_data.sources.faults import LeftOut, gap, printable
from ccgr_data.store.format.manifest import SkippedFile

#: A source's number, and a folder in it.
Folder = tuple[int, str]

_TABLES = """
CREATE TABLE files (modality, code, source, name, size, stamp, place);
CREATE INDEX by_code ON files (code);
CREATE TABLE others (source, name, cause, first, stop, modality, levels);
"""


class DownloadListing:
    """This rank's share of the sources. Every rank must make one: each lists its own subjects.

    `extra` has the checked names given to `--modality`, whose files are listed too.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        rank: Rank,
        extra: Sequence[str] = (),
        trust_folders: bool = False,
        list_ignored: bool = False,
    ) -> None:
        self._extra = tuple(extra)
        self._sources, self._rank, self._trust_folders = sources, rank, trust_folders
        self._db = sqlite3.connect("")  # a temporary file that vanishes even after a kill
        self._db.executescript(_TABLES)
        self._faults: dict[tuple[int, str], SkippedFile] = {}
        self._files = self._size = 0
        self._modalities: set[str] = set()
        self._stretched: set[str] = set()
        #: The subjects with data in each folder that holds subjects' folders.
        self._subjects: dict[Folder, set[int]] = {}
        self._synthetic: set[bool] = set()
        self.survey = self._survey(list_ignored)

    def size(self, update: object) -> int:
        return self._size

    def shards(self, update: object) -> Iterator[tuple[str, int, dict[int, SequenceFiles]]]:
        rows = self._db.execute(f"SELECT * FROM files ORDER BY code / {CELLS}, 1, 2, 3, 4")
        for (modality, subject), group in groupby(rows, lambda row: (row[0], row[1] // CELLS)):
            yield modality, subject, dict(self._by_code(group))

    def sequences(self, modality: str) -> Iterator[SequenceFiles]:
        query = "SELECT * FROM files WHERE modality = ? ORDER BY 2, 3, 4"
        return (files for _, files in self._by_code(self._db.execute(query, (modality,))))

    def has(self, modality: str, key: str) -> bool:
        return self._has(code := parse_key(key), code + 1, modality)

    def close(self) -> None:
        self._db.close()

    def _by_code(self, rows: Iterable[Any]) -> Iterator[tuple[int, SequenceFiles]]:
        for code, group in groupby(rows, lambda row: row[1]):
            copies = [
                SourceFile(self._sources[number], SourceEntry(os.fsdecode(name), *about))
                for _, _, number, name, *about in group
            ]
            key, entries = format_key(code), [entry for _, entry in copies]
            size, stamp = sum(e.size for e in entries), [(e.name, e.size, e.stamp) for e in entries]
            yield (
                code,
                SequenceFiles(key, entries[0].name, size, stamp, partial(_read, key, copies)),
            )

    def _survey(self, list_ignored: bool) -> Survey:
        """Scan this rank's share, and merge the results."""
        gather = self._rank.gather
        with progress("Listing", None, show=self._rank.rank == 0) as advance:
            for number in range(len(self._sources)):
                self._scan(number, advance)
        subjects: dict[Folder, set[int]] = defaultdict(set)
        for share in gather(self._subjects):
            for folder, found in share.items():
                subjects[folder] |= found
        ignored, names = 0, []
        for name in self._sort_leftovers(subjects):
            ignored += 1
            if list_ignored:
                names.append(name)
        faults = {place: gap for share in gather(self._faults) for place, gap in share.items()}
        codes = (code for (code,) in self._db.execute("SELECT DISTINCT code FROM files"))
        return Survey(
            files=sum(gather(self._files)),
            size=sum(gather(self._size)),
            keys=GRID,
            codes=np.concatenate(gather(np.fromiter(codes, GRID.dtype))),
            modalities=set[str]().union(*gather(self._modalities)),
            synthetic=set[bool]().union(*gather(self._synthetic)),
            stretched=set[str]().union(*gather(self._stretched)),
            faults=list(faults.values()),
            ignored=sum(gather(ignored)),
            ignored_files=sorted(name for share in gather(names) for name in share),
        )

    def _sort_leftovers(self, subjects: Mapping[Folder, Set[int]]) -> Iterator[str]:
        """Add the leftovers of missing data to `faults`, and yield the names of ignored files.

        `subjects` is `_subjects`, merged over all ranks.
        """
        anywhere = set[int]().union(*subjects.values())
        explained = {(number, posixpath.dirname(name)) for number, name in self._faults}
        named = {source.path for source in self._sources}
        rows = self._db.execute("SELECT * FROM others ORDER BY levels, rowid")
        for number, raw, cause, first, stop, modality, levels in rows:
            name, source = os.fsdecode(raw), self._sources[number]
            folder = (number, posixpath.dirname(name))
            if cause is None or (cause == PACKED and source.path / name in named):
                is_fault = False
            elif stop - first >= CELLS:
                # The archive's subjects must be in its own folder, if that has any subjects:
                # those of another folder may be another modality.
                packed = range(first // CELLS, stop // CELLS)
                is_fault = subjects.get(folder, anywhere).isdisjoint(packed)
            else:
                is_fault = not self._has(first, stop, modality)
            if not is_fault or (levels and folder in explained):
                yield printable(f"{source.path}/{name}")
                continue
            explained |= set() if levels else {folder}
            self._add_fault(
                number, name, cause, levels, modality, first if stop == first + 1 else None
            )

    def _has(self, first: int, stop: int, modality: str | None) -> bool:
        """Whether these codes have a file of `modality` or, if None, of any but a companion."""
        query = "SELECT modality FROM files WHERE code >= ? AND code < ?"
        found = (name for (name,) in self._db.execute(query, (first, stop)))
        return modality in found if modality else any(name not in COMPANIONS for name in found)

    def _is_mine(self, subject: int) -> bool:
        return subject % self._rank.world_size == self._rank.rank

    def _scan(self, number: int, advance: Callable[[int], None]) -> None:
        source, before = self._sources[number], self._files
        above = source.path.parts[-3:]  # the source may itself be a subject's or a walk's folder
        marked = any((up / SYNTHETIC_MARK).exists() for up in source.path.parents[:3])

        def wanted(folder: str) -> bool:
            subject = layout.subject_of_walk((*above, *folder.split("/")))
            return subject is None or self._is_mine(subject)

        for entry in source.entries(wanted):
            advance(1)
            marked |= posixpath.basename(entry.name) == SYNTHETIC_MARK
            try:
                self._add(number, entry, above)
            except DataError as error:
                # One fault for an unknown folder, not one for each file under it.
                levels = error.levels if isinstance(error, layout.UnknownFolderError) else 0
                self._add_fault(number, entry.name, str(error), levels)
        if self._files > before:
            self._synthetic.add(marked)

    def _add(self, number: int, entry: SourceEntry, above: Sequence[str]) -> None:
        *folders, file = entry.name.split("/")
        path, name = (*above, *folders, file), os.fsencode(entry.name)
        in_clutter = any(is_clutter(folder) for folder in folders if folder != "..")
        found = None
        if not in_clutter and not is_clutter(file):
            if entry.problem:
                raise DataError(entry.problem)
            found = layout.identify(path, self._extra)
        if found is None:
            self._add_other(number, name, path, is_harmless=in_clutter)
        elif self._is_mine(subject := found[1] // CELLS):
            if not self._trust_folders and (
                cause := layout.contradiction(file, found[1], self._extra)
            ):
                self._add_fault(number, entry.name, cause, 0, *found)
                return
            self._files += 1
            self._size += entry.size
            self._modalities.add(found[0])
            if found[0] == "rgb" and any(fnmatch(file, name) for name in CCGR.stretched):
                self._stretched.add(found[0])
            if found[0] not in COMPANIONS:
                self._subjects.setdefault((number, "/".join(folders[:-3])), set()).add(subject)
            row = (*found, number, name, entry.size, entry.stamp, entry.place)
            self._db.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def _add_other(self, number: int, name: bytes, path: Sequence[str], is_harmless: bool) -> None:
        about: tuple[str | int | None, ...]
        if not is_harmless and (left := layout.leftover(path, self._extra)):
            subject = left.codes.start // CELLS
            about = (left.cause, left.codes.start, left.codes.stop, left.modality, left.levels)
        else:  # every rank sees what lies outside the walks' folders, so rank 0 counts that
            subject = next(filter(None, map(layout.subject_of_walk, pairwise(path))), 0)
            about = (None, 0, 0, None, 0)
        if self._is_mine(subject):
            row = (number, name, *about)
            self._db.execute("INSERT INTO others VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def _add_fault(
        self,
        number: int,
        name: str,
        cause: str,
        levels: int,
        modality: str | None = None,
        code: int | None = None,
    ) -> None:
        """Record a fault of a file, or of the folder that lies `levels` above it."""
        parts = name.split("/")
        blamed = "/".join(parts[: max(0, len(parts) - levels)]) or name
        self._faults[number, blamed] = gap(
            blamed, cause, modality, format_key(code) if code else None
        )


def _read(
    key: str, copies: Sequence[SourceFile], modality: Modality, left: LeftOut
) -> Array | Video | None:
    return read_copies(modality, key, copies, left)
