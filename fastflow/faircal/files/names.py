"""Finds images by name, however much of the path and the suffix each side has written."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from functools import cached_property

from fastflow.common.labels import listed, spelling
from fastflow.inputs.tables import plain_path

# Only these are suffixes: RFW's identities have dots of their own, as in m.0c7mh2.
SUFFIX = re.compile(r"\.(jpe?g|png|bmp|webp|tiff?|gif|p[pg]m|heic|avif|npy)$", re.IGNORECASE)
NUMBERED = re.compile(r"(?:(.+)_)?(\d+)")

Parts = tuple[str, ...]


def parts(name: str) -> Parts:
    return tuple(filter(None, SUFFIX.sub("", plain_path(name)).split("/")))


class Names:
    """The names of the rows of embeddings. Where they have none, a row's number is its name."""

    def __init__(self, names: Sequence[str] | None, groups: Sequence[str] | None = None) -> None:
        self.names, self._groups = names, groups
        self._paths = [] if names is None else list(map(parts, names))

    def rows(self, wanted: Sequence[str], source: str) -> list[int]:
        """The row of each name. One of the two paths must end with the whole of the other."""
        if self.names is None:
            return [_row_number(name, source) for name in wanted]
        rows = self._single(wanted, [self._candidates(name) for name in wanted], source)
        longest: dict[int, tuple[Parts, str]] = {}
        for name, row in zip(wanted, rows, strict=True):
            own = parts(name), name
            short, long = sorted([longest.get(row, own), own], key=lambda pair: len(pair[0]))
            if long[0][-len(short[0]) :] != short[0]:
                raise ValueError(
                    f"{source} names both {short[1]!r} and {long[1]!r}, which the one embedding "
                    f"{self.names[row]!r} fits: give the embeddings' names their folders"
                )
            longest[row] = long
        return rows

    def numbered(self, wanted: Sequence[tuple[str, int]], group: str, source: str) -> list[int]:
        """The row of each (person, number). RFW has a few names in two groups, for two people."""
        if self.names is None:
            raise ValueError(
                f"{source} names people, and the embeddings have no names: pass --names"
            )

        def belongs(row: int) -> bool:
            places = *self._paths[row][:-1], self._groups[row] if self._groups else ""
            return group.casefold() in map(str.casefold, places)

        found = [self._people.get((plain_path(person), number), []) for person, number in wanted]
        inside = [list(filter(belongs, rows)) for rows in found]
        if 2 * sum(map(bool, inside)) > sum(map(bool, found)):  # the embeddings know this group
            found = inside
        return self._single([f"{person}_{number:04}" for person, number in wanted], found, source)

    def _single(self, wanted: Sequence[str], found: list[list[int]], source: str) -> list[int]:
        assert self.names is not None
        if missing := [name for name, rows in zip(wanted, found, strict=True) if not rows]:
            raise ValueError(
                f"{source} names {len(missing):,} images that have no embedding: "
                f"{listed(missing, 3)}. The embeddings' names look like {self.names[0]!r}"
            )
        for name, rows in zip(wanted, found, strict=True):
            if len(rows) > 1:
                raise ValueError(
                    f"{source} names {name!r}, which fits {len(rows)} embeddings: "
                    f"{listed([self.names[row] for row in rows], 3)}"
                )
        return [rows[0] for rows in found]

    def _candidates(self, name: str) -> list[int]:
        assert self.names is not None
        path, (whole, endings) = parts(name), self._index
        shorter = (whole.get(path[start:]) for start in range(1, len(path)))
        rows = whole.get(path) or endings.get(path) or next(filter(None, shorter), [])
        if len(rows) > 1:  # a.jpg beside a.png
            suffix = posixpath.splitext(name)[1]
            return [row for row in rows if self.names[row].endswith(suffix)] or rows
        return rows

    @cached_property
    def _index(self) -> tuple[dict[Parts, list[int]], dict[Parts, list[int]]]:
        """The rows under each whole path, and under each of its endings."""
        whole, endings = defaultdict(list), defaultdict(list)
        for row, path in enumerate(self._paths):
            whole[path].append(row)
            for start in range(1, len(path)):
                endings[path[start:]].append(row)
        return whole, endings

    @cached_property
    def _people(self) -> dict[tuple[str, int], list[int]]:
        """Person/Person_0001, Person_1 and Person/0001 are all (Person, 1)."""
        found = defaultdict(list)
        for row, path in enumerate(self._paths):
            if path and (match := NUMBERED.fullmatch(path[-1])):
                found[match[1] or "".join(path[-2:-1]), int(match[2])].append(row)
        return found


def _row_number(name: str, source: str) -> int:
    number = spelling(name)
    if not isinstance(number, Decimal) or not 0 <= number < 2**31 or number % 1:
        raise ValueError(
            f"{source} names {name!r}, and the embeddings have no names: pass them with --names, "
            "or use row numbers from 0"
        )
    return int(number)
