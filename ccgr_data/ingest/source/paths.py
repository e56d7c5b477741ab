"""What a file is, from its path: `.../<subject>/<walk>/<view>/<file>` in any of the layouts."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from ccgr_data import catalog
from ccgr_data.catalog.keys import code_of, unpack
from ccgr_data.catalog.subjects import subject_id
from ccgr_data.errors import DataError, UsageError
from ccgr_data.modalities import COMPANIONS, MODALITIES

#: A file of this name anywhere in a source makes the store synthetic.
SYNTHETIC_MARK = "SYNTHETIC.txt"

_CLUTTER = {"__macosx", "@eadir", "lost+found", "thumbs.db", "desktop.ini"}
_CLUTTER |= {"$recycle.bin", "recycler", "#recycle", "@recycle", "system volume information"}
_CLUTTER |= {"#snapshot", "~snapshot", "@snapshots", "@recently-snapshot"}
# In the full layout the word follows the view with nothing between: 180_1sil-..., oversil-...
_BY_TAG = {tag: name for name, modality in MODALITIES.items() for tag in modality.tags}
_TAG = re.compile(rf"(?:(?<![a-z])|(?<=over)|(?<=avi))({'|'.join(_BY_TAG)})s?(?![a-z])")
_WALKS = {name.lower() for walk in catalog.WALKS for name in (walk.name, walk.folder)}
_VIEWS = {view.folder.removesuffix(".avi") for view in catalog.VIEWS}
# A name has "-601-BG1" and "0_3" among its words. OpenGait's script puts a number like 002- first.
_FOLDERS = "|".join(walk.folder.lower() for walk in catalog.WALKS)
_NAMED_WALK = re.compile(rf"(?:(?:^(?!00\d-)|-)(\d{{1,4}})-|^|-)({_FOLDERS})(?=[-. (]|$)")
_NAMED_VIEW = re.compile(rf"(?:^|-)({'|'.join(_VIEWS)})(?=[-. (]|$|{'|'.join(_BY_TAG)})")


class UnknownFolderError(DataError):
    """Data lies under a folder that the catalog does not know, `levels` above the file."""

    def __init__(self, cause: str, levels: int) -> None:
        super().__init__(cause)
        self.levels = levels


def is_clutter(name: str) -> bool:
    """What operating systems and file servers leave about."""
    return name.startswith(".") or name.lower() in _CLUTTER


def identify(parts: Sequence[str]) -> tuple[str, int] | None:
    """A file's modality and code, or None if it is not sequence data.

    Data that cannot be placed raises DataError: it is never skipped or guessed.
    """
    subject, walk, view, name = ("", "", "", "", *parts)[-4:]
    stem, _, ending = name.lower().rpartition(".")
    named = {_BY_TAG[tag] for tag in _TAG.findall(stem)}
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
        raise DataError(f"has a name that does not say which of {usual} it holds")
    return named.pop(), code


def contradiction(name: str, code: int) -> str | None:
    """The fault, if a file's name plainly gives another subject, walk or view than its folders."""
    subject, walk, view = unpack(code)
    claims = []
    if named := _NAMED_WALK.search(name.lower()):
        if named[1] and int(named[1]) != subject:
            claims.append(f"subject {int(named[1])}")
        if named[2] != catalog.WALKS[walk].folder.lower():
            claims.append(f"walk {named[2].upper()!r}")
    if (named := _NAMED_VIEW.search(name.lower())) and f"{named[1]}.avi" != catalog.VIEWS[
        view
    ].folder:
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
