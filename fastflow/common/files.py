"""Writes files whole or not at all. `check_output` comes before the work, and `atomic` after it."""

import errno
import glob
import os
import re
import shutil
import stat
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

Location = str | os.PathLike[str]

# They promise a format. A folder or a file of fastflow's own may have any other, such as ".v2".
FILE_SUFFIXES = frozenset(
    {".csv", ".tsv", ".txt", ".json", ".jsonl", ".yaml", ".yml", ".xlsx", ".xls", ".parquet", ".pq"}
    | {".html", ".htm", ".md", ".pdf", ".png", ".jpg", ".jpeg", ".svg", ".zip", ".gz", ".tar"}
    | {".npy", ".npz", ".pkl", ".pickle", ".joblib", ".pt", ".pth", ".h5", ".onnx", ".safetensors"}
)
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
DIGEST = re.compile(r"-[0-9a-f]{16}\.")  # names that differ only in this are versions of one file
NAME_BYTES = 230  # of a name, in that of a hidden file beside it: file systems take 255


def check_output(path: Path, overwrite: bool = True, inputs: Iterable[Location] = ()) -> None:
    """Raise unless a file may be written there. `inputs` are gone through only if one is there."""
    try:
        found = path.stat()
    except FileNotFoundError:
        pass
    else:
        if not stat.S_ISREG(found.st_mode):
            kind = "a folder" if stat.S_ISDIR(found.st_mode) else "a device, a pipe or a socket"
            raise FileExistsError(f"{path} is {kind}: name a file to write")
        for source in inputs:
            if _is_same(found, source):
                alias = "" if Path(source) == path else f", {source}"
                raise ValueError(f"the output {path} is also an input{alias}")
        if not overwrite:
            refuse_existing(path, str(path))
    folder = next(filter(Path.exists, path.resolve().parents))
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write {path}: the folder {folder} is read-only")


def check_suffix(path: Path, suffixes: Collection[str]) -> str:
    """The suffix that decides the format. A name with none gets the first."""
    suffix = path.suffix.lower() or next(iter(suffixes))
    if suffix not in suffixes:
        raise ValueError(f"cannot write {path} as {suffix}: use {', '.join(suffixes)}")
    return suffix


def refuse_existing(path: Path, what: str) -> None:
    if path.exists():
        raise FileExistsError(f"{what} exists: pass overwrite=True (--overwrite) to replace it")


@contextmanager
def atomic(path: Path, overwrite: bool = True) -> Iterator[Path]:
    """A draft, which takes the place of `path` only if the block ends without an error.

    A symlink is followed, missing folders are made, and the file keeps its permissions.
    """
    check_output(path, overwrite)
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    remove_drafts(target)
    with naming_full_disk(path), _draft_folder(target) as folder:
        draft = folder / f"draft{target.suffix}"
        draft.touch()
        usual = stat.S_IMODE(draft.stat().st_mode)
        if _earlier(target):
            _try_chmod(draft, 0o600)
        yield draft
        check_output(path, overwrite)  # something may have appeared meanwhile
        with draft.open("rb+") as file:
            if earlier := _earlier(target):
                _copy_permissions(earlier, draft)
            else:
                _try_chmod(draft, usual)  # a library may have put a private file in its place
            os.fsync(file.fileno())
        draft.replace(target)


def write_files(folder: Path, files: Mapping[str, bytes], overwrite: bool = True) -> None:
    """All are written before any takes its name, in this order, so a full disk changes nothing."""
    with ExitStack() as drafts:
        for name in reversed(list(files)):
            drafts.enter_context(atomic(folder / name, overwrite)).write_bytes(files[name])


@contextmanager
def naming_full_disk(path: Path) -> Iterator[None]:
    """The system's error names no file, or a hidden one."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM or isinstance(error.__cause__, OSError):
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(path)) from error


def hidden_beside(target: Path, suffix: str) -> Path:
    return target.with_name(f".{os.fsdecode(os.fsencode(target.name)[:NAME_BYTES])}.{suffix}")


def remove_drafts(path: Path) -> None:
    """Those that killed writers left. A live writer holds a lock in its own."""
    pattern = _versions(hidden_beside(path.resolve(), "")) + "[0-9a-f]" * 8 + ".part"
    for found in path.resolve().parent.glob(pattern):
        with suppress(OSError, NotImplementedError):  # it is alive, or another user's
            if found.is_symlink() or not found.is_dir():
                found.unlink()
                continue
            with FileLock(found / "lock", timeout=0):
                shutil.rmtree(found)


def cache_folder(kind: str) -> Path:
    """For what is slow to make and safe to delete."""
    if chosen := os.environ.get("FASTFLOW_CACHE"):
        return Path(chosen, kind)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fastflow", kind)


@contextmanager
def _draft_folder(target: Path) -> Iterator[Path]:
    """Private and locked. A folder also holds the temporary files that libraries make."""
    while True:
        folder = hidden_beside(target, f"{uuid.uuid4().hex[:8]}.part")
        with ExitStack() as stack:
            folder.mkdir(0o700)
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            try:
                with suppress(NotImplementedError):  # where nothing locks, nothing is cleared
                    stack.enter_context(FileLock(folder / "lock", timeout=0))
                if folder.stat().st_mode & 0o077:  # it was cleared, and the lock made it again
                    _try_chmod(folder, 0o700)
            except (Timeout, FileNotFoundError, FileExistsError):
                continue  # another writer cleared it before it was locked
            yield folder
            return


def _versions(path: Path) -> str:
    return DIGEST.sub(f"-{'[0-9a-f]' * 16}.", glob.escape(path.name))


def _earlier(target: Path) -> Path | None:
    """The file that this one replaces."""
    if target.exists():
        return target
    return next(target.parent.glob(_versions(target)), None)


def _copy_permissions(earlier: Path, draft: Path) -> None:
    """Owner, group, mode and access list, as far as this user and this file system allow."""
    with suppress(OSError):  # the draft then stays private
        old = earlier.stat()
        for owner in (-1, old.st_uid):
            with suppress(OSError):
                os.chown(draft, owner, old.st_gid)
        shutil.copystat(earlier, draft)
        if draft.stat().st_gid != old.st_gid:  # what one group was allowed is not for another
            draft.chmod(stat.S_IMODE(old.st_mode) & ~0o070)
        os.utime(draft)


def _try_chmod(path: Path, mode: int) -> None:
    with suppress(PermissionError):  # FAT and some network shares have no modes
        path.chmod(mode)


def _is_same(found: os.stat_result, path: Location) -> bool:
    try:
        return os.path.samestat(found, os.stat(path))  # noqa: PTH116
    except (OSError, ValueError):
        return False
