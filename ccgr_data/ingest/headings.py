"""Which column of a subject table holds what, by its heading."""

import re
import unicodedata

from ccgr_data.errors import UsageError
from ccgr_data.ingest.tables import Cells

# These match a whole heading in lower case, with all but its letters and digits removed.
_PLAIN_ID = "id|编号"
_EXACT = {
    "subject": re.compile(
        rf"(subject|subj|person|participant|volunteer)(id|no|number|code)?|[ps]id|{_PLAIN_ID}"
        r"|(受试者?|被试者?|志愿者|参与者)(编号|id|号)?|人员(编号|id)"
    ),
    "age": re.compile(r"age(in)?(years?|yrs?|y)?|年龄(周?岁)?"),
    "gender": re.compile(r"(gender|sex|性别)(mf|fm|malefemale|男女|[01].*|(fe)?male[01].*)?"),
}
# Where no heading matches exactly, these are looked for among the words: "age at recording".
_MENTIONS = {"age": re.compile(r"\bage\b|年龄"), "gender": re.compile(r"\b(gender|sex)\b|性别")}
_OTHER_UNITS = re.compile(
    r"\b(group|range|band|bracket|class|category|month|week|day)s?\b|[段组月]"
)
_MEASURES = re.compile(r"height|weight|身高|体重")


def is_header(cells: Cells) -> bool:
    candidates = _candidates(cells)
    return "subject" in candidates and len(candidates) > 1


def columns_of(header: Cells) -> dict[str, int]:
    """The positions of the subject, and of the age and the gender where the header has them."""
    candidates = _candidates(header)
    for name, positions in candidates.items():
        if len(positions) > 1:
            first, second = (header[at] for at in positions[:2])
            raise UsageError(f"Both {first!r} and {second!r} could be the {name}. Remove one.")
    return {name: positions[0] for name, positions in candidates.items()}


def may_count_rows(heading: str) -> bool:
    return re.fullmatch(_PLAIN_ID, _words(heading).replace(" ", "")) is not None


def may_name_people(heading: str) -> bool:
    return not _MEASURES.search(_words(heading))


def _candidates(cells: Cells) -> dict[str, list[int]]:
    headings = list(enumerate(map(_words, cells)))
    found = {}
    for name, exact in _EXACT.items():
        positions = [at for at, words in headings if exact.fullmatch(words.replace(" ", ""))]
        if not positions and (mention := _MENTIONS.get(name)):
            positions = [
                at
                for at, words in headings
                if mention.search(words) and not _OTHER_UNITS.search(words)
            ]
        if positions:
            found[name] = positions
    return found


def _words(heading: str) -> str:
    """`"AgeAt_Recording"` as `"age at recording"`."""
    return re.sub(
        r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", heading)
    ).lower()
