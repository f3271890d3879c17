"""Writes rows of predictions as CSV, TSV or Parquet."""

import csv
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from fastflow.common.extras import require
from fastflow.common.files import check_suffix
from fastflow.inputs import tables
from fastflow.inputs.cells import escape

DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": ","}
GROUP_CELLS = 2**20  # in one row group of a Parquet file

Row = Sequence[Any]
Types = Mapping[str, type]


def writer_for(path: Path) -> Callable[[Path, Types, Iterator[Row]], None]:
    """By its suffix. It raises now if that kind of file cannot be written."""
    suffix = check_suffix(path, [*DELIMITERS, *tables.PARQUET])
    if suffix in DELIMITERS:
        return partial(_write_csv, delimiter=DELIMITERS[suffix])
    require("pyarrow", "parquet")
    return _write_parquet


def print_csv(file: TextIO, types: Types, rows: Iterator[Row], delimiter: str = ",") -> None:
    def text(cell: object) -> str:
        if cell is None:
            return ""
        return f"{cell:.8g}" if isinstance(cell, float) else escape(str(cell))

    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
    writer.writerow(map(text, types))
    writer.writerows(map(text, row) for row in rows)


def _write_csv(path: Path, types: Types, rows: Iterator[Row], delimiter: str) -> None:
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        print_csv(file, types, rows, delimiter)


def _write_parquet(path: Path, types: Types, rows: Iterator[Row]) -> None:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    kinds = {str: arrow.string(), float: arrow.float64(), bool: arrow.bool_()}
    schema = arrow.schema({name: kinds[kind] for name, kind in types.items()})
    with parquet.ParquetWriter(path, schema) as writer:
        while group := list(islice(rows, math.ceil(GROUP_CELLS / len(types)))):
            names, *columns = zip(*group, strict=True)
            # Parquet's text is UTF-8, and a file's name need not be.
            legible = [os.fsencode(name).decode(errors="backslashreplace") for name in names]
            writer.write_table(arrow.table([legible, *columns], schema=schema))
