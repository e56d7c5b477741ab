"""The subject table: ages and genders, from a CSV, TSV or XLSX file as people save it."""

import csv
import io
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data.catalog.subjects import LAST_SUBJECT, OLDEST, Gender, Person, subject_id
from ccgr_data.errors import DataError, UsageError

# A table of all 970 subjects has about 1,000 rows and takes 12 kB.
MAX_BYTES = 8 * 2**20  # of the file, and of a workbook once unzipped
MAX_ROWS = 100_000  # that are not empty
MAX_CELLS = 4_000_000

Cells = Sequence[str]

_SEPARATORS = ",;\t| "
_HEADER_WITHIN = 100  # rows
# What Excel saves, in China and in the West. A short table cannot tell more kinds apart.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "gb18030", "cp1252"]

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

_GENDERS: dict[str, Gender] = {
    **dict.fromkeys(("m", "male", "man", "男", "男性"), "male"),
    **dict.fromkeys(("f", "female", "woman", "女", "女性"), "female"),
}
_UNKNOWN = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", "na", "n/a", "#n/a", "nan", "null"}
_UNKNOWN |= {"none", "unknown", "未知"}
_FAULTS_SHOWN = 10


class TableLine(NamedTuple):
    place: str  #: for messages
    cells: Cells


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
    for (place, headings), *lines in _sections(_read_sheets(user_path(path), encoding)):
        try:
            columns = _columns_of(headings)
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


def _read_sheets(path: Path, encoding: str | None) -> list[list[TableLine]]:
    """Each sheet's non-empty rows. A text file's separator is the first that gives a header."""
    if not path.exists() or path.is_dir():
        raise UsageError(f"The subject table is a CSV, TSV or XLSX file; there is none at {path}.")
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    _limit(path, len(data), MAX_BYTES, "bytes")
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise DataError(f"{path} is an old or encrypted Excel file. Save it as plain XLSX or CSV.")
    if data.startswith(b"PK\x03\x04"):
        return _workbook(path, data)
    lines = io.StringIO(_decode(path, data, encoding), newline=None).readlines()
    try:
        for separator in _SEPARATORS:
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
            if any(map(_is_header, islice(reader, _HEADER_WITHIN))):
                # Strictly, or a quote that is never closed would swallow the rows below it.
                reader = csv.reader(lines, reader.dialect, strict=True)
                return _collect(path, {"row": reader})
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from None
    return []


def _decode(path: Path, data: bytes, encoding: str | None) -> str:
    if encoding is None:
        # A table is mostly digits and commas, which would fail the usual threshold for prose.
        best = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=10).best()
        if best is None:
            raise DataError(f"{path} is not text in a usual encoding. Name it with --encoding.")
        return str(best)
    try:
        return data.decode(encoding).removeprefix("\N{BYTE ORDER MARK}")
    except LookupError:
        raise UsageError(f"Unknown text encoding {encoding!r}. Try gbk or utf-16.") from None
    except UnicodeError as error:
        raise DataError(
            f"{path} is not {encoding} text ({error}). Name its encoding with --encoding."
        ) from None


def _workbook(path: Path, data: bytes) -> list[list[TableLine]]:
    import openpyxl  # slow to import, and most tables are text

    try:
        unzipped = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist())
        _limit(path, unzipped, MAX_BYTES, "bytes once unzipped")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles, which we do not read
            sheets = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            for sheet in sheets:
                sheet.reset_dimensions()  # some programs write a wrong size, which would cut rows
            return _collect(path, {f"sheet {sheet.title!r}, row": sheet.values for sheet in sheets})
    except DataError:
        raise
    except Exception as error:  # openpyxl lets the errors of zip, XML and its own parsers through
        raise DataError(f"{path} cannot be read as XLSX ({error}). Save it as CSV.") from None


def _collect(path: Path, sources: dict[str, Iterable[Sequence[object]]]) -> list[list[TableLine]]:
    tables: list[list[TableLine]] = []
    cells = filled = 0
    for label, source in sources.items():
        tables.append([])
        for number, row in enumerate(source, 1):
            cells += len(row) or 1
            _limit(path, cells, MAX_CELLS, "cells")
            if any(texts := ["" if cell is None else str(cell) for cell in row]):
                filled += 1
                _limit(path, filled, MAX_ROWS, "rows")
                tables[-1].append(TableLine(f"{label} {number}", texts))
    return tables


def _limit(path: Path, amount: int, most: int, unit: str) -> None:
    if amount > most:
        raise DataError(
            f"A subject table has at most {most:,} {unit}, and {path} has more. "
            "Keep only the subject, age and gender columns, with one row for each subject."
        )


def _is_header(cells: Cells) -> bool:
    candidates = _candidates(cells)
    return "subject" in candidates and len(candidates) > 1


def _columns_of(header: Cells) -> dict[str, int]:
    """The positions of the subject, and of the age and the gender where the header has them."""
    candidates = _candidates(header)
    for name, positions in candidates.items():
        if len(positions) > 1:
            first, second = (header[at] for at in positions[:2])
            raise UsageError(f"Both {first!r} and {second!r} could be the {name}. Remove one.")
    return {name: positions[0] for name, positions in candidates.items()}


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


def _sections(sheets: list[list[TableLine]]) -> Iterator[list[TableLine]]:
    """Each header, followed by the rows under it."""
    for lines in sheets:
        starts = [at for at, line in enumerate(lines) if _is_header(line.cells)]
        yield from (lines[start:stop] for start, stop in pairwise([*starts, len(lines)]))


def _check_subject_column(headings: Cells, lines: list[TableLine], columns: dict[str, int]) -> None:
    """Refuse an `ID` that counts the rows, when another column could hold the subjects."""

    def numbers(at: int) -> list[int]:
        wholes = (_whole(_plain(cells[at])) for _, cells in lines if at < len(cells))
        return [number for number in wholes if number and number <= LAST_SUBJECT]

    chosen = headings[columns["subject"]]
    ids = numbers(columns["subject"])
    is_plain_id = re.fullmatch(_PLAIN_ID, _words(chosen).replace(" ", ""))
    if not (is_plain_id and ids and ids == list(range(1, len(ids) + 1))):
        return
    for at, heading in enumerate(headings):
        if at not in columns.values() and not _MEASURES.search(_words(heading)):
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
