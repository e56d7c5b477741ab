"""The subject table: ages and genders, from a CSV, TSV or XLSX file as people save it."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data.catalog.subjects import LAST_SUBJECT, OLDEST, Gender, Person, subject_id
from ccgr_data.errors import DataError, UsageError
from ccgr_data.ingest.headings import columns_of, is_header, may_count_rows, may_name_people
from ccgr_data.ingest.tables import Cells, Line, read_sheets

_GENDERS: dict[str, Gender] = {
    **dict.fromkeys(("m", "male", "man", "男", "男性"), "male"),
    **dict.fromkeys(("f", "female", "woman", "女", "女性"), "female"),
}
_UNKNOWN = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", "na", "n/a", "#n/a", "nan", "null"}
_UNKNOWN |= {"none", "unknown", "未知"}
_FAULTS_SHOWN = 10


class SubjectTable(NamedTuple):
    people: dict[int, Person]
    used: list[str]  #: which column gave what
    unused: list[str]  #: the other columns' headings

    def __str__(self) -> str:
        unused = f" Left out: {', '.join(map(repr, self.unused))}." if self.unused else ""
        return f"Subject table: {len(self.people):,} subjects, with {', '.join(self.used)}.{unused}"


def read_demographics(path: AnyPath, encoding: str | None = None) -> SubjectTable:
    """Each subject's age and gender, by ID.

        subject,age,gender
        7,34,F                  ->  {7: Person(age=34, gender="female")}

    The header names a subject column and at least one of the others, in any order. Other
    columns, empty rows and whatever is above the header are left out, and an empty cell means
    unknown. Every sheet of a workbook that has such a header is read.
    """
    found: dict[int, tuple[Person, str]] = {}
    faults, used, unused = [], [], []
    for (place, headings), *lines in _sections(read_sheets(user_path(path), encoding, is_header)):
        try:
            columns = columns_of(headings)
            _check_subject_column(headings, lines, columns)
        except UsageError as error:
            faults.append(f"{place}: {error}")
            continue
        used += [f"the {name} from {headings[at]!r}" for name, at in columns.items()]
        unused += [text for at, text in enumerate(headings) if text and at not in columns.values()]
        for place, cells in lines:
            try:
                if entry := _entry(cells, columns, len(headings)):
                    _add(found, place, *entry)
            except UsageError as error:
                faults.append(f"{place}: {error}")
    if faults:
        raise DataError(_report(path, faults))
    if not found:
        raise DataError(
            f"Found no subjects in {path}. It needs a header such as 'subject,age,gender' near the "
            "top, then one row for each subject. If it has those, check --encoding."
        )
    people = {subject: found[subject][0] for subject in sorted(found)}
    return SubjectTable(people, list(dict.fromkeys(used)), list(dict.fromkeys(unused)))


def _sections(sheets: list[list[Line]]) -> Iterator[list[Line]]:
    """Each header, followed by the rows under it."""
    for lines in sheets:
        starts = [at for at, line in enumerate(lines) if is_header(line.cells)]
        yield from (lines[start:stop] for start, stop in pairwise([*starts, len(lines)]))


def _check_subject_column(headings: Cells, lines: list[Line], columns: dict[str, int]) -> None:
    """Refuse an `ID` that counts the rows, when another column could hold the subjects."""

    def numbers(at: int) -> list[int]:
        wholes = (_whole(_plain(cells[at])) for _, cells in lines if at < len(cells))
        return [number for number in wholes if number and number <= LAST_SUBJECT]

    chosen = headings[columns["subject"]]
    ids = numbers(columns["subject"])
    if not (may_count_rows(chosen) and ids and ids == list(range(1, len(ids) + 1))):
        return
    for at, heading in enumerate(headings):
        if at not in columns.values() and may_name_people(heading):
            others = numbers(at)
            if len(set(others)) == len(ids) and others != ids:
                raise UsageError(
                    f"{chosen!r} counts the rows, and {heading!r} could hold the subjects. "
                    "Rename the column that does to 'subject', and remove the other."
                )


def _plain(cell: str) -> str:
    """Without padding, full-width forms, or the apostrophe that marks a spreadsheet's text."""
    return unicodedata.normalize("NFKC", cell).strip().lstrip("'").lower()


def _entry(cells: Cells, columns: dict[str, int], width: int) -> tuple[int, Person] | None:
    if any(cell.strip() for cell in cells[width:]):
        raise UsageError(f"It has {len(cells)} cells, but the header has {width}.")
    given = {name: _plain(cells[at]) for name, at in columns.items() if at < len(cells)}
    known = {name: text for name, text in given.items() if text not in _UNKNOWN}
    if not known:
        return None
    return _subject(given.get("subject", "")), Person(
        age=_age(known["age"]) if "age" in known else None,
        gender=_gender(known["gender"]) if "gender" in known else None,
    )


def _whole(text: str) -> int | None:
    """The whole number in `7`, `007`, `7.0`, `7,0`, or NumPy's `7.000e+00`."""
    if not re.fullmatch(r"[0-9]{1,20}([.,][0-9]{0,20})?(e\+?0?[0-9])?", text):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() else None


def _subject(text: str) -> int:
    if text in ("1.000", "1,000"):
        raise UsageError(f"Subject {text!r} could be 1 or 1000. Write one of those.")
    return subject_id(_whole(text) or text[:40])


def _age(text: str) -> int:
    age = _whole(re.sub(r" ?(years?|yrs?|y|岁)$", "", text))
    if age is None or not 1 <= age <= OLDEST:
        raise UsageError(
            f"An age is a whole number from 1 to {OLDEST}, or empty if unknown; got {text[:40]!r}."
        )
    return age


def _gender(text: str) -> Gender:
    if text in _GENDERS:
        return _GENDERS[text]
    hint = " A number does not say which is which." if text[0].isdigit() else ""
    if not text.isascii():  # 女 in GBK happens to be valid UTF-8
        hint = " If that looks garbled, check --encoding."
    raise UsageError(
        f"A gender is M, F, male, female, 男 or 女, or empty if unknown; got {text[:40]!r}.{hint}"
    )


def _add(found: dict[int, tuple[Person, str]], place: str, subject: int, person: Person) -> None:
    earlier, earlier_place = found.setdefault(subject, (person, place))
    if earlier != person:
        raise UsageError(
            f"Subject {subject} has {person} here, but {earlier} in {earlier_place}. Keep one."
        )


def _report(path: AnyPath, faults: Sequence[str]) -> str:
    more = [f"and {len(faults) - _FAULTS_SHOWN:,} more."] if len(faults) > _FAULTS_SHOWN else []
    return "\n  ".join([f"Cannot use the subject table {path}:", *faults[:_FAULTS_SHOWN], *more])
