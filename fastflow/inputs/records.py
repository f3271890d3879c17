"""Parquet, Arrow and JSON as DataFrames, with what Hugging Face and Label Studio put in them."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastflow.common.checks import check_bytes, check_limit
from fastflow.common.extras import require
from fastflow.common.labels import listed
from fastflow.inputs.cells import MAX_BYTES, open_text

if TYPE_CHECKING:
    import pandas

MAX_CELLS = 1_000_000_000


def read_columnar(path: Path) -> "pandas.DataFrame":
    arrow, parquet = (require(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
    with path.open("rb") as file:
        try:
            if path.suffix.lower() == ".arrow":
                check_bytes(path, path.stat().st_size, MAX_BYTES)
                return from_arrow(arrow.ipc.open_stream(file).read_all())
            about = parquet.read_metadata(file)
            cells = about.num_rows * about.num_columns
            check_limit(f"the number of cells in {path}", cells, MAX_CELLS)
            groups = map(about.row_group, range(about.num_row_groups))
            check_bytes(path, sum(group.total_byte_size for group in groups), MAX_BYTES)
            return from_arrow(parquet.read_table(file))
        except (OSError, arrow.ArrowException) as error:
            raise ValueError(f"{path} is not a readable table: {error}") from error


def from_arrow(table: Any) -> "pandas.DataFrame":
    """Hugging Face stores a ClassLabel as numbers, −1 for none, and its names in the schema."""
    frame = table.to_pandas(integer_object_nulls=True)  # as floats, long ids would be rounded
    about = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    for name, feature in (about.get("info", {}).get("features") or {}).items():
        if name in frame and isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            names = {-1: None, **dict(enumerate(feature["names"]))}
            frame[name] = [names.get(cell, cell) for cell in frame[name].tolist()]
    return frame


def read_json(path: Path, encoding: str | None) -> "pandas.DataFrame":
    """A list of objects, or one on each line. Numbers stay as they are written."""
    import pandas

    decode = json.JSONDecoder(parse_int=str, parse_float=str).decode
    with open_text(path, encoding) as file:
        content = file.read()
    records = []
    parts = [content] if content.lstrip().startswith("[") else content.split("\n")
    for line, part in enumerate(parts):
        try:
            found = decode(part) if part.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {line + error.lineno}: {error.msg}. A table in JSON is a list of "
                "objects, or one object on each line"
            ) from None
        records += found if isinstance(found, list) else [found]
    if not all(isinstance(record, dict) for record in records):
        raise ValueError(f"{path} is not a table: that needs an object for each row")
    return pandas.DataFrame([_row(path, record) for record in records], dtype=object)


def _row(path: Path, record: dict[str, Any]) -> dict[str, Any]:
    """A task of Label Studio's has its image under `data`, and its labels among `annotations`."""
    if not (isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)):
        return record
    chosen: dict[str, set[str]] = {}
    for annotation in record["annotations"]:
        for result in () if annotation.get("was_cancelled") else annotation.get("result", ()):
            if choices := result.get("value", {}).get("choices"):
                chosen.setdefault(result.get("from_name", "choice"), set()).update(choices)
    return record["data"] | {name: sorted(own) for name, own in chosen.items()}


def single(cell: Any, where: str) -> Any:
    """A list of one label is that label."""
    if isinstance(cell, dict):
        raise ValueError(f"{where} holds objects with {listed(list(cell))}, not text")
    if isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0:
        if len(cell) > 1:
            raise ValueError(f"{where} holds several values in one cell, {listed(cell, 3)}")
        return single(cell[0], where) if len(cell) else None
    return cell
