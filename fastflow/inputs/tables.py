"""The one reader of tables: CSV and its relatives, Excel workbooks and DataFrames."""

import csv
import io
import os
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from fastflow.classes import listed, spelling

if TYPE_CHECKING:
    import pandas

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm")
FILE_COLUMNS = (
    *("file", "filename", "file_name", "path", "filepath", "file_path"),
    *("image", "image_path", "image_name", "image_id", "img"),
)
HEADER_ROWS = 30  # how far down the header may be, below titles and notes

Rows = Iterator[tuple[int, list[str]]]


@dataclass(frozen=True)
class Table:
    """Cells as text, with no guess at their type: a class may be called NA, None or 007."""

    source: str
    folder: Path
    header: list[str]
    rows: list[list[str]]
    lines: list[int]

    def column(self, name: str) -> list[str]:
        found = _find(self.header, name)
        if len(found) != 1:
            problem = "several columns" if found else "no column"
            raise ValueError(f"{self.source} has {problem} {name!r}: it has {listed(self.header)}")
        return [row[found[0]] for row in self.rows]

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
    """Read the table whose header is the first row to name one of `keys`."""
    if not isinstance(source, str | os.PathLike):
        cells = source.astype(object).where(source.notna(), None).to_numpy().tolist()
        rows = [[_text(cell) for cell in row] for row in cells]
        header = [_text(name) for name in source.columns]
        return Table("the DataFrame", Path(), header, rows, list(range(len(rows))))

    path = Path(source)
    wanted = set(map(spelling, keys))
    widest: list[str] = []
    try:
        for numbered in _readings(path):
            body = ((line, row) for line, row in numbered if any(row))
            for _, row in islice(body, HEADER_ROWS):
                names = [cell.lstrip("# ") if i == 0 else cell for i, cell in enumerate(row)]
                if wanted.intersection(map(spelling, names)):
                    return _table(path, names, list(body))
                widest = max(widest, row, key=len)
    except (csv.Error, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not a readable table: {error}") from error
    found = f"its header seems to be {listed(widest)}" if widest else "it is empty"
    raise ValueError(f"{path} has no column {' or '.join(map(repr, keys[:3]))}: {found}")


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
        lines = io.StringIO(text, newline=None)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        yield ((reader.line_num, [cell.strip() for cell in row]) for row in reader)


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
    return Table(str(path), path.parent, header, rows, [line for line, _ in body])


def _find(header: Sequence[str], name: str) -> list[int]:
    exact = [i for i, cell in enumerate(header) if cell == name]
    return exact or [i for i, cell in enumerate(header) if spelling(cell) == spelling(name)]


def _text(cell: object) -> str:
    return "" if cell is None else str(cell).strip()
