"""Resampled metrics, for the variances and correlations that have no closed form."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress

import numpy as np

from fastflow.audit import tally
from fastflow.audit.formats import GAPS
from fastflow.audit.groups import Grouping, Groups
from fastflow.audit.tally import Predictions, Sums

# A larger stratum is split at random into this many bins, which are resampled. Their sums are
# independent and alike, as rows are, so that is still a bootstrap, at a cost that stops growing.
STRATUM_BINS = 1000
KEPT_BYTES = 100_000_000  # enough for 14 strata of one system


@dataclass(frozen=True)
class GroupMetrics:
    """One group. Entry 0 of each array is the estimate, and the others are resamples."""

    rows: np.ndarray
    scores: dict[str, Sums]  # by system
    rates: dict[str, Sums]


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
        self._kept: dict[int, dict[str, Sums]] = {}

    def measured(self, grouping: Grouping) -> list[GroupMetrics]:
        if grouping not in self._measured:
            self._measured[grouping] = [
                self._measure(strata) for _, strata in self.groups.members(grouping)
            ]
        return self._measured[grouping]

    def summary(self, grouping: Grouping) -> dict[str, Sums]:
        """For each system, the metrics of all rows, and how the groups differ."""
        (everyone,) = self.measured(())
        members, parity = (
            list(compress(self.measured(own), self.groups.judged(own)))
            for own in (grouping, self.groups.without_label(grouping))
        )
        found = {}
        for system in self.systems:
            own = found[system] = dict(everyone.scores[system])
            own |= tally.accuracy_spread(np.stack([m.scores[system]["accuracy"] for m in members]))
            for name, rate in GAPS.items():
                own[name] = tally.largest_gap(np.stack([m.rates[system][rate] for m in parity]))
        return found

    def _measure(self, strata: list[int]) -> GroupMetrics:
        totals: dict[str, Sums] = {system: {} for system in self.systems}
        for stratum in strata:
            for system, sums in self._sums(stratum).items():
                for term, part in sums.items():
                    totals[system][term] = totals[system].get(term, 0) + part
        rows = np.concatenate([self.groups.strata[stratum] for stratum in strata])
        scores, rates = {}, {}
        for system, sums in totals.items():
            own = scores[system] = tally.scores(sums)
            for metric, exact in self.systems[system].exact(rows).items():
                own[metric] = np.maximum(own[metric] - own[metric][0] + exact, 0)
            rates[system] = tally.class_rates(sums, self.positive)
        return GroupMetrics(rows, scores, rates)

    def _sums(self, stratum: int) -> dict[str, Sums]:
        """[resamples, width] for each system and term. Every grouping asks for them."""
        if stratum in self._kept:
            return self._kept[stratum]
        rows, bins, weights = self._resample(stratum)
        found = {
            system: {k: weights @ v for k, v in own.sums(rows, bins, weights.shape[1]).items()}
            for system, own in self.systems.items()
        }
        size = sum(part.nbytes for sums in found.values() for part in sums.values())
        if size * (len(self._kept) + 1) <= KEPT_BYTES:
            self._kept[stratum] = found
        return found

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
