"""The one reader of tables: CSV and its relatives, workbooks, JSON, Parquet and DataFrames."""

import csv
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from fastflow.common.checks import check_limit
from fastflow.common.labels import listed, spelling
from fastflow.inputs import records
from fastflow.inputs.cells import WORKBOOKS, Rows, check_encoding, open_layouts, text
from fastflow.inputs.locate import SUFFIX, locate
from fastflow.inputs.records import MAX_CELLS
from fastflow.inputs.splits import has_split, role

if TYPE_CHECKING:
    import pandas

T = TypeVar("T")

PARQUET = (".parquet", ".pq")
COLUMNAR = (*PARQUET, ".arrow")
JSON = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOKS, *COLUMNAR, *JSON)
FILE_COLUMNS = (
    *("file", "filename", "file_name", "path", "filepath", "file_path"),
    *("image", "image_path", "image_name", "image_id", "img"),
)
# These give the images only if none of the others does.
SPARE_COLUMNS = (
    ("image_file", "image_filename", "img_filename", "img_path", "img_name", "filepaths"),
    ("image_id", "imageid", "img_id", "image_url", "url"),
    ("id",),
)
IMAGE_COLUMNS = (*FILE_COLUMNS, *(name for names in SPARE_COLUMNS for name in names))
SPLIT_COLUMNS = ("split", "partition")
# These hold splits only if their cells say so.
SUBSET_COLUMNS = ("dataset", "data_set", "usage", "phase", "stage", "fold", "mode")
FLAGS = {"0": 0, "false": 0, "1": 1, "true": 1}
SPLIT_FLAGS = {  # the splits of the rows where such a column is false, and where it is true
    **dict.fromkeys(("is_val", "is_valid", "is_validation"), ("train", "val")),
    **dict.fromkeys(("is_train", "is_training", "is_training_image"), ("test", "train")),
    "is_test": ("train", "test"),
}
SPLIT_WORD = re.compile(r"split|partition|train.{0,3}(val|test)|^(sub)?set$", re.IGNORECASE)
HEADER_ROWS = 30  # how far down the header may be, below titles and notes
BATCH = 256  # rows at once: few enough to stay in the cache, and to wake no garbage collector
BOOLEANS: dict[Any, bool] = dict.fromkeys(("true", "yes", 1), True)
BOOLEANS |= dict.fromkeys(("false", "no", 0), False)


@dataclass(frozen=True)
class Table:
    """Cells as text, with no guess at their type: a class may be called NA, None or 007."""

    source: str
    folder: Path | None  # that holds the file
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
            try:
                codes, found = cells.factorize()
            except TypeError:  # lists or objects
                where = f"{name!r} in {self.source}"
                codes, found = cells.map(lambda cell: records.single(cell, where)).factorize()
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
            kind, problem = (ValueError, "several columns") if found else (NoColumn, "no column")
            raise kind(f"{self.source} has {problem} {name!r}: it has {listed(self.header)}")
        return self.columns[found[0]]

    def file_column(self, name: str | None = None) -> str:
        """The column of images: `name`, or the one that holds them or has a usual name."""
        if name:
            return name
        columns = zip(self.header, self.columns, strict=True)
        usual = [own for own in self.find(*FILE_COLUMNS) if own not in self.find("image_id")]
        ranks = [own for own, cells in columns if _holds_images(cells)], usual
        found = next(filter(None, (*ranks, *(self.find(*own) for own in SPARE_COLUMNS))), [])
        if found == self.find("id"):  # it may only number the rows, beside a column of files
            firsts = zip(self.header, map(_first, self.columns), strict=True)
            found += [
                own for own, cell in firsts if found and [own] != found and SUFFIX.search(cell)
            ]
        return self.choose(found, "the image files", "file= (--file)")

    def files(self, name: str | None) -> list[str]:
        """Each image as the table names it."""
        cells = self._cells(name := self.file_column(name))
        if not _holds_images(cells):
            return self.column(name, filled=True)
        stored = (c.get("path") if isinstance(c, dict) else None for c in cells.iloc[self.rows])
        lines = zip(stored, self.lines, strict=True)
        return [path or f"{Path(self.source).name}, row {line}" for path, line in lines]

    def paths(self, name: str | None, root: str | os.PathLike[str] | None) -> list[Any]:
        """Each image's path, or its encoded bytes if the table holds them."""
        folder, names = self.folder if root is None else Path(root), self.files(name)
        where = folder or Path(), self.source, folder is not None
        cells = self._cells(self.file_column(name))
        if not _holds_images(cells):
            return locate(names, *where)
        held = [c.get("bytes") if isinstance(c, dict) else c for c in cells.iloc[self.rows]]
        outside = [row for row, own in enumerate(held) if not isinstance(own, bytes)]
        for row, path in zip(outside, locate([names[i] for i in outside], *where), strict=True):
            held[row] = path
        return held

    def splits(self, taken: Sequence[str]) -> list[str] | None:
        """Each row's split, if a column that is not `taken` gives it."""
        sure, worded = self.find(*SPLIT_COLUMNS), [*filter(SPLIT_WORD.search, self.header)]
        for name in (*sure, *worded, *self.find(*SUBSET_COLUMNS)):
            if name not in self.find(*taken):
                with suppress(*() if name in sure else [ValueError]):  # lists or objects
                    codes, values = self.codes(name)
                    usual = len({*map(role, values)} - {None}) > 1
                    if name in sure or usual or (name in worded and has_split(values)):
                        return np.array(values, object)[codes].tolist()
        for name in self.header:
            if (flagged := SPLIT_FLAGS.get(name.lower())) and name not in self.find(*taken):
                codes, values = self.codes(name)
                flags = np.array([FLAGS.get(value.lower(), np.nan) for value in values])[codes]
                # An `is_valid` that holds for most rows speaks of their validity.
                if 0 < flags.mean() < (0.5 if name.lower() == "is_valid" else 1):
                    return np.array(flagged, object)[flags.astype(int)].tolist()
        return None


def _first(cells: Any) -> str:
    if isinstance(cells, list):
        return text("".join(cells[:1]).partition("\0")[0])
    return str(cells.iloc[0])


def _holds_images(cells: Any) -> bool:
    """As bytes, or as Hugging Face's {bytes, path}. Parquet may hold names as bytes, too."""
    if isinstance(cells, list) or cells.dtype != object:
        return False
    first = next((cell for cell in cells if cell is not None), None)
    if isinstance(first, dict):
        return first.keys() == {"bytes", "path"}
    return isinstance(first, bytes) and b"\0" in first


class NoColumn(ValueError):
    """The table has no column that was asked for."""


class _Header(NamedTuple):
    fit: tuple[int, ...]
    layout: str
    line: int
    names: list[str]
    below: list[list[str]]  # the first few rows


def is_table(source: object) -> bool:
    """A path, a DataFrame, or a Dataset of Hugging Face's."""
    marks = hasattr(source, "columns"), hasattr(source, "with_format")
    return isinstance(source, str | os.PathLike) or any(marks)


def is_text(source: object) -> bool:
    """Whether `source` is a table that has an encoding."""
    if not isinstance(source, str | os.PathLike):
        return False
    return Path(source).suffix.lower() not in (*WORKBOOKS, *COLUMNAR)


def read_table(
    source: Any,
    keys: Sequence[str],
    only: Sequence[str] | None = None,
    *,
    encoding: str | None = None,
    otherwise: Sequence[str] = (),
    unnamed: Callable[[list[list[str]]], list[str] | None] | None = None,
) -> Table:
    """Read the table whose header is the row that names most of `keys`, or one of `otherwise`.

    Args:
        only: No other column will be asked for, so the others need not be kept.
        unnamed: Names the columns of a list with no header from its first rows, if it can. By
            default they are the images, and the first of `keys`.
    """
    check_encoding(encoding)
    if hasattr(source, "iloc"):
        return _from_frame(source, "the DataFrame", None, 0)
    if hasattr(source, "with_format") and hasattr(source, "num_rows"):  # a stream has no rows
        if isinstance(source, Mapping):
            raise ValueError(f"the data set has the splits {listed(list(source))}: pass one")
        return _from_frame(records.from_arrow(source.with_format("arrow")[:]), "the data", None, 0)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a table is a path or a pandas DataFrame, not {type(source).__name__}")
    path = Path(source)
    if (suffix := path.suffix.lower()) in (*COLUMNAR, *JSON):
        frame = records.read_json(path, encoding) if suffix in JSON else records.read_columnar(path)
        return _from_frame(frame, str(path), path.parent, 1)
    with open_layouts(path, encoding) as layouts:
        try:
            header = _find_header(path, layouts, keys, otherwise)
        except NoColumn:
            if not (made := _make_header(layouts, unnamed or partial(_file_and, keys[0]))):
                raise
            header = made
        return _from_rows(path, header, islice(layouts[header.layout](), header.line, None), only)


def _file_and(name: str, rows: list[list[str]]) -> list[str] | None:
    """A list of image files, which unless it is read for those alone has one more column."""
    images = [all(map(SUFFIX.search, cells)) for cells in zip(*rows, strict=True)]
    if sum(images) != 1 or not (len(images) == 2 or name in FILE_COLUMNS):
        return None
    return ["file" if own else "" if name in FILE_COLUMNS else name for own in images]


def _make_header(
    layouts: Mapping[str, Callable[[], Rows]],
    unnamed: Callable[[list[list[str]]], list[str] | None],
) -> _Header | None:
    found = []
    for layout, start in layouts.items():
        top = [(line, row[: width_of(row)]) for line, row in top_rows(start())]
        while top and top[0][1][0].startswith("#"):
            del top[0]
        rows = [row for _, row in top]
        if len(set(map(len, rows))) == 1 and (names := unnamed(rows)):
            names = [name or f"column {i + 1}" for i, name in enumerate(names)]
            files = any(name.startswith("file") for name in names)
            fit = (files, layout != " ", len(names))  # a name may hold spaces
            found.append(_Header(fit, layout, top[0][0] - 1, names, rows))
    return max(found, key=lambda header: header.fit, default=None)


def _from_frame(frame: "pandas.DataFrame", source: str, folder: Path | None, first: int) -> Table:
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
    path: Path,
    layouts: Mapping[str, Callable[[], Rows]],
    keys: Sequence[str],
    otherwise: Sequence[str],
) -> _Header:
    wanted, usual = set(map(column_key, keys)), set(map(column_key, FILE_COLUMNS))
    found, seen, spare = [], [], set(map(column_key, otherwise))
    for layout, start in layouts.items():
        top = list(top_rows(start()))
        for i, (line, row) in enumerate(top):
            names = [row[0].lstrip("# "), *row[1:]]
            spelt, below = set(map(column_key, names)), [own for _, own in top[i + 1 :]]
            # A title may name columns too, but it stands alone in its row or is prose.
            several = sum(map(bool, names)) > 1
            extra = width_of(below[0]) - width_of(names) if below else 0
            prose = layout == " " and extra not in (0, 1)
            seen.append((several and not prose, layout != " ", len(row), -line, row))
            if any(map(SUFFIX.search, names)) and len(spelt & (wanted | usual)) < 2:
                continue  # a row of data, whose class may be called `label`
            if wanted & spelt or (spare & spelt and several and not prose):
                fit = (not prose, len(wanted & spelt), bool(spelt & usual), several)
                found.append(_Header(fit, layout, line, names, below))
    if not found:
        what = f"its header seems to be {listed(max(seen)[-1])}" if seen else "it is empty"
        if seen and any(map(SUFFIX.search, max(seen)[-1])):
            what += ". If it has none, add a first row that names its columns"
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


def column_key(name: str) -> object:
    return spelling(name.replace("_", " "))


def _find(header: Sequence[str], name: str) -> list[int]:
    exact, key = [i for i, cell in enumerate(header) if cell == name], column_key(name)
    return exact or [i for i, cell in enumerate(header) if column_key(cell) == key]
