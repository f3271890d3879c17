"""The answers of a long job, kept on disk as they come, so that a rerun goes on from them."""

import json
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from fastflow.common.files import remove_drafts


class Journal:
    """JSON lines: a fingerprint, then each answer's row, image size and mtime, and cells."""

    def __init__(self, file: BinaryIO, fingerprint: str, paths: Sequence[str]) -> None:
        self.file, self.paths = file, paths
        self.offsets = array("q", [0]) * len(paths)
        first = f"{json.dumps(fingerprint)}\n".encode()
        file.seek(0)
        self.end = len(first)
        if file.readline() != first:
            file.truncate(0)
            file.write(first)
            return
        with suppress(ValueError, TypeError, IndexError):  # the line that a kill cut short
            for line in file:
                row, stat, _ = json.loads(line[: line.index(b"\n")])
                if stat == self._stat(row):
                    self.offsets[row] = self.end
                self.end += len(line)
        file.truncate(self.end)

    def missing(self) -> list[int]:
        return [row for row, offset in enumerate(self.offsets) if not offset]

    def add(self, row: int, cells: Sequence[Any]) -> None:
        self.offsets[row] = self.end
        self.end += self.file.write(f"{json.dumps([row, self._stat(row), cells])}\n".encode())

    def __iter__(self) -> Iterator[list[Any] | None]:
        """Each row's cells, if it has any."""
        for offset in self.offsets:
            self.file.seek(offset)
            yield json.loads(self.file.readline())[2] if offset else None

    def _stat(self, row: int) -> list[int] | None:
        with suppress(OSError):
            status = Path(self.paths[row]).stat()
            return [status.st_size, status.st_mtime_ns]
        return None


@contextmanager
def journal_for(out: Path, fingerprint: str, paths: Sequence[str]) -> Iterator[Journal]:
    """It lies beside `out` until the block ends well. Another fingerprint starts it afresh."""
    path, lock = (out.with_name(f".{out.name}.{suffix}") for suffix in ("journal", "lock"))
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"another process is writing {out}") from None
    try:
        with held:
            remove_drafts(out)
            with path.open("a+b") as file:
                yield Journal(file, fingerprint, paths)
            path.unlink()
    finally:
        lock.unlink(missing_ok=True)
