"""What a file is, from its path: `.../<subject>/<walk>/<view>/<file>` in any of the layouts."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from ccgr_data import catalog
from ccgr_data.catalog.keys import code_of
from ccgr_data.catalog.modalities import FILE_TAGS, Modality
from ccgr_data.catalog.subjects import subject_id
from ccgr_data.errors import DataError, UsageError

#: A file of this name anywhere in a source makes the store synthetic.
SYNTHETIC_MARK = "SYNTHETIC.txt"

_CLUTTER = {"__macosx", "@eadir", "$recycle.bin", "lost+found", "thumbs.db", "desktop.ini"}
# In the full layout the word follows the view with nothing between: 180_1sil-..., oversil-...
_TAG = re.compile(
    r"(?:(?<![a-z])|(?<=over)|(?<=avi))(sil|par|pose|rgb|ratio)(?:houette|sing)?s?(?![a-z])"
)
_UNFINISHED = re.compile(
    r"\.(pkl|avi)\.(part|partial|crdownload|download|tmp|gz|bz2|xz|zst|zip|7z)$"
)
_WALKS = {name.lower() for walk in catalog.WALKS for name in (walk.name, walk.folder)}
_VIEWS = {view.folder.removesuffix(".avi") for view in catalog.VIEWS}


class UnknownFolderError(DataError):
    """Data lies under a folder that the catalog does not know, `levels` above the file."""

    def __init__(self, cause: str, levels: int) -> None:
        super().__init__(cause)
        self.levels = levels


def is_clutter(name: str) -> bool:
    """What operating systems and file servers leave about."""
    return name.startswith(".") or name.lower() in _CLUTTER


def identify(parts: Sequence[str]) -> tuple[Modality, int] | None:
    """A file's modality and code, or None if it is not sequence data.

    Data that cannot be placed raises DataError: it is never skipped or guessed.
    """
    subject, walk, view, name = ("", "", "", "", *parts)[-4:]
    stem, _, ending = name.lower().rpartition(".")
    tags = set(_TAG.findall(stem))
    if tags - {"ratio"} and _UNFINISHED.search(name.lower()):
        raise DataError("is compressed or not fully downloaded")
    if ending not in ("pkl", "pickle", "avi") or "ratio" in tags:
        return None
    if not tags and not any(map(_is_walk_or_view, (walk, view))):
        return None
    code = _code(subject, walk, view)
    if ending == "avi" and tags <= {"rgb"}:
        return "rgb", code
    if ending == "avi" or len(tags) != 1:
        raise DataError("has a name that does not say which of sil, par, pose or rgb it holds")
    return FILE_TAGS[tags.pop()], code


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
