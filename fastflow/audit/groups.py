"""Rows sorted into groups, and into the intersections of groups."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from fastflow.common.arrays import as_array
from fastflow.common.checks import check_limit
from fastflow.common.labels import find_classes, match_labels

MISSING = "(missing)"
NO_NUMBER = ("", "na", "n/a", "nan", MISSING)
EVERYONE = "all"
MAX_GROUPS = 500
MIN_IMAGES = 30  # with fewer, a group's accuracy is uncertain by 15 points or more

Grouping = tuple[str, ...]  # column names; none is all rows as one group
Bands = Mapping[str, Sequence[float]]  # where to cut each numeric column


def code_groups(groups: Any) -> tuple[np.ndarray, list[str]]:
    """Indices in the shape of `groups`, and the names. Empty values are the last group."""
    given = np.array(groups, object) if isinstance(groups, list | tuple) else as_array(groups)
    codes, values = pd.factorize(given.ravel())  # None and NaN get −1
    texts = ["", *("" if value == MISSING else str(value).strip() for value in values)]
    counts: Counter[str] = Counter()
    for text, count in zip(texts, np.bincount(codes + 1, minlength=1).tolist(), strict=True):
        counts[text] += count
    names = find_classes(counts)
    indices = np.array(match_labels(texts, names), np.int32) % (len(names) + 1)
    return indices[codes + 1].reshape(given.shape), [*names, MISSING] if counts[""] else names


def check_bands(bands: Bands, columns: Collection[str]) -> None:
    if not isinstance(bands, Mapping):
        raise TypeError('bands= gives the edges for each column, such as {"age": [18, 40, 65]}')
    for name, given in bands.items():
        if name not in columns:
            raise ValueError(f"bands= (--bands) names {name!r}, which is not among the groups")
        edges = np.asarray(given)
        numbers = edges.ndim == 1 and len(edges) and edges.dtype.kind in "iuf"
        if not (numbers and np.isfinite(edges).all() and (edges[1:] > edges[:-1]).all()):
            raise ValueError(f"the bands of {name!r} must be rising numbers, not {given!r}")


def code_bands(name: str, cells: Any, edges: Sequence[float]) -> tuple[np.ndarray, list[str]]:
    """As `code_groups`. A band holds its lower edge."""
    codes, distinct = pd.factorize(np.array(cells, object), use_na_sentinel=False)
    texts = pd.Series(distinct).fillna("").astype(str).str.strip()
    values = pd.to_numeric(texts.str.replace(r",(?=\d{1,2}$)", ".", regex=True), errors="coerce")
    if len(wrong := texts[values.isna() & ~texts.str.lower().isin(NO_NUMBER)]):
        raise ValueError(f"{name!r} cannot be cut into bands: {wrong.iloc[0]!r} is not a number")
    shown = [f"{edge:.10g}" for edge in edges]
    between = (f"{low} to under {high}" for low, high in pairwise(shown))
    names = [f"under {shown[0]}", *between, f"{shown[-1]} and over", MISSING]
    bands = np.where(values.isna(), len(names) - 1, np.searchsorted(edges, values, side="right"))
    return bands[codes], names


class Groups:
    """A stratum is a set of rows that agree in every column. Every group is a union of strata."""

    def __init__(
        self,
        columns: Mapping[str, Sequence[str]],
        count: int,
        predicted: str,
        bands: Bands | None = None,
        min_images: int = 1,
    ) -> None:
        """`predicted` names the column of labels, which parity and EOD do not group by."""
        self.predicted, self.min_images, self.values = predicted, min_images, {}
        self.stratum = np.zeros(count, int)
        codes = {}
        for name, cells in columns.items():
            codes[name], self.values[name] = (
                code_bands(name, cells, bands[name])
                if bands and name in bands
                else code_groups(cells)
            )
            joint = self.stratum * len(self.values[name]) + codes[name]
            self.stratum, _ = pd.factorize(joint, sort=True)
        what = f"the number of groups of {title(list(columns))}"
        advice = "use fewer columns, or cut numbers into bands with bands= (--bands)"
        check_limit(what, self.stratum.max() + 1, MAX_GROUPS, advice)
        order = np.argsort(self.stratum, kind="stable")
        self.strata = np.split(order, np.bincount(self.stratum).cumsum()[:-1])
        self._members: dict[Grouping, list[tuple[str, list[int]]]] = {}
        self._codes = {
            name: [code[rows[0]] for rows in self.strata] for name, code in codes.items()
        }

    @property
    def finest(self) -> Grouping:
        return tuple(self.values)

    @property
    def groupings(self) -> list[Grouping]:
        """The intersection of all columns, then each alone."""
        return list(dict.fromkeys([self.finest, *((name,) for name in self.values)]))

    @property
    def across_classes(self) -> list[Grouping]:
        """All rows, and then the groupings in which a group can hold several classes."""
        return list(dict.fromkeys([(), *map(self.without_label, self.groupings)]))

    def total(self, grouping: Grouping, by_stratum: np.ndarray) -> np.ndarray:
        """[groups, ...] sums of [strata, ...]."""
        return np.stack([by_stratum[own].sum(axis=0) for _, own in self.members(grouping)])

    def sizes(self, grouping: Grouping) -> np.ndarray:
        return self.total(grouping, np.array([len(rows) for rows in self.strata]))

    def judged(self, grouping: Grouping) -> np.ndarray:
        """The groups that are large enough for gaps and spreads: all, unless two are."""
        large = self.sizes(grouping) >= self.min_images
        return large | (large.sum() < 2)

    def describe(self, grouping: Grouping) -> dict[str, Any]:
        """The columns that say which group a row of a table is about."""
        members = self.members(grouping)
        names = [
            " and ".join(f"{c} = {self.values[c][self._codes[c][own[0]]]}" for c in grouping)
            for _, own in members
        ]
        return {
            "grouping": title(grouping),
            "group": [group for group, _ in members],
            "name": [name or EVERYONE for name in names],
            "images": self.sizes(grouping),
            "small": ~self.judged(grouping),
        }

    def without_label(self, grouping: Grouping) -> Grouping:
        return tuple(name for name in grouping if name != self.predicted)

    def members(self, grouping: Grouping) -> list[tuple[str, list[int]]]:
        """Each group's name and strata."""
        if grouping not in self._members:
            self._members[grouping] = self._find_members(grouping)
        return self._members[grouping]

    def _find_members(self, grouping: Grouping) -> list[tuple[str, list[int]]]:
        found: dict[tuple[int, ...], list[int]] = {}
        for stratum in range(len(self.strata)):
            found.setdefault(tuple(self._codes[c][stratum] for c in grouping), []).append(stratum)
        return [
            (title([self.values[c][i] for c, i in zip(grouping, key, strict=True)]), found[key])
            for key in sorted(found)
        ]


def title(parts: Sequence[str]) -> str:
    return " × ".join(parts) or EVERYONE
