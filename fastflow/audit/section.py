"""The audit of one attribute on one data set."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from fastflow.audit import curves
from fastflow.audit.bootstrap import Bootstrap
from fastflow.audit.groups import Groups
from fastflow.audit.tally import Predictions
from fastflow.common.checks import check_limit, positive_integer
from fastflow.common.labels import match_labels
from fastflow.common.thresholds import COVERAGE, for_coverage

MAX_RESAMPLES = 20_000
MAX_RATES = 200_000_000  # groups × classes × resamples, which take 3 GB


@dataclass(frozen=True)
class Section:
    data: str
    attribute: str
    classes: list[str]
    positive: str | None
    summary: pd.DataFrame
    groups: pd.DataFrame
    curves: pd.DataFrame
    coverage: pd.DataFrame
    reliability: pd.DataFrame
    notes: list[str] = field(default_factory=list)
    thumbnails: list[dict[str, object]] = field(default_factory=list)


@dataclass(frozen=True)
class Auditor:
    """The options that all sections of a report share."""

    positive: str | Mapping[str, str] | None = None
    coverage: float = COVERAGE
    resamples: int = 1000
    seed: int = 0

    def __post_init__(self) -> None:
        positive_integer("resamples", self.resamples, MAX_RESAMPLES)
        if not 0 < self.coverage <= 1:
            raise ValueError(f"coverage must lie between 0 and 1, not {self.coverage!r}")

    def positive_class(self, attribute: str, classes: Sequence[str]) -> int | None:
        """None, with more than two classes, takes the worst of each against the rest."""
        name = self.positive.get(attribute) if isinstance(self.positive, Mapping) else self.positive
        if name is not None:
            return match_labels([str(name)], classes)[0]
        return 1 if len(classes) == 2 else None

    def section(
        self,
        data: str,
        attribute: str,
        classes: Sequence[str],
        systems: Mapping[str, Predictions],
        groups: Groups,
    ) -> Section:
        """The first system is the one under audit. A second is what it is compared with."""
        rates = len(groups.strata) * len(classes) * self.resamples
        check_limit("groups × classes × resamples", rates, MAX_RATES, "use fewer of them")
        first = next(iter(systems.values()))
        rate = self.coverage if first.accepted is None else float(first.accepted.mean())
        notes = []
        if first.accepted is None and first.score is not None:
            notes.append(
                f"No threshold applies, so coverage is for the surest {rate:.0%} of these images."
            )
        systems = {
            name: own
            if own.accepted is not None or own.score is None
            else replace(own, accepted=own.score > for_coverage(own.score, rate))
            for name, own in systems.items()
        }
        positive = self.positive_class(attribute, classes)
        return Section(
            data,
            attribute,
            list(classes),
            None if positive is None else classes[positive],
            *Bootstrap(systems, groups, positive, self.resamples, self.seed).tables(),
            *curves.acceptance(systems, groups, positive),
            curves.reliability(systems),
            notes,
        )


def named_sets(data: Any) -> dict[str, Any]:
    if isinstance(data, Mapping):
        sets = {str(name): own for name, own in data.items()}
    elif isinstance(data, list) and all(isinstance(own, str | os.PathLike) for own in data):
        # A report is handed on, so it shows a path's folders only to tell two files apart.
        names = [Path(path).name for path in data]
        sets = {n if names.count(n) == 1 else str(p): p for n, p in zip(names, data, strict=True)}
    else:
        sets = {Path(data).name if isinstance(data, str | os.PathLike) else "data": data}
    if not sets:
        raise ValueError("there is no data to evaluate")
    return sets
