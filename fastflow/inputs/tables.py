"""The one reader of tables: CSV and its relatives, Excel workbooks and DataFrames."""

import csv
import io
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fastflow.classes import listed, spelling

if TYPE_CHECKING:
    import pandas

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm")
FILE_COLUMNS = (
    *("file", "filename", "file_name", "path", "filepath", "file_path"),
    *("image", "image_path", "image_name", "image_id", "img"),
)
HEADER_ROWS = 30  # how far down the header may be, below titles and notes
# What a spreadsheet would run as a formula. A plain number, such as the class -1, is harmless.
FORMULA = re.compile(r"(?![+-]?\d+(\.\d+)?$)\s*[=+\-@]")

Rows = Iterator[tuple[int, list[str]]]


@dataclass(frozen=True)
class Table:
    """Cells as text, with no guess at their type: a class may be called NA, None or 007."""

    source: str
    folder: Path
    header: list[str]
    columns: Sequence[Any]  # tuples of text, or a DataFrame's Series
    lines: Sequence[int]

    def column(self, name: str) -> list[str]:
        cells = self._cells(name)
        if isinstance(cells, tuple):
            return list(cells)
        codes, values = cells.factorize()
        return np.array([*map(_text, values), ""], object)[codes].tolist()

    def numbers(self, name: str) -> np.ndarray:
        """For a column of values up to 1, where a comma can only be the decimal mark."""
        if getattr(self._cells(name), "dtype", np.dtype(object)).kind == "f":
            return self._cells(name).to_numpy(float, na_value=np.nan)
        values = []
        for line, cell in zip(self.lines, self.filled(name), strict=True):
            try:
                values.append(
                    float(cell.rstrip("% ").replace(",", ".")) / (100 if "%" in cell else 1)
                )
            except ValueError:
                raise ValueError(f"{self.source}, row {line}: {cell!r} is not a number") from None
        return np.array(values)

    def select(self, rows: list[int]) -> "Table":
        columns = [
            tuple(cells[row] for row in rows) if isinstance(cells, tuple) else cells.iloc[rows]
            for cells in self.columns
        ]
        return replace(self, columns=columns, lines=[self.lines[row] for row in rows])

    def _cells(self, name: str) -> Any:
        found = _find(self.header, name)
        if len(found) != 1:
            problem = "several columns" if found else "no column"
            raise ValueError(f"{self.source} has {problem} {name!r}: it has {listed(self.header)}")
        return self.columns[found[0]]

    def filled(self, name: str) -> list[str]:
        cells = self.column(name)
        if "" in cells:
            raise ValueError(f"{self.source}, row {self.lines[cells.index('')]}: {name!r} is empty")
        return cells

    def files(self, name: str | None) -> list[str]:
        """The column of image files: `name`, or the only one with a usual name."""
        names = [name] if name else [usual for usual in FILE_COLUMNS if _find(self.header, usual)]
        if len(names) != 1:
            raise ValueError(
                f"cannot tell which column of {self.source} holds the image files: "
                f"name one of {listed(self.header)} with file= (--file)"
            )
        return self.filled(names[0])

    def paths(self, name: str | None, root: str | os.PathLike[str] | None) -> list[Path]:
        folder = self.folder if root is None else Path(root)
        return [folder / cell.replace("\\", "/") for cell in self.files(name)]


def read_table(source: "str | os.PathLike[str] | pandas.DataFrame", keys: Sequence[str]) -> Table:
    """Read the table whose header is the row that names most of `keys`."""
    if not isinstance(source, str | os.PathLike):
        columns = [source.iloc[:, i] for i in range(source.shape[1])]
        header = list(map(_text, source.columns))
        return Table("the DataFrame", Path(), header, columns, range(len(source)))

    path, wanted = Path(source), set(map(spelling, keys))
    best: tuple[int, list[str], Rows] = (0, [], iter(()))
    widest: list[str] = []
    try:
        for numbered in _readings(path):
            body: Rows = ((line, row) for line, row in numbered if any(row))
            top: list[tuple[int, list[str]]] = []
            try:
                top.extend(islice(body, HEADER_ROWS))
            except csv.Error as error:  # quotes that make sense only under another separator
                body = _failing(error)
            for i, (_, row) in enumerate(top):
                names = [row[0].lstrip("# "), *row[1:]]
                spelt = set(map(spelling, names))
                # A title may be the name of a column, but it stands alone in its row.
                fit = 4 * len(wanted & spelt) + 2 * bool(spelt & set(FILE_COLUMNS))
                fit += sum(map(bool, names)) > 1
                if wanted & spelt and fit > best[0]:
                    best = fit, names, chain(top[i + 1 :], body)
                widest = max(widest, row, key=len)
        if best[0]:
            return _table(path, best[1], list(best[2]))
    except (csv.Error, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not a readable table: {error}") from error
    found = f"its header seems to be {listed(widest)}" if widest else "it is empty"
    raise ValueError(f"{path} has no column {' or '.join(map(repr, keys[:3]))}: {found}")


def _failing(error: Exception) -> Rows:
    yield from ()
    raise error


def _readings(path: Path) -> Iterator[Rows]:
    """The file's rows under each layout that it might have: each sheet, or each separator."""
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        import openpyxl

        for sheet in openpyxl.load_workbook(path, data_only=True).worksheets:
            yield enumerate(([_text(cell) for cell in row] for row in sheet.values), start=1)
        return
    from bs4 import UnicodeDammit

    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup
    for separator in ",;\t| ":
        yield _split(text, separator)


def _split(text: str | None, separator: str) -> Rows:
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    return ((reader.line_num, [cell.strip() for cell in row]) for row in reader)


def _table(path: Path, header: list[str], body: list[tuple[int, list[str]]]) -> Table:
    def used(row: list[str]) -> int:
        return max(i for i, cell in enumerate(row) if cell) + 1

    body = [(line, row) for line, row in body if row != header]
    if not body:
        raise ValueError(f"{path} has a header but no rows")
    has_files = any(_find(header, name) for name in FILE_COLUMNS)
    if not has_files and all(used(row) == used(header) + 1 for _, row in body):
        header = ["file", *header]  # CelebA and R leave the first column unnamed
    for line, row in body:
        if used(row) > len(header):
            raise ValueError(
                f"{path}, row {line}: {used(row)} cells under {len(header)} column names. "
                "A cell that holds the separator needs quotes"
            )
    rows = [row + [""] * (len(header) - len(row)) for _, row in body]
    return Table(
        str(path), path.parent, header, list(zip(*rows, strict=False)), [line for line, _ in body]
    )


def _find(header: Sequence[str], name: str) -> list[int]:
    exact = [i for i, cell in enumerate(header) if cell == name]
    return exact or [i for i, cell in enumerate(header) if spelling(cell) == spelling(name)]


def escape(text: str) -> str:
    """Text that a spreadsheet leaves as text."""
    return f"'{text}" if FORMULA.match(text) else text


def unescape(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA.match(text, 1) else text


def _text(cell: object) -> str:
    return "" if cell is None else str(cell).strip()
