"""What happens as more images are rejected, and how confidence compares with accuracy."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fastflow.audit import tally
from fastflow.audit.groups import Grouping, Groups
from fastflow.audit.tally import Predictions, Sums
from fastflow.common.metrics import ECE_BINS, ratio, width_bins
from fastflow.common.thresholds import for_coverage

RATES = np.arange(50, 101, 2) / 100


def acceptance(
    systems: Mapping[str, Predictions], groups: Groups, positive: int | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Accuracy, STD and EOD at each acceptance rate, and each group's coverage there."""
    curves, coverage = [pd.DataFrame()], [pd.DataFrame()]
    for system, predictions in systems.items():
        if predictions.score is None:
            continue
        strata = _accepted_sums(predictions, predictions.score, groups)

        def by_group(grouping: Grouping, strata: Sums = strata) -> Sums:
            judged = groups.judged(grouping)
            return {name: groups.total(grouping, own)[judged] for name, own in strata.items()}

        finest = by_group(groups.finest)
        accepted = groups.total(groups.finest, strata["true"]).sum(axis=2)
        rates = tally.class_rates(by_group(groups.without_label(groups.finest)), positive)
        key = {"system": system, "rate": accepted.sum(axis=0) / len(predictions.truth)}
        values = {
            "accuracy": tally.scores(by_group(()))["accuracy"][0],
            "std": tally.accuracy_spread(tally.scores(finest)["accuracy"])["std"],
            "eod": tally.largest_gap(rates["true_positive_rate"]),
        }
        curves.append(pd.DataFrame(key | values))
        for (name, _), counts in zip(groups.members(groups.finest), accepted, strict=True):
            coverage.append(pd.DataFrame(key | {"group": name, "coverage": counts / counts[-1]}))
    return pd.concat(curves).drop_duplicates(), pd.concat(coverage).drop_duplicates()


def _accepted_sums(predictions: Predictions, score: np.ndarray, groups: Groups) -> Sums:
    """[strata, rates, classes]."""
    limits = for_coverage(score, RATES)
    first = np.searchsorted(-limits, -score, side="right")  # the lowest rate that accepts a row
    strata = len(groups.strata)
    keys = groups.stratum * len(RATES) + first
    sums = predictions.sums(np.arange(len(score)), keys, strata * len(RATES), only_counts=True)
    return {k: v.reshape(strata, len(RATES), -1).cumsum(axis=1) for k, v in sums.items()}


def reliability(systems: Mapping[str, Predictions]) -> pd.DataFrame:
    """Mean confidence and accuracy in each of ECE's bins that has images."""
    frames = [pd.DataFrame()]
    for system, predictions in systems.items():
        if (confidence := predictions.confidence) is not None:
            bins = width_bins(confidence)
            count, sure, right = (
                np.bincount(bins, values, ECE_BINS)
                for values in (None, confidence, predictions.right)
            )
            values = {"confidence": ratio(sure, count), "accuracy": ratio(right, count)}
            frames.append(pd.DataFrame({"system": system, "images": count, **values})[count > 0])
    return pd.concat(frames)
