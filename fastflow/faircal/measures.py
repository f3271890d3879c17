"""Accuracy, calibration and error rates of match probabilities, overall and by group."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastflow.common import metrics
from fastflow.common.thresholds import for_false_positives

MIXED = "(mixed)"  # pairs from two groups. They have a row, and no part in a spread.
RATES = {"0.1%": 0.001, "1%": 0.01}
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


def measure(
    probability: np.ndarray, same: np.ndarray, group: np.ndarray, names: Sequence[str]
) -> tuple[Row, list[Row], list[Row]]:
    """A summary, a row for each group, and each group's FPR against the global one."""
    everyone = Scores(probability, same)
    thresholds, along = everyone.thresholds(list(RATES.values())), everyone.thresholds(CURVE)
    summary, groups, curves = everyone.row(thresholds), [], []
    overall = everyone.errors(along)[0]
    for index in np.flatnonzero(np.bincount(group)).tolist():
        own = Scores(probability[rows := group == index], same[rows])
        row: Row = {"group": names[index]} | own.row(thresholds)
        for at in RATES:
            for name, count in ((f"fpr@{at}", row["impostors"]), (f"fnr@{at}", row["matches"])):
                low, high = np.clip(metrics.wilson(row[name], count), 0, 1)
                row |= {f"{name}_low": low, f"{name}_high": high}
        groups.append(row)
        points = zip(overall, own.errors(along)[0], strict=True)
        curves += [{"group": names[index], "global_fpr": x, "fpr": y} for x, y in points]
    for name in BY_GROUP:
        values = [row[name] for row in groups if row["group"] != MIXED and not np.isnan(row[name])]
        mean = np.mean(values) if values else np.nan
        gaps = np.abs(np.subtract(values, mean)) if len(values) > 1 else np.array([np.nan])
        spread = {"mean_deviation": gaps.mean(), "max_deviation": gaps.max()}
        spread = {"mean": mean, **spread, "std": np.sqrt(np.square(gaps).mean())}
        summary |= {f"{name}_{key}": value for key, value in spread.items()}
    return summary, groups, curves
