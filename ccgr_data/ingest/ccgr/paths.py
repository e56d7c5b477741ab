"""What a file is, from its path: `.../<subject>/<walk>/<view>/<file>` in any of the layouts.

A file is a sequence, a stray file to ignore, or a leftover: an unfinished download or an archive
that is in the place of data. A leftover is a fault unless that data is there too.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from ccgr_data import catalog
from ccgr_data.catalog.keys import CELLS, code_of, pack, unpack
from ccgr_data.catalog.subjects import LAST_SUBJECT, subject_id
from ccgr_data.errors import DataError, UsageError
from ccgr_data.modalities import COMPANIONS, MODALITIES
from ccgr_data.sources.clutter import ARCHIVE, PACKED, UNFINISHED, is_clutter

_BY_TAG = {tag: name for name, modality in MODALITIES.items() for tag in modality.tags}
# In the full layout the tag follows the view with nothing between: 180_1sil-..., oversil-...
_BEFORE_TAG = "(?:(?<![a-z])|(?<=over)|(?<=avi))"
_TAG = re.compile(rf"{_BEFORE_TAG}({'|'.join(_BY_TAG)})s?(?![a-z])")
_WALKS = {name.lower() for walk in catalog.WALKS for name in (walk.name, walk.folder)}
_VIEWS = {view.folder.removesuffix(".avi") for view in catalog.VIEWS}
# A name has "-601-BG1" and "0_3" among its words. OpenGait's script puts a number like 002- first.
_FOLDERS = "|".join(walk.folder.lower() for walk in catalog.WALKS)
_NAMED_WALK = re.compile(rf"(?:(?:^(?!00\d-)|-)(\d{{1,4}})-|^|-)({_FOLDERS})(?=[-. (]|$)")

_NO_SEQUENCE = "is a view's folder with files in it, but none is a pickle or a video of a sequence"

# Downloaders and compressors each add an ending of their own. rsync and iCloud also add a dot.
_DATA_WITH_ENDING = re.compile(r"\.?(.+\.(?:pkl|pickle|npy|avi(?=\.)))[^a-z].*")
_SUBJECTS = re.compile(
    r"(?:ccgr|subjects?|sub|id)?[ _-]?(\d{1,4})(?:[-_~](\d{1,4}))?(?: ?\(\d+\))?"
)
_NOTE = re.compile(r"readme.*|.*\.(txt|md)")


class UnknownFolderError(DataError):
    """Data lies under a folder that the catalog does not know, `levels` above the file."""

    def __init__(self, cause: str, levels: int) -> None:
        super().__init__(cause)
        self.levels = levels


class Leftover(NamedTuple):
    """A fault with `cause`, unless one of `codes` is found (in `modality`, if that is set)."""

    cause: str
    codes: range
    modality: str | None = None
    levels: int = 0  #: how far above the file lies the folder that the fault should name


def identify(parts: Sequence[str], extra: tuple[str, ...] = ()) -> tuple[str, int] | None:
    """A file's modality and code, or None if it is not sequence data.

    `extra` has the names given to `--modality`. They also tag .npy files, and win over a built-in
    tag: `180_1pose_heat-1-AS1.npy` is heat. Data that cannot be placed raises DataError.
    """
    subject, walk, view, name = ("", "", "", "", *parts)[-4:]
    stem, _, ending = name.lower().rpartition(".")
    named = {_BY_TAG[tag] for tag in _TAG.findall(stem)}
    if extra and ending in ("pkl", "pickle", "npy"):
        tagged = set(_extra_tag(extra).findall(_NAMED_WALK.sub("", stem)))
        tagged = tagged.difference(MODALITIES) or named.intersection(extra)
        if len(tagged) > 1:
            raise DataError(f"is tagged as both {' and '.join(sorted(tagged))}. Rename it")
        if tagged:
            return tagged.pop(), _code(subject, walk, view)
    if ending not in ("pkl", "pickle", "avi"):
        return None
    if companions := named & COMPANIONS.keys():  # such a file may name what it describes too
        place = None if ending == "avi" else code_of_view(parts[:-1])
        return None if place is None else (min(companions), place)
    if not named and not any(map(_is_walk_or_view, (walk, view))):
        return None
    code = _code(subject, walk, view)
    if ending == "avi":
        videos = {name for name, modality in MODALITIES.items() if modality.may_be_video}
        named = (named or videos) if named <= videos else set()
    if len(named) != 1:
        usual = ", ".join(modality.tags[0] for modality in MODALITIES.values())
        hint = "" if named or ending == "avi" else ". For another modality, give --modality NAME"
        raise DataError(f"has a name that does not say which of {usual} it holds{hint}")
    return named.pop(), code


def contradiction(name: str, code: int, extra: tuple[str, ...] = ()) -> str | None:
    """The fault, if a file's name plainly gives another subject, walk or view than its folders."""
    subject, walk, view = unpack(code)
    claims = []
    if named := _NAMED_WALK.search(name.lower()):
        if named[1] and int(named[1]) != subject:
            claims.append(f"subject {int(named[1])}")
        if named[2] != catalog.WALKS[walk].folder.lower():
            claims.append(f"walk {named[2].upper()!r}")
    named = _named_view(extra).search(name.lower())
    if named and f"{named[1]}.avi" != catalog.VIEWS[view].folder:
        claims.append(f"view {named[1]!r}")
    if not claims:
        return None
    return (
        f"is named for {' and '.join(claims)}, unlike its folders. Move it or, if the folders are "
        "right, give --trust-folders"
    )


def code_of_view(parts: Sequence[str]) -> int | None:
    """The code, if `parts` is the path of a view's folder."""
    if subject_of_walk(parts[:-1]) and _is_walk_or_view(parts[-1]):
        with suppress(DataError):
            return _code(*parts[-3:])
    return None


def subject_of_walk(parts: Sequence[str]) -> int | None:
    """The subject, if `parts` is the path of a walk's folder."""
    if len(parts) >= 2 and parts[-1].lower() in _WALKS:
        with suppress(UsageError):
            return subject_id(parts[-2])
    return None


def leftover(parts: Sequence[str], extra: tuple[str, ...] = ()) -> Leftover | None:
    """The data that a file is in the place of, if any. The file is not a sequence itself."""
    *folders, name = parts
    if not name.startswith("._") and (match := _DATA_WITH_ENDING.fullmatch(name.lower())):
        try:
            if found := identify((*folders, match[1]), extra):
                return Leftover(UNFINISHED, range(found[1], found[1] + 1), found[0])
        except UnknownFolderError:
            raise
        except DataError:
            pass  # its name does not say what it would hold, so its folder decides
    if is_clutter(name) or _NOTE.fullmatch(name.lower()):
        return None
    for levels in (1, 2):  # frames are often kept in a folder of their own
        if (code := code_of_view(parts[:-levels])) is not None:
            return Leftover(_NO_SEQUENCE, range(code, code + 1), levels=levels)
    return Leftover(PACKED, codes) if (codes := packed_codes(parts)) else None


def packed_codes(parts: Sequence[str]) -> range:
    """The codes that an archive would hold if it is named for subjects, a walk or a view."""
    above, parent, name = ("", "", *parts)[-3:]
    if (archive := ARCHIVE.fullmatch(name.lower())) is None:
        return range(0)
    with suppress(UsageError):
        return range(code := code_of(above, parent, archive[1]), code + 1)
    with suppress(UsageError):
        first = pack(subject_id(parent), catalog.walk(archive[1]).number, 0)
        return range(first, first + len(catalog.VIEWS))
    if subjects := _SUBJECTS.fullmatch(archive[1]):
        first, last = int(subjects[1]), int(subjects[2] or subjects[1])
        if 1 <= first <= last <= LAST_SUBJECT:
            return range(first * CELLS, (last + 1) * CELLS)
    return range(0)


@lru_cache
def _extra_tag(extra: tuple[str, ...]) -> re.Pattern[str]:
    longest_first = sorted(extra, key=len, reverse=True)  # heat_v2 before heat
    return re.compile(rf"{_BEFORE_TAG}({'|'.join(longest_first)})s?(?![a-z0-9])")


@lru_cache
def _named_view(extra: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(rf"(?:^|-)({'|'.join(_VIEWS)})(?=[-. (]|$|{'|'.join([*_BY_TAG, *extra])})")


def _is_walk_or_view(name: str) -> bool:
    return name.lower() in _WALKS or name.lower().removesuffix(".avi") in _VIEWS


@lru_cache(maxsize=16)  # a view's files come one after another
def _code(subject: str, walk: str, view: str) -> int:
    with suppress(UsageError):
        return code_of(subject, walk, view)
    if view.lower() in _WALKS:
        raise DataError("lies in a walk's folder, but data belongs in <subject>/<walk>/<view>/")
    checks = ((subject_id, subject), (catalog.walk, walk), (catalog.view, view))
    causes = {}
    for levels, (check, name) in zip((3, 2, 1), checks, strict=True):
        try:
            check(name)
        except UsageError as error:
            causes[levels] = str(error).rstrip(".")
    if len(causes) == len(checks):
        raise DataError("lies outside the <subject>/<walk>/<view>/ folders")
    raise UnknownFolderError(f"is not in the catalog. {causes[max(causes)]}", max(causes))
