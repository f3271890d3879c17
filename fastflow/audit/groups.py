"""Rows sorted into groups, and into the intersections of groups."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fastflow.common.arrays import as_array
from fastflow.common.checks import check_limit
from fastflow.common.labels import find_classes, match_labels

MISSING = "(missing)"
EVERYONE = "all"
MAX_GROUPS = 500

Grouping = tuple[str, ...]  # column names; none is all rows as one group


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


class Groups:
    """A stratum is a set of rows that agree in every column. Every group is a union of strata."""

    def __init__(self, columns: Mapping[str, Sequence[str]], count: int, predicted: str) -> None:
        """`predicted` names the column of labels, which parity and EOD do not group by."""
        self.predicted, self.values = predicted, {}
        self.stratum = np.zeros(count, int)
        codes = {}
        for name, cells in columns.items():
            codes[name], self.values[name] = code_groups(cells)
            joint = self.stratum * len(self.values[name]) + codes[name]
            self.stratum, _ = pd.factorize(joint, sort=True)
        what = f"the number of groups of {title(list(columns))}"
        advice = "use fewer columns, or put numbers into ranges"
        check_limit(what, self.stratum.max() + 1, MAX_GROUPS, advice)
        order = np.argsort(self.stratum, kind="stable")
        self.strata = np.split(order, np.bincount(self.stratum).cumsum()[:-1])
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

    def without_label(self, grouping: Grouping) -> Grouping:
        return tuple(name for name in grouping if name != self.predicted)

    def members(self, grouping: Grouping) -> list[tuple[str, list[int]]]:
        """Each group's name and strata."""
        found: dict[tuple[int, ...], list[int]] = {}
        for stratum in range(len(self.strata)):
            found.setdefault(tuple(self._codes[c][stratum] for c in grouping), []).append(stratum)
        return [
            (title([self.values[c][i] for c, i in zip(grouping, key, strict=True)]), found[key])
            for key in sorted(found)
        ]


def title(parts: Sequence[str]) -> str:
    return " × ".join(parts) or EVERYONE
