"""The rows of a small CSV, TSV or XLSX file, as people save one."""

import csv
import io
import warnings
import zipfile
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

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


class Line(NamedTuple):
    place: str  #: for messages
    cells: Cells


def read_sheets(
    path: Path, encoding: str | None, is_header: Callable[[Cells], object]
) -> list[list[Line]]:
    """Each sheet's rows that are not empty. Text is split so that a header appears in it."""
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
            if any(map(is_header, islice(reader, _HEADER_WITHIN))):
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


def _workbook(path: Path, data: bytes) -> list[list[Line]]:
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


def _collect(path: Path, sources: dict[str, Iterable[Sequence[object]]]) -> list[list[Line]]:
    tables: list[list[Line]] = []
    cells = filled = 0
    for label, source in sources.items():
        tables.append([])
        for number, row in enumerate(source, 1):
            cells += len(row) or 1
            _limit(path, cells, MAX_CELLS, "cells")
            if any(texts := ["" if cell is None else str(cell) for cell in row]):
                filled += 1
                _limit(path, filled, MAX_ROWS, "rows")
                tables[-1].append(Line(f"{label} {number}", texts))
    return tables


def _limit(path: Path, amount: int, most: int, unit: str) -> None:
    if amount > most:
        raise DataError(
            f"A subject table has at most {most:,} {unit}, and {path} has more. "
            "Keep only the subject, age and gender columns, with one row for each subject."
        )
