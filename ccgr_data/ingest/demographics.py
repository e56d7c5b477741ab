"""The subject table: ages and genders, from a CSV, TSV or XLSX file as people save it."""

import csv
import io
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from ccgr_data.catalog.subjects import OLDEST, Gender, Person, subject_id
from ccgr_data.errors import DataError, UsageError

# A table of all 970 subjects has about 1,000 rows and takes 12 kB.
MAX_BYTES = 8 * 2**20  # of the file, and of a workbook once unzipped
MAX_ROWS = 100_000  # that are not empty
MAX_CELLS = 4_000_000

Row = Sequence[str]
Rows = list[tuple[str, Row]]  # each with its place in the file, for messages

_SEPARATORS = ",;\t| "
# Matched against a heading in lower case, with all but its letters and digits removed.
_HEADINGS = {
    "subject": re.compile(
        r"(subject|subj|person|participant)(id|no|number)?|[ps]?id|(受试者|人员)?(编号|id)|受试者"
    ),
    "age": re.compile(r"age(in)?(years?|yrs?|y)?|年龄(周?岁)?"),
    "gender": re.compile(r"(gender|sex|性别)(mf|fm|malefemale|男女|[01].*|(fe)?male[01].*)?"),
}
_GENDERS: dict[str, Gender] = {
    **dict.fromkeys(("m", "male", "man", "男", "男性"), "male"),
    **dict.fromkeys(("f", "female", "woman", "女", "女性"), "female"),
}
_UNKNOWN = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", "na", "n/a", "#n/a", "nan", "null"}
_UNKNOWN |= {"none", "unknown", "未知"}
_HEADER_WITHIN = 100  # rows
_FAULTS_SHOWN = 10


def read_demographics(path: str | Path, encoding: str = "utf-8") -> dict[int, Person]:
    """Each subject's age and gender, by ID.

        subject,age,gender
        7,34,F                  ->  {7: Person(age=34, gender="female")}

    The header names a subject column and at least one of the others, in any order. Other
    columns, empty rows and whatever is above the header are ignored, and an empty cell means
    unknown. Every sheet of a workbook that has such a header is read.

    Raises DataError with the rows at fault, or if the file is past MAX_BYTES, MAX_ROWS or
    MAX_CELLS.
    """
    found: dict[int, tuple[Person, str]] = {}
    faults: list[str] = []
    for rows in _tables(Path(path), encoding):
        columns: dict[str, int] = {}
        width = 0
        for place, cells in rows:
            try:
                if header := _header(cells):
                    columns, width = header, len(cells)
                elif columns and (entry := _entry(cells, columns, width)):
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
    return {subject: found[subject][0] for subject in sorted(found)}


def _tables(path: Path, encoding: str) -> list[Rows]:
    if not path.exists() or path.is_dir():
        raise UsageError(f"The subject table is a CSV, TSV or XLSX file; there is none at {path}.")
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    _limit(path, len(data), MAX_BYTES, "bytes")
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise DataError(f"{path} is an old or encrypted Excel file. Save it as plain XLSX or CSV.")
    if data.startswith(b"PK\x03\x04"):
        return _sheets(path, data)
    try:
        text = data.decode(encoding).removeprefix("\N{BYTE ORDER MARK}")
    except LookupError:
        raise UsageError(f"Unknown text encoding {encoding!r}. Try gbk or utf-16.") from None
    except UnicodeError as error:
        raise DataError(
            f"{path} is not {encoding} text ({error}). "
            "Name its encoding, such as --encoding gbk or --encoding utf-16."
        ) from None
    return _text_rows(path, text)


def _text_rows(path: Path, text: str) -> list[Rows]:
    """The rows, split by the separator under which a header appears."""

    def split(separator: str, strict: bool) -> Any:
        lines = io.StringIO(text, newline=None)
        return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)

    try:
        for separator in _SEPARATORS:
            reader = split(separator, strict=False)
            if any(map(_columns, islice(reader, _HEADER_WITHIN))):
                # Strictly, or a quote that is never closed would swallow the rows below it.
                reader = split(separator, strict=True)
                return _collect(path, {"row": reader})
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from None
    return []


def _sheets(path: Path, data: bytes) -> list[Rows]:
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


def _collect(path: Path, sources: dict[str, Iterable[Sequence[object]]]) -> list[Rows]:
    tables: list[Rows] = []
    cells = filled = 0
    for label, source in sources.items():
        tables.append([])
        for number, row in enumerate(source, 1):
            cells += len(row) or 1
            _limit(path, cells, MAX_CELLS, "cells")
            if any(texts := ["" if cell is None else str(cell) for cell in row]):
                filled += 1
                _limit(path, filled, MAX_ROWS, "rows")
                tables[-1].append((f"{label} {number}", texts))
    return tables


def _limit(path: Path, amount: int, most: int, unit: str) -> None:
    if amount > most:
        raise DataError(
            f"A subject table has at most {most:,} {unit}, and {path} has more. "
            "Keep only the subject, age and gender columns, with one row for each subject."
        )


def _plain(cell: str) -> str:
    """Without padding, full-width forms, or the apostrophe that marks a spreadsheet's text."""
    return unicodedata.normalize("NFKC", cell).strip().lstrip("'").lower()


def _columns(cells: Row) -> dict[str, list[int]]:
    """Where each of our columns could be, or nothing if this row is not a header."""
    headings = [re.sub(r"[\W_]", "", _plain(cell)) for cell in cells]
    matches = {
        name: positions
        for name, pattern in _HEADINGS.items()
        if (positions := [at for at, heading in enumerate(headings) if pattern.fullmatch(heading)])
    }
    return matches if "subject" in matches and len(matches) > 1 else {}


def _header(cells: Row) -> dict[str, int]:
    matches = _columns(cells)
    for name, positions in matches.items():
        if len(positions) > 1:
            first, second = (cells[at] for at in positions[:2])
            raise UsageError(f"Both {first!r} and {second!r} could be the {name}. Rename one.")
    return {name: positions[0] for name, positions in matches.items()}


def _entry(cells: Row, columns: dict[str, int], width: int) -> tuple[int, Person] | None:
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
    doubt = " A number does not say which is which." if text[0].isdigit() else ""
    if not text.isascii():  # 女 in GBK happens to be valid UTF-8
        doubt = " If that looks garbled, check --encoding."
    raise UsageError(
        f"A gender is M, F, male, female, 男 or 女, or empty if unknown; got {text[:40]!r}.{doubt}"
    )


def _add(found: dict[int, tuple[Person, str]], place: str, subject: int, person: Person) -> None:
    earlier, earlier_place = found.setdefault(subject, (person, place))
    if earlier != person:
        raise UsageError(
            f"Subject {subject} has {person} here, but {earlier} in {earlier_place}. Keep one."
        )


def _report(path: str | Path, faults: Sequence[str]) -> str:
    more = [f"and {len(faults) - _FAULTS_SHOWN:,} more."] if len(faults) > _FAULTS_SHOWN else []
    return "\n  ".join([f"Cannot use the subject table {path}:", *faults[:_FAULTS_SHOWN], *more])
