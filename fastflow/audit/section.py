"""The audit of one attribute on one data set."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from fastflow.audit import curves, requirements
from fastflow.audit.bootstrap import Bootstrap
from fastflow.audit.groups import MIN_IMAGES, Bands, Groups, check_bands
from fastflow.audit.provenance import digest
from fastflow.audit.shortfalls import shortfalls
from fastflow.audit.tables import Pair, Tables
from fastflow.audit.tally import Predictions
from fastflow.common.checks import check_limit, positive_integer
from fastflow.common.labels import match_labels, spelling
from fastflow.common.thresholds import COVERAGE, for_coverage

MAX_RESAMPLES = 20_000
MAX_RATES = 200_000_000  # groups × classes × resamples, which take 3 GB
HEAD = ("head", "classifier")


@dataclass(frozen=True)
class Evidence:
    """Some systems' answers on the labelled rows of one data set, for one attribute."""

    data: str
    attribute: str
    classes: Sequence[str]
    systems: Mapping[str, Predictions]
    groups: Groups
    notes: list[str] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)  # by what each is of
    thumbnails: list[dict[str, object]] = field(default_factory=list)
    files: list[str] | None = None  # of a table that was joined to no other


@dataclass(frozen=True)
class Section:
    data: str
    attribute: str
    classes: list[str]
    positive: str | None
    systems: list[str]
    audited: list[str]  # the systems that findings are about
    pairs: list[Pair]
    min_images: int
    summary: pd.DataFrame
    groups: pd.DataFrame
    by_class: pd.DataFrame
    shortfalls: pd.DataFrame
    requirements: pd.DataFrame
    curves: pd.DataFrame
    coverage: pd.DataFrame
    reliability: pd.DataFrame
    notes: list[str]
    digests: dict[str, str]
    thumbnails: list[dict[str, object]]

    @property
    def groupings(self) -> list[str]:
        """Each column alone, and then their intersection, which is first in the tables."""
        finest, *columns = self.summary["grouping"].unique()
        return [*columns, finest]

    def rows(self, table: pd.DataFrame, system: str, grouping: str | None = None) -> pd.DataFrame:
        """By default, in the finest grouping."""
        grouping = self.groupings[-1] if grouping is None else grouping
        return table[(table["system"] == system) & (table["grouping"] == grouping)]


@dataclass(frozen=True)
class Auditor:
    """The options that all sections of a report share."""

    positive: str | Mapping[str, str] | None = None
    coverage: float = COVERAGE
    resamples: int = 1000
    bands: Bands | None = None
    min_images: int = MIN_IMAGES
    require: str | Sequence[str] = ()
    seed: int = 0

    def __post_init__(self) -> None:
        positive_integer("resamples", self.resamples, MAX_RESAMPLES)
        positive_integer("min_images", self.min_images)
        if not 0 < self.coverage <= 1:
            raise ValueError(f"coverage must lie between 0 and 1, not {self.coverage!r}")
        requirements.parse(self.require)

    def positive_class(self, attribute: str, classes: Sequence[str]) -> int | None:
        """None, with more than two classes, takes the worst of each against the rest."""
        name = self.positive.get(attribute) if isinstance(self.positive, Mapping) else self.positive
        if name is not None:
            return match_labels([str(name)], classes)[0]
        return 1 if len(classes) == 2 else None

    def check_columns(self, columns: Collection[str]) -> None:
        if self.bands is not None:
            check_bands(self.bands, columns)

    def groups(self, columns: Mapping[str, Sequence[str]], count: int, label: str) -> Groups:
        predicted = next((key for key in columns if spelling(key) == spelling(label)), label)
        return Groups(columns, count, predicted, self.bands, self.min_images)

    def section(self, evidence: Evidence, side_by_side: bool = False) -> Section:
        """Audit the first system, and compare it with the others.

        `side_by_side` audits all, and compares the others with the first. Requirements are then
        for those others.
        """
        classes, groups = list(evidence.classes), evidence.groups
        rates = len(groups.strata) * len(classes) * self.resamples
        check_limit("groups × classes × resamples", rates, MAX_RATES, "use fewer of them")
        systems, notes = self._accepting(evidence.systems)
        first, *others = systems
        audited = list(systems) if side_by_side else [first]
        pairs = [(other, first) if side_by_side else (first, other) for other in others]
        positive = self.positive_class(evidence.attribute, classes)
        tables = Tables(Bootstrap(systems, groups, positive, self.resamples, self.seed), pairs)
        summary, by_group = tables.summary(), tables.by_group()
        tests = shortfalls({name: tables.counts[name] for name in audited}, groups, classes)
        bound = summary[summary["system"].isin(others if side_by_side else audited)]
        required = requirements.parse(self.require)
        labels = digest(classes, systems[first].truth, by_group["name"].unique(), groups.stratum)
        return Section(
            evidence.data,
            evidence.attribute,
            classes,
            None if positive is None else classes[positive],
            list(systems),
            audited,
            pairs,
            self.min_images,
            summary,
            by_group,
            tables.by_class(classes),
            tests,
            requirements.check(required, bound, by_group, tests, groups),
            *curves.acceptance(systems, groups, positive),
            curves.reliability(systems),
            notes + evidence.notes,
            evidence.digests | {f"Labels of {evidence.attribute} in {evidence.data}": labels},
            evidence.thumbnails,
        )

    def _accepting(
        self, systems: Mapping[str, Predictions]
    ) -> tuple[dict[str, Predictions], list[str]]:
        """A system with no threshold accepts the share that one with a threshold does."""
        rates = [float(s.accepted.mean()) for s in systems.values() if s.accepted is not None]
        rate, notes = rates[0] if rates else self.coverage, []
        if not rates and any(own.score is not None for own in systems.values()):
            notes.append(
                f"No threshold applies, so coverage is for the surest {rate:.0%} of these images."
            )
        return {
            name: own
            if own.accepted is not None or own.score is None
            else replace(own, accepted=own.score > for_coverage(own.score, rate))
            for name, own in systems.items()
        }, notes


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
