"""Files that are not data, but may stand where data should: unfinished, packed or unreadable.

Each is a fault unless the data that it stands for is there too.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ccgr_data import catalog
from ccgr_data.catalog.keys import CELLS, code_of, pack
from ccgr_data.catalog.subjects import LAST_SUBJECT, subject_id
from ccgr_data.errors import DataError, UsageError
from ccgr_data.ingest.source import paths as layout

PACKED = "is still packed. Unpack it, or name it as a source if it is a zip or a plain tar"
_UNFINISHED = "is compressed or not fully downloaded"
_NO_SEQUENCE = "is a view's folder with files in it, but none is a pickle or a video of a sequence"

# Downloaders and compressors each add an ending of their own. rsync and iCloud also add a dot.
_DATA_WITH_ENDING = re.compile(r"\.?(.+\.(?:pkl|pickle|avi(?=\.)))[^a-z].*")
_ARCHIVE = re.compile(
    r"(.+?)\.(?:part\d+\.)?"
    r"(?:zipx?|7z|rar|tar|t?(?:gz|bz2?|xz|zst|lz4?)|lzma|lzh|cab|iso|z|[zr]\d\d|\d{3})(?:\..*)?"
)
_SUBJECTS = re.compile(
    r"(?:ccgr|subjects?|sub|id)?[ _-]?(\d{1,4})(?:[-_~](\d{1,4}))?(?: ?\(\d+\))?"
)
_NOTE = re.compile(r"readme.*|.*\.(txt|md)")


class Leftover(NamedTuple):
    """It is a fault of `cause` unless one of `codes` is found, in `modality` if that is given."""

    cause: str
    codes: range
    modality: str | None = None
    levels: int = 0  #: how far above the file lies the folder that the fault should name


def leftover(parts: Sequence[str]) -> Leftover | None:
    """What a file stands for, given that it is not data itself."""
    *folders, name = parts
    if not name.startswith("._") and (match := _DATA_WITH_ENDING.fullmatch(name.lower())):
        try:
            if found := layout.identify((*folders, match[1])):
                return Leftover(_UNFINISHED, range(found[1], found[1] + 1), found[0])
        except layout.UnknownFolderError:
            raise
        except DataError:
            pass  # its name does not say what it would hold, so its folder decides
    if layout.is_clutter(name) or _NOTE.fullmatch(name.lower()):
        return None
    for levels in (1, 2):  # frames are often kept in a folder of their own
        if (code := layout.code_of_view(parts[:-levels])) is not None:
            return Leftover(_NO_SEQUENCE, range(code, code + 1), levels=levels)
    return Leftover(PACKED, codes) if (codes := packed_codes(parts)) else None


def packed_codes(parts: Sequence[str]) -> range:
    """The codes that an archive would hold if it is named for subjects, a walk or a view."""
    above, parent, name = ("", "", *parts)[-3:]
    if (archive := _ARCHIVE.fullmatch(name.lower())) is None:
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
