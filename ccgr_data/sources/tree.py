"""Finding the walks of `<subject>/<condition>/<view>/` trees, in folders and archives."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from unicodedata import normalize

from ccgr_data._runtime.progress import progress
from ccgr_data.datasets import DatasetInfo
from ccgr_data.errors import UsageError
from ccgr_data.sources.archives import Source, SourceEntry
from ccgr_data.sources.clutter import ARCHIVE, PACKED, SYNTHETIC_MARK, UNFINISHED, is_clutter
from ccgr_data.sources.faults import gap, printable
from ccgr_data.sources.walk_files import ARRAYS, PICTURES, VIDEOS, is_data
from ccgr_data.sources.walks import Claim, Patterns, Walk, choose_walk, folder_of, pack, unpack
from ccgr_data.store.format.manifest import SkippedFile

#: The most files in one source. OU-MVLP's pictures are about 20 million.
MAX_FILES = 100_000_000

_LEVELS = "<subject>/<condition>/<view>/"
_CONTROLS = re.compile("[\0-\x1f\x7f-\x9f]")

#: For each folder of a source, its files of one modality, packed, and the patterns they match.
_Folders = dict[str, list[tuple[Claim, bytes]]]


@dataclass
class Tree:
    """What some sources hold."""

    #: By modality, and then by key, in sorted order.
    walks: dict[str, dict[str, Walk]] = field(default_factory=dict)
    subjects: set[str] = field(default_factory=set)  #: all that were found, even if not wanted
    faults: list[SkippedFile] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)  #: the paths of files that are in no walk
    #: Archives among the subjects' folders, each with the start of the keys that it would hold.
    packed: dict[str, str] = field(default_factory=dict)
    synthetic: set[bool] = field(default_factory=set)  #: for each source that has data


def list_tree(
    sources: Sequence[Source],
    dataset: DatasetInfo | None,
    *,
    files: Mapping[str, str] | None = None,
    modalities: Sequence[str] = (),
    subjects: Container[str] | None = None,
    only: str | None = None,
    skipped: Container[str] = (),
) -> Tree:
    """List the walks of `subjects`, or of all. A source that has none is a UsageError.

    `files` has the user's patterns by modality, and `modalities` the user's own, whose files have
    that word in their names. Files that match no pattern are silhouettes, unless some file of
    their source matches a pattern for those. `only` lists one modality, which then takes that
    place. Folders at the top of a source that are named in `skipped` are not entered.
    """
    tree, patterns = Tree(), Patterns(dataset, files or {}, modalities)
    for source in sources:
        _Lister(tree, source, patterns, subjects).add(only, skipped)
    for walks in tree.walks.values():
        keys = sorted(walks, key=lambda key: key.split("/"))
        walks.update([(key, walks.pop(key)) for key in keys])
    _add_packed(tree, subjects)
    rgb = tree.walks.get("rgb", {})
    if not only and (ratios := {key: walk.ratios for key, walk in rgb.items() if walk.ratios}):
        tree.walks["ratios"] = ratios
    return tree


def _add_packed(tree: Tree, subjects: Container[str] | None) -> None:
    """An archive is a fault unless some source has walks under its name."""
    paths = (key.split("/") for walks in tree.walks.values() for key in walks if tree.packed)
    found = {"/".join(path[:levels]) for path in paths for levels in (1, 2, 3)}
    for archive, start in tree.packed.items():
        if start not in found and (subjects is None or start.partition("/")[0] in subjects):
            tree.faults.append(gap(archive, PACKED, key=start))


def is_tree(source: Source) -> bool:
    """Whether any of a source's first files is data that lies three or more folders deep."""
    paths = (entry.name.split("/") for entry in islice(source.entries(lambda _: True), 10_000))
    return any(len(path) > 3 and is_data(path[-1]) for path in paths)


class _Lister:
    """Adds one source to a tree."""

    def __init__(
        self, tree: Tree, source: Source, patterns: Patterns, subjects: Container[str] | None
    ) -> None:
        self.tree, self.source, self.patterns, self.subjects = tree, source, patterns, subjects
        self.is_synthetic = any((up / SYNTHETIC_MARK).exists() for up in source.path.parents[:3])
        self.example, self._path = "nothing", source.path_of
        self.unfinished: list[str] = []  #: such as 090.pkl.gz and 090.pkl.part
        self.archives: dict[str, tuple[str, ...]] = {}  #: the folder that each would unpack to
        self.top: tuple[str, ...] = ()  #: the folder that holds the subjects' folders
        self.used_ratios: list[tuple[str, Walk]] = []

    def add(self, only: str | None, skipped: Container[str]) -> None:
        found, default = self._scan(skipped), only or "silhouette"
        if default not in found and default not in self.patterns.given:
            found[default] = self._without_lone_pictures(found.pop(None, {}))
        ratios = found.pop("ratios", {}) if only != "ratios" else {}
        with_walks = set()
        for modality, folders in found.items():
            if modality and only in (None, modality):
                for key, folder in self._keys(folders):
                    with_walks.add(folder)
                    self._add_walk(modality, key, folder, folders, ratios)
            self._ignore(folders)
        for folder, walk in self.used_ratios:  # only now, since masks and RGB may share a file
            _remove(ratios[folder], walk)
        self._ignore(ratios)
        for name in self.unfinished:
            if (folder := name.rpartition("/")[0]) in with_walks:
                self.tree.ignored.append(self._path(name))
            else:
                key = _as_key(folder.split("/")[-3:])
                self.tree.faults.append(gap(self._path(name), UNFINISHED, key=key))
        for name, path in self.archives.items():
            if path[: len(self.top)] == self.top and 1 <= len(path) - len(self.top) <= 3:
                self.tree.packed[self._path(name)] = _as_key(path[len(self.top) :])
        if not with_walks:
            sought = " or ".join(self.patterns.given.values()) or "pickles or pictures"
            raise UsageError(
                f"{self.source.path} has no {sought} in {_LEVELS} folders. It has {self.example}."
            )
        self.tree.synthetic.add(self.is_synthetic)

    def _scan(self, skipped: Container[str]) -> dict[str | None, _Folders]:
        found: dict[str | None, _Folders] = defaultdict(lambda: defaultdict(list))
        for folder, entries in groupby(self._data_files(skipped), folder_of):
            path = (self.source.path.name, *folder.split("/"))
            for claim, matched in self.patterns.sort(path, entries).items():
                found[claim.modality][folder].append((claim, pack(matched)))
        return found

    def _data_files(self, skipped: Container[str]) -> Iterator[SourceEntry]:
        with progress("Listing", None) as advance:
            for count, entry in enumerate(self.source.entries(lambda f: f not in skipped), 1):
                advance(1)
                if count > MAX_FILES:
                    raise UsageError(
                        f"{self.source.path} has over {MAX_FILES:,} files, which is the limit."
                    )
                *folders, name = entry.name.split("/")
                self.is_synthetic |= name == SYNTHETIC_MARK
                self.example = printable(entry.name) if count == 1 else self.example
                is_hidden = any(is_clutter(part) for part in (*folders, name) if part != "..")
                if entry.problem and not is_hidden:
                    self.tree.faults.append(gap(self._path(entry.name), entry.problem))
                elif not is_hidden and is_data(name):
                    yield entry
                elif not is_hidden and len(folders) >= 3 and _has_extra_ending(name):
                    self.unfinished.append(entry.name)
                else:
                    self.tree.ignored.append(self._path(entry.name))
                    if not is_hidden and (archive := ARCHIVE.fullmatch(name)):
                        self.archives[entry.name] = (*folders, archive[1])

    def _without_lone_pictures(self, folders: _Folders) -> _Folders:
        """A single picture is a walk only if it is numbered, and most walks are pictures too."""
        lone, pictures = {}, 0
        for folder, runs in folders.items():
            names = [entry.name.rpartition("/")[2].lower() for entry in _best(runs)]
            if all(name.endswith(PICTURES) for name in names):
                is_numbered = any(map(str.isdigit, "".join(names)))
                pictures += is_numbered
                if len(names) == 1:
                    lone[folder] = is_numbered
        others = len(folders) - pictures - list(lone.values()).count(False)
        strays = [f for f, is_numbered in lone.items() if not (is_numbered and pictures > others)]
        self._ignore({folder: folders.pop(folder) for folder in strays})
        return folders

    def _keys(self, folders: _Folders) -> Iterator[tuple[str, str]]:
        """Each walk's key and folder. The subjects' folders are where most walks have them."""
        paths = {folder: _levels(folder, min(runs)[0]) for folder, runs in folders.items()}
        depths = Counter(len(path) for path in paths.values() if len(path) >= 3)
        if not depths:
            return
        depth = max(sorted(depths), key=depths.__getitem__)
        usual = [path for path in paths.values() if len(path) == depth]
        self.top = top = usual[0][:-3]
        if any(path[:-3] != top for path in usual):
            raise UsageError(self._describe_extra_level(usual))
        for folder, path in paths.items():
            if len(path) == depth and path[:-3] == top:
                yield _as_key(path[-3:]), folder
            elif path != top[: len(path)] and not _is_one_picture(_best(folders[folder])):
                cause = f"is not a {_LEVELS} folder of {self._path('/'.join(top))}"
                self.tree.faults.append(gap(self._path(folder), cause))

    def _describe_extra_level(self, paths: Sequence[tuple[str, ...]]) -> str:
        example = min(paths)
        start = next(n for n, name in enumerate(example) if any(path[n] != name for path in paths))
        commonest = Counter(path[-1] for path in paths).most_common(8)
        patterns = ", ".join(repr(f"{glob.escape(name)}/*") for name, _ in commonest)
        return printable(
            f"{self._path('/'.join(example[:start]))} has more levels of folders than {_LEVELS}, "
            f"as in {'/'.join(example[start:])}. If the last level is a kind of file, choose one "
            f"with files= (--files): {patterns}. If the first level is extra, name the folders "
            f"there instead, such as {self._path('/'.join(example[: start + 1]))}."
        )

    def _add_walk(
        self, modality: str, key: str, folder: str, folders: _Folders, ratios: _Folders
    ) -> None:
        self.tree.subjects.add(subject := key.partition("/")[0])
        if self.subjects is not None and subject not in self.subjects:
            folders[folder].clear()
            return
        runs, beside = folders[folder], ratios.get(folder, [])
        is_chosen = modality in self.patterns.given
        walk = choose_walk(self.source, _best(runs), modality, _best(beside), chosen=is_chosen)
        if not walk:
            return
        walk.rank = min(runs)[0].rank
        _remove(runs, walk)
        if walk.ratios:
            self.used_ratios.append((folder, walk.ratios))
        walks = self.tree.walks.setdefault(modality, {})
        other = walks.get(key)
        if other and other.rank == walk.rank:
            walk.copy = other
        elif other:
            walk, unused = sorted((walk, other), key=lambda walk: walk.rank)
            self.tree.ignored += [unused.source.path_of(entry.name) for entry in unused.entries]
        walks[key] = walk

    def _ignore(self, folders: _Folders) -> None:
        runs = (packed for runs in folders.values() for _, packed in runs)
        self.tree.ignored += (self._path(e.name) for packed in runs for e in unpack(packed))


def _has_extra_ending(name: str) -> bool:
    return name.lower().rpartition(".")[0].endswith((*ARRAYS, *VIDEOS))


def _levels(folder: str, claim: Claim) -> tuple[str, ...]:
    """A folder's path, down to the view. Unpacking `075.tar.gz` in a folder gives `075/075/`."""
    path = [name for name in folder.split("/") if name not in ("", "..")]
    if claim.in_subfolder:
        del path[-1:]
    if len(path) > 3 and path[-4] == path[-3]:
        del path[-4]
    return tuple(path)


def _as_key(folders: Sequence[str]) -> str:
    text = normalize("NFC", printable("/".join(folders)))
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def _best(runs: Sequence[tuple[Claim, bytes]]) -> list[SourceEntry]:
    """The files that match the earliest pattern."""
    first = min((claim for claim, _ in runs), default=None)
    return [entry for claim, packed in runs if claim == first for entry in unpack(packed)]


def _remove(runs: list[tuple[Claim, bytes]], walk: Walk) -> None:
    """Leave only the files that the walk does not use."""
    used = set(walk.entries)
    left = ((claim, [e for e in unpack(packed) if e not in used]) for claim, packed in runs)
    runs[:] = [(claim, pack(entries)) for claim, entries in left if entries]


def _is_one_picture(entries: Sequence[SourceEntry]) -> bool:
    return len(entries) == 1 and entries[0].name.lower().endswith(PICTURES)
