"""Listing the sources' files and grouping them by shard, in SQLite: there may be millions."""

import hashlib
import os
import posixpath
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.ranks import Rank
from ccgr_data.catalog.keys import CELLS, Codes, format_key, parse_key
from ccgr_data.errors import DataError
from ccgr_data.ingest import paths as layout
from ccgr_data.modalities import COMPANIONS
from ccgr_data.sources.archives import Source, SourceEntry, SourceFile
from ccgr_data.sources.clutter import SYNTHETIC_MARK, is_clutter
from ccgr_data.sources.faults import gap, printable
from ccgr_data.store.format.manifest import Gap

#: A source's number, and a folder in it.
Folder = tuple[int, str]

_TABLES = """
CREATE TABLE files (modality, code, source, name, size, stamp, place);
CREATE INDEX by_code ON files (code);
CREATE TABLE others (source, name, cause, first, stop, modality, levels);
"""


class ShardFiles(NamedTuple):
    """The source files for one shard, by code."""

    modality: str
    subject: int
    files: dict[int, list[SourceFile]]
    size: int
    stamp: str  #: changes when any of the files does


class Survey(NamedTuple):
    """What the sources hold, over all ranks."""

    files: int
    size: int
    codes: Codes
    modalities: set[str]
    synthetic: set[bool]
    faults: list[Gap]
    ignored: int
    ignored_files: list[str]


class Listing:
    """This rank's share of the sources. Subjects are assigned to ranks by their ID.

    `extra` has the checked names given to `--modality`, whose files are listed too.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        rank: Rank,
        *,
        trust_folders: bool,
        extra: Sequence[str] = (),
    ) -> None:
        self._extra = tuple(extra)
        self._sources, self._rank, self._trust_folders = sources, rank, trust_folders
        self._db = sqlite3.connect("")  # a temporary file that vanishes even after a kill
        self._db.executescript(_TABLES)
        self.faults: dict[tuple[int, str], Gap] = {}
        self.files = self.size = 0
        self.modalities: set[str] = set()
        #: The subjects with data in each folder that holds subjects' folders.
        self.subjects: dict[Folder, set[int]] = {}
        #: For each source with data, whether it is marked synthetic.
        self.synthetic: set[bool] = set()

    def scan(self, advance: Callable[[int], None]) -> None:
        for number in range(len(self._sources)):
            self._scan(number, advance)

    def codes(self) -> Codes:
        found = self._db.execute("SELECT DISTINCT code FROM files")
        return np.fromiter((code for (code,) in found), np.int32)

    def sort_leftovers(self, subjects: Mapping[Folder, Set[int]]) -> Iterator[str]:
        """Add the leftovers of missing data to `faults`, and yield the names of ignored files.

        `subjects` is `Listing.subjects`, merged over all ranks.
        """
        anywhere = set[int]().union(*subjects.values())
        explained = {(number, posixpath.dirname(name)) for number, name in self.faults}
        named = {source.path for source in self._sources}
        rows = self._db.execute("SELECT * FROM others ORDER BY levels, rowid")
        for number, raw, cause, first, stop, modality, levels in rows:
            name, source = os.fsdecode(raw), self._sources[number]
            folder = (number, posixpath.dirname(name))
            if cause is None or (cause == layout.PACKED and source.path / name in named):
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

    def without_copy(self, lost: Sequence[Gap]) -> list[Gap]:
        """This rank's lost sequences that the sources do not have."""
        return [
            sequence
            for sequence in lost
            if self._is_mine((code := parse_key(str(sequence.key))) // CELLS)
            and not self._has(code, code + 1, sequence.modality)
        ]

    def shards(self) -> Iterator[ShardFiles]:
        rows = self._db.execute(f"SELECT * FROM files ORDER BY code / {CELLS}, 1, 2, 3, 4")
        for (modality, subject), group in groupby(rows, lambda row: (row[0], row[1] // CELLS)):
            files: dict[int, list[SourceFile]] = {}
            digest, total = hashlib.sha256(), 0
            for _, code, number, name, size, stamp, place in group:
                entry = SourceEntry(os.fsdecode(name), size, stamp, place)
                files.setdefault(code, []).append(SourceFile(self._sources[number], entry))
                digest.update(repr((code, name, size, stamp)).encode())
                total += size
            yield ShardFiles(modality, subject, files, total, digest.hexdigest())

    def close(self) -> None:
        self._db.close()

    def _has(self, first: int, stop: int, modality: str | None) -> bool:
        """Whether these codes have a file of `modality` or, if None, of any but a companion."""
        query = "SELECT modality FROM files WHERE code >= ? AND code < ?"
        found = (name for (name,) in self._db.execute(query, (first, stop)))
        return modality in found if modality else any(name not in COMPANIONS for name in found)

    def _is_mine(self, subject: int) -> bool:
        return subject % self._rank.world_size == self._rank.rank

    def _scan(self, number: int, advance: Callable[[int], None]) -> None:
        source, before = self._sources[number], self.files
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
        if self.files > before:
            self.synthetic.add(marked)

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
            self.files += 1
            self.size += entry.size
            self.modalities.add(found[0])
            if found[0] not in COMPANIONS:
                self.subjects.setdefault((number, "/".join(folders[:-3])), set()).add(subject)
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
        self.faults[number, blamed] = gap(
            blamed, cause, modality, format_key(code) if code else None
        )


def survey(listing: Listing, rank: Rank, *, list_ignored: bool) -> Survey:
    """Scan this rank's share, and merge the results. Every rank must call this."""
    with progress("Listing", None, show=rank.rank == 0) as advance:
        listing.scan(advance)
    subjects: dict[Folder, set[int]] = defaultdict(set)
    for share in rank.gather(listing.subjects):
        for folder, found in share.items():
            subjects[folder] |= found
    ignored, names = 0, []
    for name in listing.sort_leftovers(subjects):
        ignored += 1
        if list_ignored:
            names.append(name)
    faults = {place: gap for own in rank.gather(listing.faults) for place, gap in own.items()}
    return Survey(
        files=sum(rank.gather(listing.files)),
        size=sum(rank.gather(listing.size)),
        codes=np.concatenate(rank.gather(listing.codes())),
        modalities=set[str]().union(*rank.gather(listing.modalities)),
        synthetic=set[bool]().union(*rank.gather(listing.synthetic)),
        faults=list(faults.values()),
        ignored=sum(rank.gather(ignored)),
        ignored_files=sorted(name for own in rank.gather(names) for name in own),
    )
