"""Rows sorted into groups, and into the intersections of groups."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from fastflow.common.labels import find_classes, match_labels

MISSING = "(missing)"
EVERYONE = "all"
MAX_GROUPS = 500

Grouping = tuple[str, ...]  # column names; none is all rows as one group


class Groups:
    """A stratum is a set of rows that agree in every column. Every group is a union of strata."""

    def __init__(self, columns: Mapping[str, Sequence[str]], count: int, predicted: str) -> None:
        """`predicted` names the column of labels, which parity and EOD do not group by."""
        self.predicted, self.values = predicted, {}
        self.stratum = np.zeros(count, int)
        codes = {}
        for name, cells in columns.items():
            values = find_classes(cells)
            codes[name] = np.array(match_labels(cells, values)) % (len(values) + 1)
            self.values[name] = [*values, MISSING]
            self.stratum = pd.factorize(self.stratum * (len(values) + 1) + codes[name], sort=True)[
                0
            ]
        if self.stratum.max() >= MAX_GROUPS:
            raise ValueError(
                f"{' × '.join(columns)} makes {self.stratum.max() + 1} groups, and a report takes "
                f"{MAX_GROUPS}: use fewer columns, or put numbers into ranges"
            )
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
