"""Every metric, for every group, with 95% bootstrap intervals."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fastflow.audit import tally
from fastflow.audit.groups import Grouping, Groups, title
from fastflow.audit.tally import Predictions, Sums
from fastflow.common.metrics import wilson

# A larger stratum is split at random into this many bins, which are resampled. Their sums are
# independent and alike, as rows are, so that is still a bootstrap, at a cost that stops growing.
STRATUM_BINS = 1000


@dataclass(frozen=True)
class GroupMetrics:
    """One group. Entry 0 of each array is the estimate, and the others are resamples."""

    name: str
    count: int
    scores: dict[str, Sums]  # by system
    rates: dict[str, Sums]
    denominators: dict[str, dict[str, float]]  # of the metrics that are proportions


class Bootstrap:
    """Rows are resampled within strata, so no resample loses a group, and alike for all systems."""

    def __init__(
        self,
        systems: Mapping[str, Predictions],
        groups: Groups,
        positive: int | None,
        resamples: int,
        seed: int,
    ) -> None:
        self.systems, self.groups, self.positive = systems, groups, positive
        self.resamples, self.seed = resamples, seed
        self._measured: dict[Grouping, list[GroupMetrics]] = {}

    def measured(self, grouping: Grouping) -> list[GroupMetrics]:
        if grouping not in self._measured:
            self._measured[grouping] = [self._measure(*m) for m in self.groups.members(grouping)]
        return self._measured[grouping]

    def summary(self, grouping: Grouping) -> dict[str, Sums]:
        """For each system, the metrics of all rows, and how the groups differ."""
        (everyone,), members = self.measured(()), self.measured(grouping)
        parity = self.measured(self.groups.without_label(grouping))
        found = {}
        for system in self.systems:
            own = found[system] = dict(everyone.scores[system])
            own |= tally.accuracy_spread(np.stack([m.scores[system]["accuracy"] for m in members]))
            for name, rate in (("parity", "selection_rate"), ("eod", "true_positive_rate")):
                own[name] = tally.largest_gap(np.stack([m.rates[system][rate] for m in parity]))
        return found

    def tables(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """A row for each grouping and system, and a row for each group and system."""
        summary, groups = [], []
        (everyone,) = self.measured(())
        for grouping in self.groups.groupings:
            key = {"grouping": title(grouping)}
            rows = _rows(self.summary(grouping), everyone.denominators)
            summary += [key | {"images": everyone.count} | row for row in rows]
            for member in self.measured(grouping):
                rows = _rows(member.scores, member.denominators)
                groups += [key | {"group": member.name, "images": member.count} | r for r in rows]
        return pd.DataFrame(summary), pd.DataFrame(groups)

    def _measure(self, name: str, strata: list[int]) -> GroupMetrics:
        totals: dict[str, Sums] = {system: {} for system in self.systems}
        for stratum in strata:
            rows, bins, weights = self._resample(stratum)
            for system, predictions in self.systems.items():
                for term, part in predictions.sums(rows, bins, weights.shape[1]).items():
                    totals[system][term] = totals[system].get(term, 0) + weights @ part
        rows = np.concatenate([self.groups.strata[stratum] for stratum in strata])
        scores, rates, denominators = {}, {}, {}
        for system, sums in totals.items():
            own = scores[system] = tally.scores(sums)
            for metric, exact in self.systems[system].exact(rows).items():
                own[metric] = np.maximum(own[metric] - own[metric][0] + exact, 0)
            rates[system] = tally.class_rates(sums, self.positive)
            shares = ("coverage", "unfamiliar", "doubtful", "set_coverage", "selection_rate")
            counts = dict.fromkeys(("accuracy", *shares), float(len(rows)))
            if "accepted" in sums:
                counts["accepted_accuracy"] = sums["accepted"][0, 0]
            if self.positive is not None:
                own |= {metric: rate[:, 0] for metric, rate in rates[system].items()}
                counts["true_positive_rate"] = sums["true"][0, self.positive]
            denominators[system] = counts
        return GroupMetrics(name, len(rows), scores, rates, denominators)

    def _resample(self, stratum: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A stratum's rows, their bins, and how often each resample takes each bin."""
        generator = np.random.default_rng([self.seed, stratum])
        rows = self.groups.strata[stratum]
        size = min(len(rows), STRATUM_BINS)
        picks = generator.integers(size, size=(self.resamples + 1, size))
        picks[0] = np.arange(size)
        picks += size * np.arange(len(picks))[:, None]
        weights = np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape)
        return rows, generator.permutation(len(rows)) % size, weights.astype(float)


def interval(values: np.ndarray) -> tuple[float, float, float]:
    """The estimate and its percentile interval. Resamples where it is undefined do not count."""
    resampled = values[1:][~np.isnan(values[1:])]
    if np.isnan(values[0]) or not len(resampled):
        return float(values[0]), np.nan, np.nan
    low, high = np.quantile(resampled, [0.025, 0.975])
    # Noise alone opens gaps, so a gap's resamples can all lie above its estimate.
    return float(values[0]), float(min(low, values[0])), float(max(high, values[0]))


def _rows(
    scores: dict[str, Sums], denominators: dict[str, dict[str, float]]
) -> list[dict[str, Any]]:
    """One row for each system, and one for the first minus the second."""
    if len(scores) == 2:
        (a, first), (b, second) = scores.items()
        scores = scores | {f"{a} - {b}": {m: first[m] - second[m] for m in first if m in second}}
    rows = []
    for system, own in scores.items():
        row: dict[str, Any] = {"system": system}
        for metric, values in own.items():
            estimate, low, high = interval(values)
            # Three right answers resample to three right answers, but prove little.
            if count := denominators.get(system, {}).get(metric):
                bounds = wilson(np.array(estimate), np.array(count))
                low, high = max(0, min(low, float(bounds[0]))), min(1, max(high, float(bounds[1])))
            row |= {metric: estimate, f"{metric}_low": low, f"{metric}_high": high}
        rows.append(row)
    return rows
