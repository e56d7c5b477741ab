"""A walk's files, and which modality each file of a folder is."""

import hashlib
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import lz4.block

from ccgr_data.datasets import DATASETS, DatasetInfo
from ccgr_data.errors import DataError
from ccgr_data.modalities import MODALITIES
from ccgr_data.sources.archives import Source, SourceEntry
from ccgr_data.sources.faults import BadFileError, blaming
from ccgr_data.sources.walk_files import ARRAYS, VIDEOS, choose_one, ending, is_data, matching

# What a file's name says of it holds in any tree, even if the dataset was not named.
_STRETCHED = tuple({p: None for dataset in DATASETS.values() for p in dataset.stretched})
_RATIOS = (
    *{p: None for dataset in DATASETS.values() for p in dataset.files.get("ratios", ())},
    *(f"{name}{ending}" for name in ("*ratios*", "*[-_]ratio") for ending in ARRAYS),
)


class Claim(NamedTuple):
    """Which pattern a file matches."""

    rank: int  #: of a modality's patterns, the first that matches in a folder wins
    modality: str | None  #: None if no pattern matches
    in_subfolder: bool  #: whether the pattern names the file's folder, which is below the view's


def pack(entries: Iterable[SourceEntry]) -> bytes:
    """Entries in a few dozen bytes each, since a dataset may have 20 million pictures."""
    text = "\0".join(f"{e.name}\0{e.size}\0{e.stamp}\0{e.place}" for e in entries)
    return bytes(lz4.block.compress(os.fsencode(text)))


def unpack(packed: bytes) -> list[SourceEntry]:
    fields = iter(os.fsdecode(lz4.block.decompress(packed)).split("\0"))
    rows = zip(fields, fields, fields, fields, strict=True)
    return [SourceEntry(name, int(size), stamp, int(place)) for name, size, stamp, place in rows]


@dataclass(slots=True)
class Walk:
    """The files of one modality of one sequence."""

    source: Source
    packed: bytes
    files: int
    size: int
    #: Whether its frames, if they are square, are crops that were stretched to that shape.
    stretched: bool = False
    ratios: "Walk | None" = None  #: the file beside it that has its frames' true shapes
    copy: "Walk | None" = None  #: the same sequence elsewhere, which must agree with it
    rank: int = 0  #: that of its `Claim`

    @classmethod
    def of(cls, source: Source, entries: Sequence[SourceEntry]) -> "Walk":
        return cls(source, pack(entries), len(entries), sum(entry.size for entry in entries))

    @property
    def entries(self) -> list[SourceEntry]:
        return unpack(self.packed)

    @property
    def name(self) -> str:
        """The path of its file, or of the folder of its frames."""
        first = self.entries[0].name
        return self.source.path_of(first if self.files == 1 else posixpath.dirname(first))

    @property
    def stamp(self) -> str:
        """Changes when any of its files does."""
        others = "".join(other.stamp for other in (self.ratios, self.copy) if other)
        files = [entry[:3] for entry in self.entries]
        return hashlib.sha256(ascii((files, others)).encode()).hexdigest()[:32]

    @property
    def ending(self) -> str:
        return ending(self.entries[0].name)


class Patterns:
    """The patterns that say which file is which modality. The user's come first.

    A pattern is `NAME` or `FOLDER/NAME`, where FOLDER is any one folder in the file's path.
    """

    def __init__(
        self, dataset: DatasetInfo | None, files: Mapping[str, str], modalities: Sequence[str] = ()
    ) -> None:
        self.given = dict(files)
        patterns = {name: (f"*{name}*",) for name in modalities} | {"ratios": _RATIOS}
        patterns |= dataset.files if dataset else {}
        self._rules = [
            (modality, *pattern.lower().replace("\\", "/").rpartition("/")[::2])
            for modality, pattern in (
                *files.items(),
                *((name, p) for name in patterns if name not in files for p in patterns[name]),
            )
        ]

    def sort(
        self, folders: Sequence[str], entries: Iterable[SourceEntry]
    ) -> dict[Claim, list[SourceEntry]]:
        """The data files of the folder at the path `folders`, by the first pattern that fits."""
        rules = [
            (Claim(rank, modality, bool(folder and matching(folders[-1:], folder))), name or "*")
            for rank, (modality, folder, name) in enumerate(self._rules)
            if not folder or matching(folders, folder)
        ]
        found, unmatched = defaultdict(list), Claim(len(self._rules), None, False)
        for entry in entries:
            file = entry.name.rpartition("/")[2].lower()
            claims = (claim for claim, name in rules if fnmatchcase(file, name))
            found[next(claims, unmatched)].append(entry)
        return found


def choose_walk(
    source: Source,
    entries: Sequence[SourceEntry],
    modality: str,
    ratios: Sequence[SourceEntry] = (),
    *,
    chosen: bool = False,
) -> Walk | None:
    """The walk among one folder's files for a modality, with the `ratios` file beside it."""
    by_name = {entry.name.rpartition("/")[2]: entry for entry in entries}
    kind = MODALITIES.get(modality)
    names = [name for name in by_name if ending(name) in ARRAYS or (kind and kind.is_image)]
    stills = [name for name in names if ending(name) not in VIDEOS]
    if modality != "rgb" and (len(stills) > 1 or any(ending(name) in ARRAYS for name in stills)):
        names = stills  # a video beside masks is what they were made from
    folder = source.path_of(folder_of(entries[0]))
    if not (files := choose_one(folder, names, chosen=chosen)):
        return None
    walk = Walk.of(source, [by_name[name] for name in files])
    walk.stretched = any(matching(files[:1], pattern) for pattern in _STRETCHED)
    if ratios and (walk.stretched or modality == "rgb") and ending(files[0]) not in VIDEOS:
        path = by_name[files[0]].name
        closest = max(ratios, key=lambda entry: _common_start(entry.name, path))
        walk.ratios = Walk.of(source, [closest])
        walk.stretched |= "aligned" not in files[0].lower()  # OpenGait's word for a kept aspect
    return walk


def walk_at(path: Path, modality: str, pattern: str | None = None) -> Walk:
    """The walk that is this file, or that this folder holds."""
    with blaming(str(path)):
        if path.is_dir():
            source, subfolder = Source(path), (pattern or "").rpartition("/")[0]
            listed = source.entries(lambda folder: bool(matching([folder], subfolder)))
            entries = [entry for entry in listed if is_data(posixpath.basename(entry.name))]
            if bad := next((entry for entry in entries if entry.problem), None):
                raise BadFileError(source.path_of(bad.name), bad.problem)
            found = _by_modality(source, entries, {modality: pattern} if pattern else {})
            files = found.get(modality) or (None if pattern else found.get(None))
        else:
            source, files = Source(path.parent), [file_entry(path)]
            found = _by_modality(source, map(file_entry, path.parent.glob("*[Rr]atio*")), {})
        ratios = found.get("ratios", [])
        walk = files and choose_walk(source, files, modality, ratios, chosen=bool(pattern))
        if not walk:
            raise DataError(f"has no {pattern or 'pictures, video, pickle or .npy file'}")
    return walk


def _by_modality(
    source: Source, entries: Iterable[SourceEntry], files: Mapping[str, str]
) -> dict[str | None, list[SourceEntry]]:
    claims, patterns = defaultdict[Claim, list[SourceEntry]](list), Patterns(None, files)
    for folder, beside in groupby(entries, folder_of):
        for claim, matched in patterns.sort([*source.path.parts, folder], beside).items():
            claims[claim] += matched
    return {claim.modality: claims[claim] for claim in sorted(claims, reverse=True)}


def folder_of(entry: SourceEntry) -> str:
    return entry.name.rpartition("/")[0]


def _common_start(one: str, other: str) -> int:
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)


def file_entry(path: Path) -> SourceEntry:
    """A file, as an entry of its own folder."""
    return SourceEntry(path.name, path.stat().st_size)
