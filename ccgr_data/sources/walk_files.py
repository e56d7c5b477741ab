"""Which files of a folder hold a walk, and in what order. Only their names are looked at."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import product

from ccgr_data.errors import UsageError
from ccgr_data.sources.clutter import is_clutter

ARRAYS = (".pkl", ".pickle", ".npy")
PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".pgm", ".pbm", ".tif", ".tiff", ".webp")
#: FFmpeg's name for the container of each kind of video.
VIDEOS = {".avi": "avi", ".mp4": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm"}

_DATA = (*ARRAYS, *PICTURES, *VIDEOS)
_DIGITS = re.compile("([0-9]+)")
_DECIMAL = re.compile(r"([0-9]+(?:\.[0-9]+)?)")
_FRACTION = re.compile(r"(?<=[0-9]\.)[0-9]+")
_MOST_LISTED = 20

#: The names of one walk's files, in the order of its frames.
Files = list[str]


def ending(name: str) -> str:
    return name[name.rfind(".") :].lower()


def is_data(name: str) -> bool:
    return name.lower().endswith(_DATA) and not is_clutter(name)


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """The names that match, in any letter case."""
    return [name for name in names if fnmatchcase(name.lower(), pattern.lower())]


def candidates(names: Iterable[str], *, chosen: bool = False) -> list[Files]:
    """The walks that these data files could be.

    A pickle or a video is one. So are pictures, or .npy files, whose names differ only in their
    numbers. Those that a user's pattern has `chosen` may differ in their letters too.
    """
    found, series = [], defaultdict[str, Files](list)
    for name in names:
        if ending(name) in (*PICTURES, ".npy"):
            series[_DECIMAL.sub("0", name.lower())].append(name)
        else:
            found.append([name])
    sequences = [files[0] for files in series.values() if len(files) > 1]
    if not found and not sequences and all(ending(form) != ".npy" for form in series):
        singles = sorted((name for [name] in series.values()), key=_natural)
        return [list(filter(_DIGITS.search, singles)) or singles] if singles else []
    kept = [files for files in series.values() if not _is_stray(files, sequences)]
    if chosen and len({(ending(name), len(_DIGITS.findall(name))) for name, *_ in kept}) == 1:
        joined = _in_order([name for files in kept for name in files])
        kept = joined if len(joined) == 1 else kept
    return sorted(found + [walk for files in kept for walk in _in_order(files)])


def choose_one(folder: str, names: Sequence[str], *, chosen: bool = False) -> Files:
    """The files of the only walk among a folder's `names`. Empty if there is none."""
    if len(names) <= 1:
        return list(names)
    found = candidates(names, chosen=chosen)
    if len(found) <= 1:
        return found[0] if found else []
    lines = []
    for files in found[:_MOST_LISTED]:
        patterns = (p for p in _patterns(files, folder) if _selects(p, names, files))
        pattern = next(patterns, None)
        more = f" and {len(files) - 1:,} more" * (len(files) > 1)
        lines.append(f"\n    {files[0]}{more}" + f": {pattern!r}" * bool(pattern))
    everything = [name for files in found for name in files]
    whole = f"*{ending(everything[0])}"
    is_one_walk = _selects(whole, names, everything)
    hint = f" If all are frames of one walk, the pattern is {whole!r}." if is_one_walk else ""
    raise UsageError(
        f"{folder} has {len(found):,} candidates for its walk, such as several people or kinds "
        f"of data:{''.join(lines)}\nChoose one by giving its pattern as files= (--files).{hint}"
    )


def _is_stray(files: Files, sequences: Sequence[str]) -> bool:
    """Whether it is a single picture that cannot be a frame, by its name and its type."""
    name = files[0]
    if len(files) > 1 or ending(name) == ".npy":
        return False
    kin = (ending(name) == ending(frame) or _form(name) == _form(frame) for frame in sequences)
    return not (_DIGITS.search(name) and any(kin))


def _form(name: str) -> str:
    return _DECIMAL.sub("0", name.lower().removesuffix(ending(name)))


def _natural(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `2.png` before `10.png`."""
    parts = _DIGITS.split(name.lower())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def _in_order(names: Files) -> list[Files]:
    """Frames by the first number that varies. If it repeats, they are several walks."""
    if len(names) == 1:
        return [names]
    # Times are written as 1.05 and 1.1, or as 1.05 and 1.10. Only a counter has 1.9 and 1.10.
    fractions = {digits for name in names for digits in _FRACTION.findall(name)}
    counts = len(set(map(len, fractions))) > 1 and any(f[1:].endswith("0") for f in fractions)
    number = _DIGITS if counts else _DECIMAL
    numbers = [[int(n) if n.isdigit() else float(n) for n in number.findall(x)] for x in names]
    varying = [column for column in zip(*numbers, strict=False) if len(set(column)) > 1]
    if varying and len(set(varying[0])) == len(names):
        return [[name for _, name in sorted(zip(varying[0], names, strict=True))]]
    if not varying:
        return [[name] for name in names]
    walks = defaultdict(list)
    for person, name in zip(min(varying, key=lambda c: len(set(c))), names, strict=True):
        walks[person].append(name)
    return [walk for files in walks.values() for walk in _in_order(files)]


def _patterns(files: Files, folder: str) -> Iterator[str]:
    """Patterns for these files, beginning with those that also suit the other walks' folders."""
    parts = (_DIGITS.split(name) for name in files)
    common = "".join(
        column[0] if len(set(column)) == 1 else "\0" for column in zip(*parts, strict=False)
    )
    general = common
    for name in sorted(filter(None, folder.split("/")[-3:]), key=len, reverse=True):
        general = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "\0", general)
    for form, wildcard in product((general, common), ("*", "*[0-9]", "[0-9]*", "[0-9]*[0-9]")):
        yield re.sub("\0([-_.\0]*\0)?", wildcard, glob.escape(form))
    yield re.sub("[0-9](?![^.]*$)", "[0-9]", glob.escape(files[0]))


def _selects(pattern: str, names: Sequence[str], files: Files) -> bool:
    return list(map(set, candidates(matching(names, pattern), chosen=True))) == [set(files)]
