"""Intervals for pairs, which are not independent where they share a person."""

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from fastflow.audit import intervals
from fastflow.audit.intervals import TAIL, UNDEFINED, Interval, Rates, Z

SPREADS = ("mean", "mean_deviation", "max_deviation", "std")


class People:
    """Who is in each of some pairs, from [2, pairs] identities."""

    def __init__(self, sides: np.ndarray) -> None:
        codes, found = pd.factorize(sides.ravel())
        self.first, second = np.sort(codes.reshape(sides.shape), axis=0)
        self.count, self.two = len(found), self.first != second
        self.second = second[self.two]
        self.couple = pd.factorize(self.first[self.two] * self.count + self.second)[0]

    def inflation(self, residuals: np.ndarray) -> float:
        """The variance of their sum, over what it would be for independent pairs. At least 1.

        Each person's sum counts products of pairs that share that person. Those that share both
        are then counted twice. The result also allows for its own noise, as Student's t does.
        """
        if not (independent := residuals @ residuals):
            return 1.0
        shared = residuals[self.two]
        sums = np.bincount(self.first, residuals, self.count)
        squares = (sums + np.bincount(self.second, shared, self.count)) ** 2
        variance = squares.sum() - np.square(np.bincount(self.couple, shared)).sum()
        if variance <= independent:
            return 1.0
        # Satterthwaite's: a variance that rests on a few people is itself uncertain.
        freedom = max(3 * squares.sum() ** 2 / np.square(squares).sum() - 1, 1)
        excess = (variance / independent - 1) * (stdtrit(freedom, 1 - TAIL) / Z) ** 2
        return float(1 + excess)

    def rate(self, errors: np.ndarray, nearly: np.ndarray, among: np.ndarray) -> Rates:
        """Of `errors`, at the number of independent pairs that would tell as much.

        A few errors hide how errors cluster, so the pairs that are `nearly` errors show it too.
        """
        count, inflation = among.sum(), 1.0
        for marked in (errors & among, nearly & among) if count else ():
            inflation = max(inflation, self.inflation((marked - marked.sum() / count) * among))
        return Rates(np.array((errors & among).sum() / inflation), np.array(count / inflation))

    def mean(self, value: float, residuals: np.ndarray) -> Interval:
        """Of a loss from 0 to 1, given what each pair adds to its error."""
        inflation = self.inflation(residuals)
        found = intervals.mean_loss(value, inflation * (residuals @ residuals), 1 / len(residuals))
        return found._replace(high=min(found.high, 1))


def spreads(each: Interval, rates: Rates | None) -> dict[str, Interval]:
    """How groups differ, from their intervals. `rates` gives sharper ones where there are such."""
    if not (groups := len(each.value)):
        return dict.fromkeys(SPREADS, UNDEFINED)
    mean = each.value.mean()
    # Noise biases every group's calibration error upwards, and that does not average out.
    above = np.linalg.norm(each.high - each.value) / groups
    found = {"mean": Interval(mean, each.low.mean(), mean + above)}
    if rates is not None:
        found["mean"] = intervals.average(rates)
    if groups == 1:
        return dict.fromkeys(SPREADS, UNDEFINED) | found
    # Each is a seminorm, so it is off by no more than its value on the groups' errors.
    gaps, reach = (
        np.abs(each.value - mean),
        np.maximum(each.high - each.value, each.value - each.low),
    )
    typical = np.sqrt(np.square(reach).mean())
    for name, value, slack in (
        ("mean_deviation", gaps.mean(), typical),
        ("max_deviation", gaps.max(), max(reach.max(), typical * np.sqrt(np.log(groups)))),
        ("std", each.value.std(), typical),
    ):
        found[name] = Interval(value, max(value - slack, 0), value + slack)
    if rates is not None:
        found["std"] = intervals.deviation(rates)
    return found
