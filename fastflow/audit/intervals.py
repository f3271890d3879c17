"""95% intervals in closed form: of rates, of how groups' rates differ, and of mean scores.

An extreme over groups needs care at one end only. The lowest true rate is that of one fixed group,
so the least of the plain lower bounds holds for it. Any group may come last by luck, so the upper
bound must hold for all groups at once. Gaps are bounded likewise, over pairs of groups.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fastflow.common.metrics import ECE_BINS, ratio, width_bins

TAIL = 0.025  # the chance of missing the truth on each side
Z = float(special.ndtri(1 - TAIL))
NEARLY_NORMAL = 1e4  # from here on, the root of a noncentral χ² is normal with variance 1


class Interval(NamedTuple):
    """Numbers, or arrays of one shape."""

    value: Any
    low: Any
    high: Any

    def columns(self, name: str) -> dict[str, Any]:
        low, high = np.minimum(self.low, self.value), np.maximum(self.high, self.value)
        return {name: self.value, f"{name}_low": low, f"{name}_high": high}

    def at(self, index: Any) -> "Interval":
        return Interval(*(part[index] for part in self))


UNDEFINED = Interval(np.nan, np.nan, np.nan)


def tail_among(count: int) -> float:
    """For the end that luck can reach in `count` ways.

    It takes both tails' share, as the other end cannot miss when many groups tie.
    """
    return min(TAIL, 2 * TAIL / max(count, 1))


@dataclass(frozen=True)
class Rates:
    """Proportions. Counts need not be whole, so they may be effective sample sizes."""

    hits: np.ndarray
    count: np.ndarray

    def __getitem__(self, index: Any) -> "Rates":
        return Rates(self.hits[index], self.count[index])

    @property
    def value(self) -> np.ndarray:
        return ratio(self.hits, self.count)

    def interval(self, tail: float = TAIL) -> Interval:
        """Clopper and Pearson's, which covers at least as often as it says at any size."""
        hits, misses = self.hits, self.count - self.hits
        low = np.where(hits > 0, special.betaincinv(hits, misses + 1, tail), 0)
        high = np.where(misses > 0, special.betaincinv(hits + 1, misses, 1 - tail), 1)
        return Interval(self.value, *(np.where(self.count > 0, x, np.nan) for x in (low, high)))


@dataclass(frozen=True)
class Changes:
    """One system's rates less another's on the same rows, from the rows where they disagree."""

    wins: np.ndarray
    losses: np.ndarray
    count: np.ndarray

    def __getitem__(self, index: Any) -> "Changes":
        return Changes(self.wins[index], self.losses[index], self.count[index])

    def interval(self) -> Interval:
        """Bonett and Price's: a Wald interval after one more win and one more loss."""
        count = np.where(self.count > 0, self.count + 2, np.nan)
        centre = (self.wins - self.losses) / count
        half = Z * np.sqrt(((self.wins + self.losses + 2) / count - centre**2) / count)
        value = ratio(self.wins - self.losses, self.count)
        return Interval(value, np.maximum(centre - half, -1), np.minimum(centre + half, 1))


def difference(a: Interval, b: Interval, correlation: Any = 0) -> Interval:
    """Of a − b, with each variance recovered from the end of the interval that matters (MOVER)."""

    def reach(x: Any, y: Any) -> Any:
        return np.sqrt(np.maximum(x * x + y * y - 2 * correlation * x * y, 0))

    value = a.value - b.value
    low = value - reach(a.value - a.low, b.high - b.value)
    return Interval(value, low, value + reach(a.high - a.value, b.value - b.low))


def pairwise(a: Interval, b: Interval) -> Interval:
    """[a's groups, b's groups]."""
    return difference(a.at(np.s_[:, None]), b.at(np.s_[None]))


def extremes(rates: Rates) -> tuple[Interval, Interval]:
    """The lowest and the highest of the groups' true rates, whichever groups have them."""
    own, joint = rates.interval(), rates.interval(tail_among(len(rates.count)))
    lowest = Interval(own.value.min(), own.low.min(), joint.high.min())
    return lowest, Interval(own.value.max(), joint.low.max(), own.high.max())


def gap(rates: Rates, logarithms: bool = False) -> Interval:
    """The widest range over groups of [groups, classes] rates, of which two must be defined."""
    defined = (rates.count > 0).sum(axis=0)
    tail, found = tail_among(int((defined * (defined - 1)).sum())), []
    for column in np.flatnonzero(defined > 1):
        some = rates[rates.count[:, column] > 0, column]
        own, joint = some.interval(), some.interval(tail)
        if logarithms:
            own, joint = (Interval(*np.log(np.maximum(x, 1e-12))) for x in (own, joint))
        others = ~np.eye(defined[column], dtype=bool)
        low, high = pairwise(joint, joint).low.max(), pairwise(own, own).high[others].max()
        found.append((np.ptp(own.value), max(low, 0), high))
    return Interval(*np.max(found, axis=0)) if found else UNDEFINED


def lowest_over_highest(rates: Rates) -> Interval:
    value = ratio(rates.value.min(), rates.value.max())
    if len(rates.count) == 1:
        return Interval(value, value, value)
    _, low, high = gap(rates[:, None], logarithms=True)
    return Interval(value, np.exp(-high), np.exp(-low))


def average(rates: Rates) -> Interval:
    """Of the groups' rates, each counting once: a rate at its effective sample size."""
    mean, groups = rates.value.mean(), len(rates.count)
    count = groups**2 / (1 / rates.count).sum()
    if (variance := (rates.value * (1 - rates.value) / rates.count).sum() / groups**2) > 0:
        count = min(count, mean * (1 - mean) / variance)
    return Rates(np.array(mean * count), np.array(count)).interval()._replace(value=mean)


def deviation(rates: Rates) -> Interval:
    """The standard deviation of the groups' true rates.

    The observed variance is the true one plus noise, and nearly a multiple of a noncentral χ²,
    which is inverted. So the lower end is 0 wherever noise explains the spread.
    """
    value, count, groups = rates.value, rates.count, len(rates.count)
    if groups == 1:
        return Interval(0.0, 0.0, 0.0)
    squares, share = (value - value.mean()) ** 2, (groups - 1) / groups**2
    smooth = (rates.hits + 1) / (count + 2)  # three right answers do not show a variance of 0
    noise = smooth * (1 - smooth) / count
    unbiased = np.where(count >= 2, value * (1 - value) / np.maximum(count - 1, 1), noise)
    weights = (noise, squares + 1e-30)
    scale = max(np.average(noise, weights=own) for own in weights) / groups

    def end(observed: float, freedom: float, chance: float) -> float:
        if special.chdtr(freedom, observed) <= chance:
            return 0.0
        if observed > NEARLY_NORMAL:
            centre = max((np.sqrt(observed) - special.ndtri(chance)) ** 2 - freedom + 1, 0)
        else:
            centre = special.chndtrinc(observed, freedom, chance)
        return float(np.sqrt(scale * centre))

    observed = squares.mean() / scale
    least, most = (max(share * own.sum() / scale, 1) for own in (unbiased, noise))
    # Groups that agree more closely than chance allows are luck, and no proof of a smaller spread.
    high = min(end(max(observed, least), least, TAIL), 0.5)
    return Interval(value.std(), end(observed, max(least, most), 1 - TAIL), high)


def average_change(changes: Changes) -> Interval:
    """Of the mean over groups. They share the one added win and loss."""
    groups, each = len(changes.count), ratio(changes.wins - changes.losses, changes.count)
    disagree = (changes.wins + changes.losses + 2 / groups) / changes.count
    variances = np.maximum(disagree - each**2, 0) / np.maximum(changes.count - 1, 1)
    value, half = each.mean(), Z * np.sqrt(variances.sum()) / groups
    return Interval(value, max(value - half, -1), min(value + half, 1))


def lowest_change(a: Rates, b: Rates, changes: Changes) -> Interval:
    """Of min a − min b: at least the change in a's worst group, and at most that in b's."""
    each = changes.interval()
    # A group that is far from the other system's lowest cannot bring the two that close.
    low = np.maximum(each.low, difference(a.interval(), extremes(b)[0]).low)
    high = np.minimum(each.high, difference(extremes(a)[0], b.interval()).high)
    value = a.value.min() - b.value.min()
    return Interval(value, low[_may_be_lowest(a)].min(), high[_may_be_lowest(b)].max())


def highest_change(a: Rates, b: Rates, changes: Changes) -> Interval:
    return lowest_change(_misses(b), _misses(a), changes)


def gap_change(a: Rates, b: Rates, changes: Changes) -> Interval:
    """Of gap(a) − gap(b): at most the change between a's extremes, and at least that of b's."""
    unpaired, low, high = difference(gap(a), gap(b)), np.inf, -np.inf
    for column in np.flatnonzero((a.count > 0).sum(axis=0) > 1):
        cells = a.count[:, column] > 0, column
        each = changes[cells].interval()
        between, others = pairwise(each, each), ~np.eye(len(each.value), dtype=bool)
        ends = [
            np.outer(_may_be_lowest(_misses(own)), _may_be_lowest(own)) & others
            for own in (a[cells], b[cells])
        ]
        high = max(high, between.high[ends[0]].max(initial=-np.inf))
        low = min(low, between.low[ends[1]].min(initial=np.inf))
    return Interval(unpaired.value, *np.clip([low, high], unpaired.low, unpaired.high))


def _misses(rates: Rates) -> Rates:
    return Rates(rates.count - rates.hits, rates.count)


def _may_be_lowest(rates: Rates) -> np.ndarray:
    return rates.interval().low <= extremes(rates)[0].high


def mean_loss(value: Any, variance: Any, step: Any) -> Interval:
    """A gamma interval, after Fay and Feuer, for a mean of losses that are mostly small.

    Its upper end allows for one more large loss, which adds at least `step` to the mean.
    """
    step = np.maximum(step, ratio(variance, np.maximum(value, 1e-12)))
    variance = variance + step**2

    def quantile(mean: Any, chance: float) -> Any:
        mean = np.maximum(mean, 1e-12)
        return special.gammaincinv(mean**2 / variance, chance) * variance / mean

    return Interval(value, quantile(value, TAIL), quantile(value + step, 1 - TAIL))


def calibration(
    confidence: np.ndarray, right: np.ndarray, ece: float, ks: float, inflation: float = 1
) -> dict[str, Interval]:
    """ECE and KS are norms of noisy sums, so the noise's own norm bounds how far they overstate.

    `inflation` multiplies variances, for rows that are not independent.
    """
    bins, count = width_bins(confidence), len(right)
    seen, claimed = (confidence - right) ** 2, confidence * (1 - confidence)
    sums = np.maximum(*(np.bincount(bins, own, ECE_BINS) for own in (seen, claimed)))
    spreads = np.sqrt(inflation * sums) / count
    total = np.linalg.norm(spreads)
    noise = {
        "ece": np.sqrt(2 / np.pi) * spreads.sum() + Z * np.sqrt(1 - 2 / np.pi) * total,
        "ks": special.ndtri(1 - TAIL / 2) * total,  # the reach of a Brownian motion
    }
    above = Z * total + inflation / count  # and one more confident error
    return {
        name: Interval(value, max(value - noise[name], 0), min(value + above, 1))
        for name, value in (("ece", ece), ("ks", ks))
    }
