"""The one reader of tables: CSV and its relatives, Excel workbooks, Parquet and DataFrames."""

import csv
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from fastflow.common.checks import check_bytes, check_limit
from fastflow.common.extras import require
from fastflow.common.labels import listed, spelling
from fastflow.inputs.cells import MAX_BYTES, WORKBOOKS, Rows, open_layouts, text

if TYPE_CHECKING:
    import pandas

T = TypeVar("T")

PARQUET = (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOKS, *PARQUET)
FILE_COLUMNS = (
    *("file", "filename", "file_name", "path", "filepath", "file_path"),
    *("image", "image_path", "image_name", "image_id", "img"),
)
HEADER_ROWS = 30  # how far down the header may be, below titles and notes
BATCH = 256  # rows at once: few enough to stay in the cache, and to wake no garbage collector
MAX_CELLS = 1_000_000_000
BOOLEANS: dict[Any, bool] = dict.fromkeys(("true", "yes", 1), True)
BOOLEANS |= dict.fromkeys(("false", "no", 0), False)
# What a spreadsheet would run as a formula. A plain number, such as the class -1, is harmless.
FORMULA = re.compile(r"(?![+-]?\d+(\.\d+)?$)\s*[=+\-@]")


@dataclass(frozen=True)
class Table:
    """Cells as text, with no guess at their type: a class may be called NA, None or 007."""

    source: str
    folder: Path
    header: list[str]
    # A DataFrame's Series, or for each batch of rows one string with NUL between the cells,
    # which takes a byte for a character where a string for each cell would take fifty more.
    # pandas.read_csv is no shortcut: it reads past unclosed quotes and drops a long row's cells.
    columns: Sequence[Any]
    lines: np.ndarray  # each row's number, as a spreadsheet shows it
    rows: np.ndarray | slice  # which of the columns' cells are this table's

    def find(self, *names: str) -> list[str]:
        """The columns that have one of `names`."""
        return [self.header[i] for i in sorted({i for n in names for i in _find(self.header, n)})]

    def choose(self, found: Sequence[T], what: str, option: str) -> T:
        """The column that was `found` for `what`, if there is just one."""
        if len(found) != 1:
            raise ValueError(
                f"cannot tell which column of {self.source} holds {what}: "
                f"name one of {listed(self.header, 20)} with {option}"
            )
        return found[0]

    def codes(self, name: str, filled: bool = False) -> tuple[np.ndarray, list[str]]:
        """A column as indices into its distinct cells. With `filled`, none may be empty."""
        cells = self._cells(name)
        if isinstance(cells, list):
            seen: dict[Any, int] = defaultdict(count().__next__)
            parts = [
                np.array([*map(seen.__getitem__, part.split("\0"))], np.int32) for part in cells
            ]
            codes, found = np.concatenate(parts), list(seen)
        else:
            codes, found = cells.factorize()
        codes, values = codes[self.rows] % (len(found) + 1), [*map(text, found), ""]
        used = np.flatnonzero(np.bincount(codes))
        distinct: dict[str, int] = defaultdict(count().__next__)
        renumbered = np.zeros(len(values), np.int32)
        renumbered[used] = [distinct[values[i]] for i in used.tolist()]
        codes = renumbered[codes]
        if filled and "" in distinct:
            raise ValueError(f"{self.where(codes == distinct[''])}: {name!r} is empty")
        return codes, list(distinct)

    def array(self, name: str, filled: bool = False) -> np.ndarray:
        codes, values = self.codes(name, filled)
        return np.array(values, object)[codes]

    def column(self, name: str, filled: bool = False) -> list[str]:
        return self.array(name, filled).tolist()

    def numbers(self, name: str) -> np.ndarray:
        """For a column of values up to 1, where a comma can only be the decimal mark."""
        cells = self._cells(name)
        if isinstance(cells, list):
            try:
                parts = [np.array(part.replace(",", ".").split("\0"), float) for part in cells]
                return np.concatenate(parts)[self.rows]
            except ValueError:
                pass
        elif cells.dtype.kind == "f":
            return cells.to_numpy(float, na_value=np.nan)[self.rows]
        codes, values = self.codes(name, filled=True)
        found = np.empty(len(values))
        for i, cell in enumerate(values):
            plain = text(unicodedata.normalize("NFKC", cell).removesuffix("%"))
            try:
                found[i] = float(plain.replace(",", ".")) / (100 if cell.endswith("%") else 1)
            except ValueError:
                raise ValueError(f"{self.where(codes == i)}: {cell!r} is not a number") from None
        return found[codes]

    def flags(self, name: str, words: Mapping[Any, bool] = BOOLEANS) -> np.ndarray:
        codes, values = self.codes(name, filled=True)
        meanings = [words.get(spelling(cell)) for cell in values]
        if None in meanings:
            wrong = meanings.index(None)
            raise ValueError(
                f"{self.where(codes == wrong)}: {name!r} must be true or false (1 or 0), not "
                f"{values[wrong]!r}"
            )
        return np.array(meanings, bool)[codes]

    def where(self, marked: np.ndarray) -> str:
        """The first marked row, for a message."""
        return f"{self.source}, row {self.lines[marked.argmax()]}"

    def select(self, rows: Sequence[int] | np.ndarray) -> "Table":
        picked = np.asarray(rows, int)
        own = picked if isinstance(self.rows, slice) else self.rows[picked]
        return replace(self, lines=self.lines[picked], rows=own)

    def _cells(self, name: str) -> Any:
        found = _find(self.header, name)
        if len(found) != 1:
            problem = "several columns" if found else "no column"
            raise ValueError(f"{self.source} has {problem} {name!r}: it has {listed(self.header)}")
        return self.columns[found[0]]

    def files(self, name: str | None) -> list[str]:
        """The column of image files: `name`, or the only one with a usual name."""
        name = name or self.choose(self.find(*FILE_COLUMNS), "the image files", "file= (--file)")
        return self.column(name, filled=True)

    def paths(self, name: str | None, root: str | os.PathLike[str] | None) -> list[Path]:
        folder = self.folder if root is None else Path(root)
        return [_locate(folder, cell.replace("\\", "/")) for cell in self.files(name)]


def _locate(folder: Path, name: str) -> Path:
    """macOS writes an accent as a character of its own, and other systems do not."""
    if name.isascii():
        return folder / name
    forms = [name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]
    return next((folder / form for form in forms if os.path.lexists(folder / form)), folder / name)


class NoColumn(ValueError):
    """No row of the file names a column that was asked for."""


class _Header(NamedTuple):
    fit: tuple[int, ...]
    layout: str
    line: int
    names: list[str]
    below: list[list[str]]  # the first few rows


def read_table(
    source: "str | os.PathLike[str] | pandas.DataFrame",
    keys: Sequence[str],
    only: Sequence[str] | None = None,
) -> Table:
    """Read the table whose header is the row that names most of `keys`.

    With `only`, no other column will be asked for, so the others need not be kept.
    """
    if not isinstance(source, str | os.PathLike):
        if not hasattr(source, "iloc"):
            raise TypeError(f"a table is a path or a pandas DataFrame, not {type(source).__name__}")
        return _from_frame(source, "the DataFrame", Path(), 0)
    path = Path(source)
    if path.suffix.lower() in PARQUET:
        return _from_frame(_read_parquet(path), str(path), path.parent, 1)
    with open_layouts(path) as layouts:
        header = _find_header(path, layouts, keys)
        return _from_rows(path, header, islice(layouts[header.layout](), header.line, None), only)


def _read_parquet(path: Path) -> "pandas.DataFrame":
    import pandas

    parquet = require("pyarrow.parquet", "parquet")
    with path.open("rb") as file:
        try:
            about = parquet.read_metadata(file)
            cells = about.num_rows * about.num_columns
            check_limit(f"the number of cells in {path}", cells, MAX_CELLS)
            groups = map(about.row_group, range(about.num_row_groups))
            check_bytes(path, sum(group.total_byte_size for group in groups), MAX_BYTES)
            return pandas.read_parquet(file, engine="pyarrow")
        except (OSError, require("pyarrow", "parquet").ArrowException) as error:
            raise ValueError(f"{path} is not a readable table: {error}") from error


def _from_frame(frame: "pandas.DataFrame", source: str, folder: Path, first: int) -> Table:
    if not len(frame):
        raise ValueError(f"{source} has no rows")
    if named := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(named)
    columns = [frame.iloc[:, i] for i in range(frame.shape[1])]
    header = list(map(text, frame.columns))
    return Table(source, folder, header, columns, np.arange(len(frame)) + first, slice(None))


def top_rows(rows: Rows) -> Iterator[tuple[int, list[str]]]:
    """The first rows that are not blank, with their numbers."""
    cleaned = enumerate((list(map(text, row)) for row in rows), start=1)
    try:
        yield from islice((pair for pair in cleaned if any(pair[1])), HEADER_ROWS)
    except csv.Error:  # quotes that make sense only under another separator
        return


def _find_header(
    path: Path, layouts: Mapping[str, Callable[[], Rows]], keys: Sequence[str]
) -> _Header:
    wanted, usual = set(map(_key, keys)), set(map(_key, FILE_COLUMNS))
    found, seen = [], []
    for layout, start in layouts.items():
        top = list(top_rows(start()))
        for i, (line, row) in enumerate(top):
            names = [row[0].lstrip("# "), *row[1:]]
            spelt, below = set(map(_key, names)), [own for _, own in top[i + 1 :]]
            # A title may name columns too, but it stands alone in its row or is prose.
            several = sum(map(bool, names)) > 1
            extra = width_of(below[0]) - width_of(names) if below else 0
            prose = layout == " " and extra not in (0, 1)
            seen.append((several and not prose, layout != " ", len(row), -line, row))
            if wanted & spelt:
                fit = (not prose, len(wanted & spelt), bool(spelt & usual), several)
                found.append(_Header(fit, layout, line, names, below))
    if not found:
        what = f"its header seems to be {listed(max(seen)[-1])}" if seen else "it is empty"
        raise NoColumn(f"{path} has no column {' or '.join(map(repr, keys[:3]))}: {what}")
    best = max(found, key=lambda header: header.fit)
    sheets = {own.layout: None for own in found if own.fit == best.fit and own.below}
    if path.suffix.lower() in WORKBOOKS and len(sheets) > 1:
        raise ValueError(
            f"{path} has these columns in {' and '.join(sheets)}: save the one you mean by itself"
        )
    return best


def width_of(row: Sequence[str]) -> int:
    """How many cells there are, up to the last that is not empty."""
    return next((i + 1 for i in range(len(row) - 1, -1, -1) if row[i]), 0)


def _from_rows(path: Path, found: _Header, body: Rows, only: Sequence[str] | None) -> Table:
    header = found.names
    unnamed = not any(_find(header, name) for name in FILE_COLUMNS)
    below = [row for row in found.below if row != header]
    if unnamed and below and all(width_of(row) == width_of(header) + 1 for row in below):
        header = ["file", *header]  # CelebA and R leave the first column unnamed
    width = width_of(header)
    # Where spaces separate cells, or a name was added, a short row's cells may have shifted.
    strict = found.layout == " " or header is not found.names
    header, repeated = header[:width], found.names[: width_of(found.names)]

    def tidy(line: int, row: list[str]) -> list[str] | None:
        row = list(map(text, row))
        cells = width_of(row)
        if not cells or row[:cells] in (repeated, ["```"]):
            return None
        if cells > width or (strict and cells < width):
            long = "A cell that holds the separator needs quotes"
            hint = long if cells > width else "One is missing"
            raise ValueError(
                f"{path}, row {line}: {cells} cells under {width} column names. {hint}"
            )
        return (row + [""] * width)[:width]

    columns: list[list[str]] = [[] for _ in header]
    kept = {i for name in only for i in _find(header, name)} if only else range(width)
    lines, line = [], found.line + 1
    while rows := list(islice(body, BATCH)):
        numbers, line = np.arange(line, line + len(rows)), line + len(rows)
        check_limit(f"the number of cells in {path}", line * width, MAX_CELLS)
        cells = list(zip(*rows, strict=False))
        # Most batches have no blank, short, long or repeated row, and need no look at each.
        regular = set(map(len, rows)) == {width} and (not strict or all(cells[-1]))
        if not regular or not {"", "```", repeated[0]}.isdisjoint(map(text, set(cells[0]))):
            tidied = list(map(tidy, numbers.tolist(), rows))
            numbers = numbers[[row is not None for row in tidied]]
            cells = list(zip(*filter(None, tidied), strict=True))
        lines.append(numbers)
        for i in kept if cells else ():
            columns[i].append("\0".join(cells[i]))
    if not sum(map(len, lines)):
        raise ValueError(f"{path} has a header but no rows")
    return Table(str(path), path.parent, header, columns, np.concatenate(lines), slice(None))


def _key(name: str) -> object:
    return spelling(name.replace("_", " "))


def _find(header: Sequence[str], name: str) -> list[int]:
    exact, key = [i for i, cell in enumerate(header) if cell == name], _key(name)
    return exact or [i for i, cell in enumerate(header) if _key(cell) == key]


def escape(text: str) -> str:
    """Text that a spreadsheet leaves as text."""
    return f"'{text}" if FORMULA.match(text) else text


def unescape(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA.match(text, 1) else text


def plain_path(name: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", name).replace("\\", "/"))
