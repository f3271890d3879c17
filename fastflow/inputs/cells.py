"""The rows of a text file or a workbook."""

import csv
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from fastflow.common.checks import check_bytes

WORKBOOKS = (".xlsx", ".xlsm")
SEPARATORS = ",;\t| "
MAX_BYTES = 4 << 30
MAX_WORKBOOK_BYTES = 1 << 30  # once unpacked
# What no one sees at a cell's ends: white space, zero-width marks and a byte-order mark.
INVISIBLE = " \t\r\n\v\f\xa0\u2007\u2009\u202f\u3000\u200b\u200e\u200f\u2060\ufeff"

Rows = Iterator[list[str]]


def text(cell: object) -> str:
    if isinstance(cell, bytes):
        cell = cell.decode()
    return "" if cell is None else str(cell).strip(INVISIBLE)


def unpacked_size(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def open_text(path: Path) -> TextIO:
    from bs4 import UnicodeDammit

    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a file")
    check_bytes(path, path.stat().st_size, MAX_BYTES)
    with path.open("rb") as raw:  # ASCII lines say nothing of the encoding, and take memory
        telling = b"".join(line for line in raw if not line.isascii() or b"\0" in line)
    found = UnicodeDammit(telling or b"\n", user_encodings=["utf-8", "cp1252"])
    if "\0" in (found.unicode_markup or ""):
        raise ValueError(f"{path} is not text: save it as CSV in UTF-8, or as .xlsx")
    file = path.open(encoding=found.original_encoding or "utf-8")
    if file.read(1) != "\ufeff":
        file.seek(0)
    return file


@contextmanager
def open_layouts(path: Path) -> Iterator[dict[str, Callable[[], Rows]]]:
    """Each sheet or separator that the file might use, and what starts its rows from the top."""
    try:
        if path.suffix.lower() in WORKBOOKS:
            import openpyxl

            check_bytes(path, unpacked_size(path), MAX_WORKBOOK_BYTES)
            sheets = openpyxl.load_workbook(path, data_only=True).worksheets
            yield {f"sheet {sheet.title!r}": partial(_sheet, sheet) for sheet in sheets}
        else:
            with open_text(path) as file:
                yield {mark: partial(_split, file, file.tell(), mark) for mark in SEPARATORS}
    except (csv.Error, UnicodeError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not a readable table: {error}") from error


def _split(file: TextIO, start: int, separator: str) -> Rows:
    file.seek(start)
    return csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)


def _sheet(sheet: Any) -> Rows:
    rows = [list(map(text, row)) for row in sheet.values]
    for span in sheet.merged_cells.ranges:  # a cell that is merged downwards holds for each row
        for row in rows[span.min_row : span.max_row]:
            row[span.min_col - 1] = rows[span.min_row - 1][span.min_col - 1]
    return iter(rows)
