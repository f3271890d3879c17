"""Finds the files that a table names, with or without their suffix, here or on another machine."""

import os
import posixpath
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from urllib.parse import parse_qs, unquote

from fastflow.common.labels import listed
from fastflow.inputs.splits import role

# Only these are suffixes: RFW's identities have dots of their own, as in m.0c7mh2.
SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|jp2|mpo|png|bmp|webp|tiff?|gif|p[pgb]m|hei[cf]|avif|npy)$", re.IGNORECASE
)
ELSEWHERE = re.compile(r"/|[A-Za-z][\w+.-]*:/|\.\./|~/")  # a root, a drive or a URL's scheme
UPLOAD = re.compile(r"(/upload/\d+/)[0-9a-f]{8}-")  # Label Studio puts this before a file's name
MAX_SEARCHED = 5_000_000  # files
TRIED = 200  # rows, to learn whether a table's files are anywhere

Parts = tuple[str, ...]
Finder = Callable[[str], Path | None]

# A cell may be too long for a path, and Path.is_file would raise with all its text.
is_file = os.path.isfile


def plain_path(name: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", name).replace("\\", "/"))


def parts(name: str) -> Parts:
    return tuple(filter(None, SUFFIX.sub("", plain_path(name)).split("/")))


def spellings(name: str) -> list[str]:
    """`name`, and the paths that it stands for if it is a URL or an annotation tool's."""
    if not ELSEWHERE.match(name):
        return [name]
    address, _, query = name.partition("?")
    path = parse_qs(query).get("d", [unquote(address)])[0]  # Label Studio's local-files/?d=
    return list(dict.fromkeys([name, path, UPLOAD.sub(r"\1", path)]))


class Endings:
    """Finds a name among paths. One must end with the whole of the other, suffixes aside."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._whole: dict[Parts, list[int]] = defaultdict(list)
        self._endings: dict[Parts, list[int]] = defaultdict(list)
        for row, name in enumerate(names):
            for path in dict.fromkeys(map(parts, spellings(name))):
                self._whole[path].append(row)
                for start in range(1, len(path)):
                    self._endings[path[start:]].append(row)

    def find(self, name: str) -> list[int]:
        """The rows that fit best."""
        for form in spellings(name):
            path = parts(form)
            shorter = (self._whole.get(path[start:]) for start in range(1, len(path)))
            rows = (
                self._whole.get(path) or self._endings.get(path) or next(filter(None, shorter), [])
            )
            if rows := list(dict.fromkeys(rows)):
                suffix = posixpath.splitext(form)[1]  # a.jpg beside a.png
                return [row for row in rows if self.names[row].endswith(suffix)] or rows
        return []


def check_distinct(names: Iterable[str], found: Iterable[object], source: str, what: str) -> None:
    """Two names that are not forms of one path must not have been taken for one thing."""
    longest: dict[object, tuple[Parts, str]] = {}
    for name, own in zip(names, found, strict=True):
        new = parts(name), name
        short, long = sorted([longest.get(own, new), new], key=lambda pair: len(pair[0]))
        if own is not None and long[0][-len(short[0]) :] != short[0]:
            raise ValueError(
                f"{source} names both {short[1]!r} and {long[1]!r}, which the one {what} "
                f"{str(own)!r} fits: give both sides the folders that tell them apart"
            )
        longest[own] = long


def locate(cells: Sequence[str], folder: Path, source: str, search: bool) -> list[Path]:
    """Each cell's file, or its path as written if there is none. No URL is opened.

    Files are looked for elsewhere in `folder` only if none is where the table says, so that a
    missing one is never replaced by its namesake.
    """
    images = cache(_images_by_stem)

    def at(name: str) -> Path:
        path = folder / name
        if not name.isascii():  # macOS writes an accent as a character of its own
            forms = (folder / unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
            path = next(filter(os.path.lexists, (path, *forms)), path)
        if SUFFIX.search(name[-5:]) or is_file(path):
            return path
        stem = unicodedata.normalize("NFC", path.name)
        return _only(images(path.parent).get(stem, [path]), name, source)

    cells = [cell.replace("\\", "/") for cell in cells]
    plain = (".jpg", ".png", ".jpeg", ".JPEG", ".JPG")  # most rows need no closer look
    paths = [folder / c if c.endswith(plain) and c.isascii() else at(c) for c in cells]
    step = 1 + len(cells) // TRIED
    if not cells or any(map(is_file, paths[::step])):
        return paths

    def moved(cell: str) -> Path | None:
        forms = [form.split("/") for form in spellings(cell)]
        tails = ("/".join(own[i:]) for own in forms for i in range(len(own)))
        inside = (tail for tail in tails if tail and not ELSEWHERE.match(tail))
        return next(filter(is_file, map(at, inside)), None)

    find: Finder = moved
    if not any(map(find, cells[::step])) and search:
        find = _by_name(folder, source)
    if not any(map(find, cells[::step])) or any(map(is_file, paths)):
        return paths
    found = list(map(find, cells))
    if find is not moved:
        cell, path = next(pair for pair in zip(cells, found, strict=True) if pair[1])
        warnings.warn(
            f"the files of {source} were found by name, {cell!r} as {path}: root= (--root) says "
            "where they are",
            stacklevel=1,
        )
    couples = [(cell.split("/")[-2:-1], own) for cell, own in zip(cells, found, strict=True)]
    # Where some files of cat/ lie in a cat/ here, one that is found elsewhere is a namesake.
    here = {own.parent.name for home, own in couples if own and home == [own.parent.name]}
    for row, (home, own) in enumerate(couples):
        if own and (_other_split(cells[row], own) or here & {*home} - {own.parent.name}):
            found[row] = None
    check_distinct(cells, found, source, "file")
    return [own or path for own, path in zip(found, paths, strict=True)]


def _by_name(folder: Path, source: str) -> Finder:
    """In the subfolders: by the end of the path, or a server's files by their names alone."""
    files = list(islice(_walk(folder), MAX_SEARCHED))
    index = Endings([path.relative_to(folder).as_posix() for path in files])

    def find(cell: str) -> Path | None:
        names = map(posixpath.basename, spellings(cell) if ELSEWHERE.match(cell) else ())
        rows = next(filter(None, map(index.find, (cell, *names))), None)
        return _only([files[row] for row in rows], cell, source) if rows else None

    return find


def _other_split(cell: str, path: Path) -> bool:
    """train/cat/1.jpg is not test/cat/1.jpg."""
    couples = zip(cell.split("/")[-2:-4:-1], path.parts[-2:-4:-1], strict=False)
    return any(role(a) and role(b) and role(a) != role(b) for a, b in couples)


def _only(paths: Sequence[Path], name: str, source: str) -> Path:
    if len(paths) > 1:
        raise ValueError(
            f"{source} names {name!r}, which fits {len(paths)} files: {listed(sorted(paths), 3)}. "
            "Write its suffix and folder, or say where the paths start with root= (--root)"
        )
    return paths[0]


def _is_image(name: str) -> bool:
    return bool(SUFFIX.search(name)) and not name.startswith(".") and not name.endswith(".npy")


def _images_by_stem(folder: Path) -> dict[str, list[Path]]:
    found = defaultdict(list)
    _, _, names = next(os.walk(folder), ("", [], []))
    for name in filter(_is_image, names):
        found[unicodedata.normalize("NFC", SUFFIX.sub("", name))].append(folder / name)
    return found


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in sorted(names) if _is_image(name))
