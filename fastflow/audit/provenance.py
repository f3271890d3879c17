"""What was audited, when and with what, so that a report can be traced and repeated."""

import hashlib
import os
import platform
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from fastflow import __version__

LIBRARIES = ("numpy", "scipy", "pandas")


def stamp(*libraries: str) -> dict[str, Any]:
    """Today's date, and versions. `libraries` are those used beside the usual ones."""
    versions = {"fastflow": __version__, "python": platform.python_version()}
    versions |= {name: str(sys.modules[name].__version__) for name in (*LIBRARIES, *libraries)}
    return {"date": datetime.now(UTC).date().isoformat(), "versions": versions}


def digest(*columns: Any) -> str:
    """SHA-256 of arrays of numbers or of text."""
    total = hashlib.sha256()
    for column in map(np.asarray, columns):
        if column.dtype.kind in "OU":
            total.update("\0".join(map(str, column.ravel().tolist())).encode(errors="replace"))
        else:
            total.update(np.ascontiguousarray(column).tobytes())
        total.update(repr(column.shape).encode())
    return total.hexdigest()


def file_digest(source: Any) -> str | None:
    """What `sha256sum` prints. None for a table in memory, or a pipe."""
    if not isinstance(source, str | os.PathLike) or not Path(source).is_file():
        return None
    with Path(source).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
