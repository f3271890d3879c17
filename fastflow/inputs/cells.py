"""The rows of a text file or a workbook."""

import codecs
import csv
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any, TextIO
from xml.etree.ElementTree import ParseError

from fastflow.common.checks import check_bytes

WORKBOOKS = (".xlsx", ".xlsm")
SEPARATORS = ",;\t| "
MAX_BYTES = 4 << 30
MAX_WORKBOOK_BYTES = 1 << 30  # once unpacked
MAX_CELL = 1 << 26  # characters: a mask or an embedding may stand in a column that nobody asked for
# What no one sees at a cell's ends: white space, zero-width marks and a byte-order mark.
INVISIBLE = " \t\r\n\v\f\xa0\u2007\u2009\u202f\u3000\u200b\u200e\u200f\u2060\ufeff"
MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+)(\d+):[A-Z]+(\d+)""")

Rows = Iterator[list[str]]
Layouts = dict[str, Callable[[], Rows]]

# What a spreadsheet would run as a formula. A plain number, such as the class -1, is harmless.
FORMULA = re.compile(r"(?![+-]?\d+(\.\d+)?$)\s*[=+\-@]")


def text(cell: object) -> str:
    if isinstance(cell, bytes):
        cell = cell.decode()
    return "" if cell is None else str(cell).strip(INVISIBLE)


def unpacked_size(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    from bs4 import UnicodeDammit

    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a file")
    check_bytes(path, path.stat().st_size, MAX_BYTES)
    with path.open("rb") as raw:  # ASCII lines say nothing of the encoding, and take memory
        telling = b"".join(line for line in raw if not line.isascii() or b"\0" in line)
    assumed = encoding is None
    if encoding is None:
        found = UnicodeDammit(telling or b"\n", user_encodings=["utf-8", "cp1252"])
        encoding = found.original_encoding or "utf-8"
    try:
        if "\0" in telling.decode(encoding, "ignore"):
            raise ValueError(
                f"{path} is not text in {encoding}: name its encoding with encoding= (--encoding), "
                "or save it as CSV in UTF-8, or as .xlsx"
            )
        with path.open(encoding=encoding) as file:
            if file.read(1) != "\ufeff":
                file.seek(0)
                if assumed and codecs.lookup(encoding).name != "utf-8":
                    warnings.warn(
                        f"{path} is not UTF-8, and is read as {encoding}: if that is wrong, pass "
                        "encoding= (--encoding)",
                        stacklevel=1,
                    )
            yield file
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not text in {encoding}: name its encoding with encoding= (--encoding)"
        ) from error


def check_encoding(encoding: str | None) -> None:
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise ValueError(f"unknown encoding {encoding!r}: name one such as cp1251") from None


@contextmanager
def open_layouts(path: Path, encoding: str | None = None) -> Iterator[Layouts]:
    """Each sheet or separator that the file might use, and what starts its rows from the top."""
    usual = csv.field_size_limit(MAX_CELL)
    try:
        if path.suffix.lower() in WORKBOOKS:
            from openpyxl.reader.excel import ExcelReader

            check_bytes(path, unpacked_size(path), MAX_WORKBOOK_BYTES)
            # Only this mode makes no object for each cell of a formatted or merged range.
            book = ExcelReader(path, read_only=True, data_only=True)
            with closing(book.archive):
                book.read()
                parts = {sheet.name: link.target for sheet, link in book.parser.find_sheets()}
                yield {
                    f"sheet {sheet.title!r}": partial(
                        _sheet, sheet, MERGED.findall(book.archive.read(parts[sheet.title]))
                    )
                    for sheet in book.wb.worksheets
                }
        else:
            with open_text(path, encoding) as file:
                yield {mark: partial(_split, file, file.tell(), mark) for mark in SEPARATORS}
    except (csv.Error, zipfile.BadZipFile, ParseError) as error:
        raise ValueError(f"{path} is not a readable table: {error}") from error
    finally:
        csv.field_size_limit(usual)


def _split(file: TextIO, start: int, separator: str) -> Rows:
    file.seek(start)
    return csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)


def _sheet(sheet: Any, merged: list[tuple[bytes, bytes, bytes]]) -> Rows:
    """Up to the last row and cell that hold something. A cell merged downwards holds for each."""
    from openpyxl.utils import column_index_from_string

    starts = defaultdict(list)
    for letters, top, bottom in merged:
        starts[int(top)].append((column_index_from_string(letters.decode()) - 1, int(bottom)))
    held: dict[int, tuple[int, str]] = {}  # by column: the last row, and the cell
    sheet.reset_dimensions()  # they count formatting, and some programs write them wrong
    given = 0
    for line, values in enumerate(sheet.values, start=1):
        if values.count(None) == len(values):
            continue
        cells = {i: text(value) for i, value in enumerate(values) if value is not None}
        held |= {i: (bottom, cells[i]) for i, bottom in starts.get(line, ()) if i in cells}
        cells |= {i: cell for i, (bottom, cell) in held.items() if line <= bottom}
        yield from repeat([], line - given - 1)
        yield [cells.get(i, "") for i in range(max(cells) + 1)]
        given = line


def escape(text: str) -> str:
    """Text that a spreadsheet leaves as text."""
    return f"'{text}" if FORMULA.match(text) else text


def unescape(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA.match(text, 1) else text
