"""Finds images by name, however much of the path and the suffix each side has written."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from functools import cached_property

import numpy as np

from fastflow.common.labels import listed, spelling
from fastflow.inputs.locate import Endings, check_distinct, parts, plain_path

NUMBERED = re.compile(r"(?:(.+)_)?(\d+)")
ABSENT = -1  # the row of an image that has no embedding


class Names:
    """The names of the rows of embeddings. Where they have none, a row's number is its name."""

    def __init__(self, names: Sequence[str] | None, groups: Sequence[str] | None = None) -> None:
        self.names, self._groups = names, groups
        self._absent: list[str] = []

    def rows(self, wanted: Sequence[str], source: str) -> list[int]:
        """The row of each name. One of the two paths must end with the whole of the other."""
        if self.names is None:
            return [_row_number(name, source) for name in wanted]
        rows = self._single(wanted, list(map(self._index.find, wanted)), source)
        found = (None if row == ABSENT else self.names[row] for row in rows)
        check_distinct(wanted, found, source, "embedding")
        return rows

    def fits_any(self, cells: Sequence[str]) -> bool:
        return any(map(self._index.find, cells))

    def embedded(self, rows: np.ndarray, what: str, source: str) -> np.ndarray:
        """Which rows of a list have an embedding for each of their images."""
        kept = (rows != ABSENT).reshape(len(rows), -1).all(axis=1)
        if not kept.all():
            assert self.names is not None
            absent = self._absent
            message = (
                f"{source} names {len(absent):,} images that have no embedding: {listed(absent, 3)}"
            )
            if not kept.any():
                raise ValueError(f"{message}. The embeddings' names look like {self.names[0]!r}")
            left = f"{(~kept).sum():,} of its {len(kept):,} {what} are left out"
            warnings.warn(f"{message}. {left}", stacklevel=1)
        return kept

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
        self._absent = [*{name: 0 for name, rows in zip(wanted, found, strict=True) if not rows}]
        for name, rows in zip(wanted, found, strict=True):
            if len(rows) > 1:
                raise ValueError(
                    f"{source} names {name!r}, which fits {len(rows)} embeddings: "
                    f"{listed([self.names[row] for row in rows], 3)}"
                )
        return [rows[0] if rows else ABSENT for rows in found]

    @cached_property
    def _index(self) -> Endings:
        return Endings(self.names or [])

    @cached_property
    def _paths(self) -> list[tuple[str, ...]]:
        return list(map(parts, self.names or []))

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
