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
    """JSON lines: the job, and then for each answer its row, its image's stamp and its cells."""

    def __init__(self, file: BinaryIO, job: str, paths: Sequence[str]) -> None:
        self.file, self.paths = file, paths
        self.places = array("q", [0]) * len(paths)
        first = f"{json.dumps(job)}\n".encode()
        file.seek(0)
        self.end = len(first)
        if file.readline() != first:
            file.truncate(0)
            file.write(first)
            return
        with suppress(ValueError, TypeError, IndexError):  # the line that a kill cut short
            for line in file:
                row, stamp, _ = json.loads(line[: line.index(b"\n")])
                if stamp == self._stamp(row):
                    self.places[row] = self.end
                self.end += len(line)
        file.truncate(self.end)

    def missing(self) -> list[int]:
        return [row for row, place in enumerate(self.places) if not place]

    def add(self, row: int, cells: Sequence[Any]) -> None:
        self.places[row] = self.end
        self.end += self.file.write(f"{json.dumps([row, self._stamp(row), cells])}\n".encode())

    def __iter__(self) -> Iterator[list[Any] | None]:
        """Each row's cells, if it has any."""
        for place in self.places:
            self.file.seek(place)
            yield json.loads(self.file.readline())[2] if place else None

    def _stamp(self, row: int) -> list[int] | None:
        with suppress(OSError):
            status = Path(self.paths[row]).stat()
            return [status.st_size, status.st_mtime_ns]
        return None


@contextmanager
def journal_for(out: Path, job: str, paths: Sequence[str]) -> Iterator[Journal]:
    """It lies beside `out` until the block ends well. `job` names all that decides the answers."""
    path, lock = (out.with_name(f".{out.name}.{suffix}") for suffix in ("journal", "lock"))
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"another process is writing {out}") from None
    try:
        with held:
            remove_drafts(out)
            with path.open("a+b") as file:
                yield Journal(file, job, paths)
            path.unlink()
    finally:
        lock.unlink(missing_ok=True)
