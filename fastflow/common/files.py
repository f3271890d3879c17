"""Writes files whole or not at all."""

import glob
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

Location = str | os.PathLike[str]


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A draft beside `path`, which takes its place only if the block ends without an error."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """All are written before any takes its name, in this order, so a full disk changes nothing."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as drafts:
        for name in reversed(list(files)):
            drafts.enter_context(atomic(folder / name)).write_bytes(files[name])


def remove_drafts(path: Path) -> None:
    """Those that killed writers left. Nobody else may be writing `path`."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.part"):
        draft.unlink()


def refuse_input(out: Path, inputs: Iterable[Path]) -> None:
    if out.exists() and any(path.exists() and out.samefile(path) for path in inputs):
        raise ValueError(f"the output {out} is also an input")


def refuse_existing(path: Path, what: str) -> None:
    if path.exists():
        raise FileExistsError(f"{what} exists: pass overwrite=True (--overwrite) to replace it")


def cache_folder(kind: str) -> Path:
    """For what is slow to make and safe to delete."""
    if chosen := os.environ.get("FASTFLOW_CACHE"):
        return Path(chosen, kind)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fastflow", kind)
