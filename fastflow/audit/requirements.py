"""Requirements such as "opportunity gap at most 10 points", and whether the data shows them met."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from fastflow.audit.formats import GAPS, NOT_SHARES, OF_GROUPS, TITLES
from fastflow.audit.groups import EVERYONE, Groups, title
from fastflow.common.labels import listed

PASS, FAIL, UNSURE = "pass", "fail", "too little data"
MOST_SET_APART = 0.05  # of the images, in groups that are too small to judge
COLUMNS = ["requirement", "system", "grouping", "metric", "value", "low", "high", "verdict"]
FORM = re.compile(
    r"(?P<metric>.+?)\s*(?P<side><=|>=|≤|≥|at most|at least)\s*(?P<limit>\d+\.?\d*|\.\d+)"
    r"\s*(?P<unit>%|points?)?(\s+by\s+(?P<grouping>.+))?",
    re.IGNORECASE,
)
NAMES = {title.lower(): metric for metric, title in TITLES.items()} | {m: m for m in TITLES}


@dataclass(frozen=True)
class Requirement:
    text: str
    metric: str
    at_most: bool
    limit: float
    grouping: str | None

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        if not isinstance(text, str) or not (found := FORM.fullmatch(text.strip())):
            raise ValueError(
                f"cannot read the requirement {text!r}: write it as 'opportunity gap at most 10 "
                "points' or 'accuracy >= 0.9'"
            )
        if not (metric := NAMES.get(" ".join(found["metric"].lower().split()))):
            raise ValueError(f"{text!r} names no metric: there are {listed(list(TITLES), 30)}")
        limit = float(found["limit"]) / (100 if found["unit"] else 1)
        if metric in NOT_SHARES and found["unit"]:
            raise ValueError(f"{text!r}: {TITLES[metric]} is not a percentage")
        # "At most 1" would always pass, and was meant as one point.
        if metric not in NOT_SHARES and (limit > 1 or (limit == 1 and not found["unit"])):
            raise ValueError(f"{text!r}: give a share below 1, or up to 100 with '%' or 'points'")
        if found["grouping"] and metric not in OF_GROUPS:
            raise ValueError(f"{text!r}: {TITLES[metric]} is of all images, so it takes no 'by'")
        at_most = found["side"].lower() in ("<=", "≤", "at most")
        return cls(text.strip(), metric, at_most, limit, found["grouping"])

    def groupings(self, groups: Groups) -> list[str]:
        """Those that it applies to."""
        if self.metric not in OF_GROUPS:
            return [title(groups.finest)]
        own = groups.groupings
        if self.metric in GAPS:  # which leave the labels out, so two groupings may be one
            own = [
                g
                for g in own
                if (rest := groups.without_label(g)) == g or (rest and rest not in own)
            ]
        usable = [title(grouping) for grouping in own if grouping]
        if not usable:
            raise ValueError(f"{self.text!r} needs groups other than the labels themselves")
        if self.grouping is None:
            return usable
        if self.grouping not in usable:
            raise ValueError(f"{self.text!r} names no grouping: there are {listed(usable)}")
        return [self.grouping]

    def verdict(self, low: float, high: float) -> str:
        """The whole interval must be on one side. One that is undefined is on neither."""
        if (high <= self.limit) if self.at_most else (low >= self.limit):
            return PASS
        return FAIL if ((low > self.limit) if self.at_most else (high < self.limit)) else UNSURE


def parse(require: str | Iterable[str]) -> list[Requirement]:
    return [*map(Requirement.parse, [require] if isinstance(require, str) else require)]


def check(
    requirements: Sequence[Requirement],
    summary: pd.DataFrame,
    by_group: pd.DataFrame,
    shortfalls: pd.DataFrame,
    groups: Groups,
) -> pd.DataFrame:
    """A row for each requirement, system in `summary`, and grouping."""
    rows = []
    for own in requirements:
        if own.metric not in summary:
            raise ValueError(f"{own.text!r} cannot be checked: this report has no {own.metric}")
        grouped = own.metric in OF_GROUPS
        for _, row in summary[summary["grouping"].isin(own.groupings(groups))].iterrows():
            value, low, high = (row[own.metric + end] for end in ("", "_low", "_high"))
            verdict, system = own.verdict(low, high), row["system"]
            if grouped and verdict == PASS:
                tests, rates = (
                    table[(table["system"] == system) & (table["grouping"] == row["grouping"])]
                    for table in (shortfalls, by_group)
                )
                # One group has no gap. One that is set apart may be plainly worse off.
                if tests.empty or (tests["small"] & tests["worse"]).any() or _unjudged(own, rates):
                    verdict = UNSURE
            grouping = row["grouping"] if grouped else EVERYONE
            rows.append([own.text, system, grouping, own.metric, value, low, high, verdict])
    return pd.DataFrame(rows, columns=COLUMNS)


def _unjudged(requirement: Requirement, rates: pd.DataFrame) -> bool:
    """Whether the groups that its metric leaves out matter too much for it to pass."""
    small, rate = rates["small"], GAPS.get(requirement.metric, "accuracy")
    if rates["images"][small].sum() > MOST_SET_APART * rates["images"].sum():
        return True
    if rate not in rates:  # with several classes and no positive one
        return False
    judged, apart = rates[rate][~small], rates[small]
    outside = (apart[f"{rate}_high"] < judged.min()) | (apart[f"{rate}_low"] > judged.max())
    return bool(judged.isna().any() or outside.any())


def overall(verdicts: Iterable[str]) -> str | None:
    """The worst of them."""
    return next(filter(set(verdicts).__contains__, (FAIL, UNSURE, PASS)), None)
