"""Accuracy, calibration and error rates of match probabilities, overall and by group."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastflow.audit.intervals import UNDEFINED, Interval, Rates, calibration, gap
from fastflow.common import metrics
from fastflow.common.thresholds import for_false_positives
from fastflow.faircal.uncertainty import People, spreads

MIXED = "(mixed)"  # pairs from two groups. They have a row, and no part in a spread.
RATES = {"0.1%": 0.001, "1%": 0.01}
NEAR_MISSES = 20
CURVE = np.concatenate([[0.0002, 0.0005], np.arange(1, 101) / 1000])
BY_GROUP = ("ks", "ece", "brier", *(f"{kind}@{at}" for at in RATES for kind in ("fpr", "fnr")))

Row = dict[str, Any]


class Scores:
    """The probabilities of some pairs."""

    def __init__(self, probability: np.ndarray, same: np.ndarray) -> None:
        self.probability, self.same = probability, same
        self.matches, self.impostors = np.sort(probability[same]), np.sort(probability[~same])

    def thresholds(self, rates: Any) -> np.ndarray:
        if not len(self.impostors):
            return np.full(len(rates), np.nan)
        return for_false_positives(self.impostors, rates)

    def errors(self, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The false-positive and false-negative rates at each threshold."""
        rejected, missed = (
            np.where(np.isnan(thresholds), np.nan, np.searchsorted(own, thresholds, side="right"))
            for own in (self.impostors, self.matches)
        )
        count = len(self.impostors)
        return metrics.ratio(count - rejected, count), metrics.ratio(missed, len(self.matches))

    def row(self, thresholds: np.ndarray) -> Row:
        count, confidence, right = metrics.distinct_bins(self.probability, self.same)
        row = {
            "pairs": len(self.same),
            "matches": len(self.matches),
            "impostors": len(self.impostors),
            "auroc": float(metrics.auroc(count, right)),
            "ks": float(metrics.ks(count, confidence, right)),
            "ece": metrics.ece(self.probability, self.same),
            "brier": np.square(self.probability - self.same).mean(),
        }
        for at, fpr, fnr in zip(RATES, *self.errors(thresholds), strict=True):
            row |= {f"fpr@{at}": fpr, f"fnr@{at}": fnr, f"tpr@{at}": 1 - fnr}
        return row

    def rates(self, thresholds: np.ndarray, people: People) -> dict[str, Rates]:
        found = {}
        for at, threshold in zip(RATES, thresholds, strict=True):
            accepted = self.probability > threshold
            high = _beyond(self.impostors[::-1], (accepted & ~self.same).sum())
            low = _beyond(self.matches, (~accepted & self.same).sum())
            found[f"fpr@{at}"] = people.rate(accepted, self.probability >= high, ~self.same)
            found[f"fnr@{at}"] = people.rate(~accepted, self.probability <= low, self.same)
        return found

    def bounds(self, row: Row, rates: Mapping[str, Rates], people: People) -> Row:
        """The ends of the intervals of `row`."""
        found = {name: own.interval() for name, own in rates.items()}
        for at in RATES:
            _, low, high = found[f"fnr@{at}"]
            found[f"tpr@{at}"] = Interval(row[f"tpr@{at}"], 1 - high, 1 - low)
        errors = self.probability - self.same
        inflation = people.inflation(errors - errors.mean())
        found |= calibration(self.probability, self.same, row["ece"], row["ks"], inflation)
        found["brier"] = people.mean(row["brier"], (errors**2 - row["brier"]) / len(errors))
        found["auroc"] = UNDEFINED
        if not np.isnan(row["auroc"]):
            _, low, high = people.mean(1 - row["auroc"], self._placements(row["auroc"]))
            found["auroc"] = Interval(row["auroc"], 1 - high, 1 - low)
        return _ends(row, found)

    def _placements(self, auroc: float) -> np.ndarray:
        """What each pair adds to the error of AUROC, as in DeLong's variance."""
        found = np.empty(len(self.same))
        for own, others, rows, mean, sign in (
            (self.matches, self.impostors, self.same, auroc, 1),
            (self.impostors, self.matches, ~self.same, 1 - auroc, -1),
        ):
            below = others.searchsorted(own, "left") + others.searchsorted(own, "right")
            order = np.flatnonzero(rows)[self.probability[rows].argsort()]
            found[order] = sign * (below / (2 * len(others)) - mean) / len(own)
        return found


def _beyond(worst_first: np.ndarray, errors: int) -> float:
    """The score that takes in the errors, half as many again, and a few more."""
    count = len(worst_first)
    return worst_first[min(errors + errors // 2 + NEAR_MISSES, count // 2)] if count else np.nan


def _ends(row: Row, found: Mapping[str, Interval]) -> Row:
    """What `row` has no value for has no interval."""
    each = (own._replace(value=row[name]).columns(name) for name, own in found.items())
    return {key: float(value) for own in each for key, value in own.items()}


def measure(
    probability: np.ndarray,
    same: np.ndarray,
    group: np.ndarray,
    names: Sequence[str],
    people: Mapping[int | None, People] | None = None,
) -> tuple[Row, list[Row], list[Row]]:
    """A summary, a row for each group, and each group's FPR against the global one.

    With the `people` of each group, and under None of all pairs, the first two have intervals.
    """
    everyone = Scores(probability, same)
    thresholds, along = everyone.thresholds(list(RATES.values())), everyone.thresholds(CURVE)
    summary, groups, curves = everyone.row(thresholds), [], []
    if people:
        summary |= everyone.bounds(summary, everyone.rates(thresholds, people[None]), people[None])
    overall, rates = everyone.errors(along)[0], {}
    for index in np.flatnonzero(np.bincount(group)).tolist():
        own = Scores(probability[rows := group == index], same[rows])
        row: Row = {"group": names[index]} | own.row(thresholds)
        if people:
            rates[names[index]] = own.rates(thresholds, people[index])
            row |= own.bounds(row, rates[names[index]], people[index])
        groups.append(row)
        points = zip(overall, own.errors(along)[0], strict=True)
        curves += [{"group": names[index], "global_fpr": x, "fpr": y} for x, y in points]
    for name in BY_GROUP:
        kept = [row for row in groups if row["group"] != MIXED and not np.isnan(row[name])]
        ends = ([row.get(name + end, np.nan) for row in kept] for end in ("", "_low", "_high"))
        each, counted = Interval(*map(np.array, ends)), None
        if people and "@" in name and kept:
            parts = [rates[row["group"]][name] for row in kept]
            counted = Rates(*np.array([(own.hits, own.count) for own in parts]).T)
        found = spreads(each, counted)
        if "@" in name:
            found["gap"] = gap(counted[:, None]) if counted else UNDEFINED
            found["gap"] = found["gap"]._replace(value=np.ptp(each.value) if kept[1:] else np.nan)
        for key, spread in found.items():
            columns = spread.columns(f"{name}_{key}") if people else {f"{name}_{key}": spread.value}
            summary |= {column: float(value) for column, value in columns.items()}
    return summary, groups, curves
