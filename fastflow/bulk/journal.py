"""The answers of a long job, kept on disk as they come, so that a rerun goes on from them."""

import json
import os
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout
from xxhash import xxh3_64_intdigest

from fastflow.bulk.witnesses import Witness, agree
from fastflow.common.files import hidden_beside, naming_full_disk, remove_drafts

Sources = Sequence[str | bytes]
_ENCODER = json.JSONEncoder(separators=(",", ":"))


class Journal:
    """JSON lines: a fingerprint and witnesses, then each answer's row, file status and cells."""

    def __init__(
        self, file: BinaryIO, fingerprint: str, paths: Sources, witnesses: Mapping[int, Witness]
    ) -> None:
        self.file, self.paths = file, paths
        self.offsets = array("q", [0]) * len(paths)
        file.seek(0)
        self.end = len(first := file.readline())
        if not self._continues(first, fingerprint, witnesses):
            file.truncate(0)
            seen = [[row, self._stat(row), own] for row, own in witnesses.items()]
            self.end = file.write(_line(fingerprint, seen))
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
        self.end += self.file.write(_line(row, self._stat(row), cells))

    def __iter__(self) -> Iterator[list[Any] | None]:
        """Each row's cells, if it has any."""
        for offset in self.offsets:
            self.file.seek(offset)
            yield json.loads(self.file.readline())[2] if offset else None

    def _continues(self, first: bytes, fingerprint: str, witnesses: Mapping[int, Witness]) -> bool:
        try:
            earlier, seen = json.loads(first[: first.index(b"\n")])
            return earlier == fingerprint and all(
                row in witnesses and agree(own, witnesses[row])
                for row, stat, own in seen
                if stat == self._stat(row)
            )
        except (ValueError, TypeError):
            return False

    def _stat(self, row: int) -> list[int] | None:
        """What tells that an image has changed."""
        if row < 0:
            return None
        if isinstance(source := self.paths[row], bytes):
            return [len(source), xxh3_64_intdigest(source)]
        with suppress(OSError):
            status = os.stat(source)  # noqa: PTH116 (making a Path takes longer than this)
            return [status.st_size, status.st_mtime_ns]
        return None


def _line(*values: object) -> bytes:
    return _ENCODER.encode(values).encode() + b"\n"


@contextmanager
def journal_for(
    out: Path, fingerprint: str, paths: Sources, witnesses: Mapping[int, Witness] | None = None
) -> Iterator[Journal]:
    """It lies beside `out` until the block ends well. Another model or job starts it afresh."""
    path, lock = (hidden_beside(out.resolve(), suffix) for suffix in ("journal", "lock"))
    with naming_full_disk(out):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(lock).acquire(timeout=0)
        except Timeout:
            raise FileExistsError(f"another process is writing {out}") from None
        with held:
            try:
                remove_drafts(out)  # now, as the journal may need their room
                # It holds the answers, and so must be no more readable than `out`.
                with open(path, "a+b", opener=partial(os.open, mode=0o600)) as file:
                    yield Journal(file, fingerprint, paths, witnesses or {})
                path.unlink()
            finally:
                with suppress(OSError):
                    lock.unlink()
