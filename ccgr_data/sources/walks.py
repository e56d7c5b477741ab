"""A walk's files, and which modality each file of a folder is."""

import hashlib
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import lz4.block

from ccgr_data.datasets import DATASETS, DatasetInfo
from ccgr_data.errors import DataError
from ccgr_data.modalities import MODALITIES
from ccgr_data.sources.archives import Source, SourceEntry
from ccgr_data.sources.faults import blaming
from ccgr_data.sources.walk_files import ARRAYS, VIDEOS, choose_one, ending, is_data, matching

# What a file's name says of it holds in any tree, even if the dataset was not named.
_STRETCHED = tuple({p: None for dataset in DATASETS.values() for p in dataset.stretched})
_RATIOS = (
    *{p: None for dataset in DATASETS.values() for p in dataset.files.get("ratios", ())},
    "*ratios*",
    "*[-_]ratio.*",
)


class Claim(NamedTuple):
    """Which pattern a file matches."""

    rank: int  #: of a modality's patterns, the first that matches in a folder wins
    modality: str | None  #: None if no pattern matches
    in_subfolder: bool  #: whether the pattern names the file's folder, which is below the view's


def pack(entries: Iterable[SourceEntry]) -> bytes:
    """Entries in about 15 bytes each, since a dataset may have 20 million pictures."""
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
    folder = source.path_of(posixpath.dirname(entries[0].name))
    if not (files := choose_one(folder, names, chosen=chosen)):
        return None
    walk = Walk.of(source, [by_name[name] for name in files])
    walk.stretched = any(matching(files[:1], pattern) for pattern in _STRETCHED)
    ratios = [entry for entry in ratios if ending(entry.name) in ARRAYS]
    if ratios and (walk.stretched or modality == "rgb") and ending(files[0]) not in VIDEOS:
        path = by_name[files[0]].name
        closest = max(ratios, key=lambda entry: _common_start(entry.name, path))
        walk.ratios = Walk.of(source, [closest])
        walk.stretched |= "aligned" not in files[0].lower()  # OpenGait's word for a kept aspect
    return walk


def walk_at(path: Path, modality: str, pattern: str | None = None) -> Walk:
    """The walk that is this file, or that this folder holds."""
    is_folder = path.is_dir()
    source = Source(path if is_folder else path.parent)
    patterns = Patterns(None, {modality: pattern} if pattern and is_folder else {})
    with blaming(str(path)):
        files = (file.name for file in source.path.iterdir())
        names = [name for name in files if is_data(name) and (is_folder or "ratio" in name.lower())]
        claims = patterns.sort(source.path.parts, [file_entry(source.path, n) for n in names])
        best = {claim.modality: claims[claim] for claim in sorted(claims, reverse=True)}
        entries = best.get(modality) or (None if pattern else best.get(None))
        if not is_folder:
            entries = [file_entry(source.path, path.name)]
        ratios = best.get("ratios", ())
        walk = entries and choose_walk(source, entries, modality, ratios, chosen=bool(pattern))
        if not walk:
            raise DataError(f"has no {pattern or 'pictures, video, pickle or .npy file'}")
    return walk


def _common_start(one: str, other: str) -> int:
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)


def file_entry(folder: Path, name: str) -> SourceEntry:
    return SourceEntry(name, (folder / name).stat().st_size)
