"""Every metric with its interval, for each group, and how the groups differ."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from fastflow.audit import intervals
from fastflow.audit.bootstrap import Bootstrap
from fastflow.audit.counts import BY_CLASS, Counts
from fastflow.audit.formats import GAPS
from fastflow.audit.groups import Grouping, title
from fastflow.audit.intervals import TAIL, Interval, Rates
from fastflow.common.metrics import ratio

# What one confident error adds to each sum of losses. For NLL, that is an answer of 95%.
LOSSES = {"set_size": 1, "nll": 3, "brier": 1, "aurc": 1}
CLASS_RATES = ("base_rate", *BY_CLASS, "false_positive_rate", "precision")
FEW_CLASSES = 20  # with more, a class has no row in a group where it neither is nor is predicted

Pair = tuple[str, str]  # a system, and the one that it is compared with
Found = dict[str, Interval]


def pair_name(pair: Pair) -> str:
    return " - ".join(pair)


class Tables:
    def __init__(self, bootstrap: Bootstrap, pairs: Sequence[Pair]) -> None:
        self.bootstrap, self.groups, self.pairs = bootstrap, bootstrap.groups, pairs
        self.positive = positive = bootstrap.positive
        self.chosen = slice(None) if positive is None else slice(positive, positive + 1)
        self.counts = {name: Counts(own, self.groups) for name, own in bootstrap.systems.items()}

    def summary(self) -> pd.DataFrame:
        """A row for each grouping and system."""
        everyone, rows = self._each(()), []
        for grouping in self.groups.groupings:
            key = {"grouping": title(grouping), "images": len(self.groups.stratum)}
            for system, spreads in self._spreads(grouping).items():
                found = {name: own.at(0) for name, own in everyone[system].items()} | spreads
                numbers = {name: float(own) for name, own in _columns(found).items()}
                rows.append(key | {"system": system} | numbers)
        return pd.DataFrame(rows)

    def by_group(self) -> pd.DataFrame:
        """A row for each group and system."""
        frames = []
        for grouping in self.groups.groupings:
            key = self.groups.describe(grouping)
            systems = [
                pd.DataFrame(key | {"system": system} | _columns(found))
                for system, found in self._each(grouping).items()
            ]
            frames.append(pd.concat(systems).sort_index(kind="stable"))
        return pd.concat(frames, ignore_index=True)

    def by_class(self, classes: Sequence[str]) -> pd.DataFrame:
        """A row for each system, group and class. All images come first, as one group."""
        frames = []
        for grouping in self.groups.across_classes:
            key = pd.DataFrame(self.groups.describe(grouping)).drop(columns="images")
            for system, counts in self.counts.items():
                rates = counts.rates(grouping)
                true, said = rates["base_rate"].hits, rates["selection_rate"].hits
                cells = np.nonzero((true + said > 0) | (len(classes) <= FEW_CLASSES))
                own: dict[str, Any] = {"system": system}
                own["class"] = np.array(classes, object)[cells[1]]
                own["images"] = true[cells].astype(int)
                own |= _columns({name: rates[name][cells].interval() for name in CLASS_RATES})
                frames.append(key.iloc[cells[0]].assign(**own))
        return pd.concat(frames, ignore_index=True)

    def _each(self, grouping: Grouping) -> dict[str, Found]:
        """For each system and pair, intervals of [groups]."""
        found = {system: self._own(system, grouping) for system in self.counts}
        for pair in self.pairs:
            found[pair_name(pair)] = self._paired(pair, grouping, *(found[own] for own in pair))
        return found

    def _own(self, system: str, grouping: Grouping) -> Found:
        predictions, members = self.bootstrap.systems[system], self.bootstrap.measured(grouping)
        rates = self.counts[system].rates(grouping)
        found = {name: rates[name].interval() for name in predictions.flags}
        self._allow_for_rank(found["accuracy"], rates["accuracy"], grouping)
        for name in filter(members[0].scores[system].__contains__, LOSSES):
            values = self._resamples(system, name, grouping)
            step = LOSSES[name] / rates["accuracy"].count
            own = intervals.mean_loss(values[:, 0], self._variance(values, grouping), step)
            found[name] = own._replace(high=np.minimum(own.high, 1)) if name == "aurc" else own
        if (confidence := predictions.confidence) is not None:
            each = [
                intervals.calibration(
                    confidence[m.rows],
                    predictions.right[m.rows],
                    *(m.scores[system][name][0] for name in ("ece", "ks")),
                )
                for m in members
            ]
            found |= {name: Interval(*np.array([e[name] for e in each]).T) for name in each[0]}
        if self.positive is not None:
            found |= {name: rates[name][:, self.positive].interval() for name in BY_CLASS}
        return found

    def _allow_for_rank(self, found: Interval, accuracy: Rates, grouping: Grouping) -> None:
        """The last and the first group are partly so by luck, as in the summary's intervals."""
        judged = np.flatnonzero(self.groups.judged(grouping))
        joint = accuracy[judged].interval(intervals.tail_among(len(judged)))
        last, first = joint.value.argmin(), joint.value.argmax()
        found.high[judged[last]], found.low[judged[first]] = joint.high[last], joint.low[first]

    def _paired(self, pair: Pair, grouping: Grouping, a: Found, b: Found) -> Found:
        changes, found = self.counts[pair[0]].changes(self.counts[pair[1]], grouping), {}
        images = self.groups.sizes(grouping)
        for name in filter(b.__contains__, a):
            if name in changes:
                own = changes[name][:, self.positive] if name in BY_CLASS else changes[name]
                found[name] = own.interval()
                continue
            first, second = (self._resamples(system, name, grouping) for system in pair)
            if name in ("ece", "ks"):
                # Where either may be 0, its error is a bias, and the two errors add up in full.
                clear = a[name].low * b[name].low > 0
                together = np.where(clear, _correlation(first, second), -1)
                found[name] = intervals.difference(a[name], b[name], together)
                continue
            # A small group may hold none of the rows on which the systems differ most.
            overall = np.subtract(*(self._resamples(system, name, ()) for system in pair))
            usual = self._variance(overall, ()) * images.sum() / images
            variance = np.fmax(self._variance(first - second, grouping), usual)
            half = stdtrit(np.maximum(images - 1, 1), 1 - TAIL) * np.sqrt(variance)
            value = a[name].value - b[name].value
            low, high = a[name].low - b[name].high, a[name].high - b[name].low
            found[name] = Interval(value, np.fmax(value - half, low), np.fmin(value + half, high))
        return found

    def _spreads(self, grouping: Grouping) -> dict[str, Found]:
        """For each system and pair, how the groups that are large enough differ."""
        across = self.groups.without_label(grouping)
        judged, cells = self.groups.judged(grouping), (self.groups.judged(across), self.chosen)
        accuracy = {s: own.rates(grouping)["accuracy"][judged] for s, own in self.counts.items()}
        by_class = {system: own.rates(across) for system, own in self.counts.items()}
        found: dict[str, Found] = {}
        for system, rates in accuracy.items():
            lowest, highest = intervals.extremes(rates)
            found[system] = {
                "avg_group_accuracy": intervals.average(rates),
                "min_group_accuracy": lowest,
                "max_group_accuracy": highest,
                "std": intervals.deviation(rates),
                "ser": intervals.lowest_over_highest(rates),
            } | {gap: intervals.gap(by_class[system][rate][cells]) for gap, rate in GAPS.items()}
        for a, b in self.pairs:
            changes = self.counts[a].changes(self.counts[b], grouping)["accuracy"][judged]
            lowest = intervals.lowest_change(accuracy[a], accuracy[b], changes)
            highest = intervals.highest_change(accuracy[a], accuracy[b], changes)
            # SeR changes by (Δ lowest − b's SeR · Δ highest) / a's highest.
            ser = intervals.difference(lowest, Interval(*np.multiply(highest, found[b]["ser"][0])))
            resampled = self.bootstrap.summary(grouping)
            together = _correlation(resampled[a]["std"][None], resampled[b]["std"][None])[0]
            own = found[pair_name((a, b))] = {
                "avg_group_accuracy": intervals.average_change(changes),
                "min_group_accuracy": lowest,
                "max_group_accuracy": highest,
                "std": intervals.difference(found[a]["std"], found[b]["std"], together),
                "ser": Interval(*ratio(ser, accuracy[a].value.max()).clip(-1, 1)),
            }
            moved = self.counts[a].changes(self.counts[b], across)
            for gap, rate in GAPS.items():
                first, second = by_class[a][rate][cells], by_class[b][rate][cells]
                own[gap] = intervals.gap_change(first, second, moved[rate][cells])
        return found

    def _resamples(self, system: str, metric: str, grouping: Grouping) -> np.ndarray:
        return np.stack([m.scores[system][metric] for m in self.bootstrap.measured(grouping)])

    def _variance(self, values: np.ndarray, grouping: Grouping) -> np.ndarray:
        """Resampling within strata loses a degree of freedom for each."""
        images = self.groups.sizes(grouping)
        strata = self.groups.total(grouping, np.ones(len(self.groups.strata)))
        with warnings.catch_warnings(action="ignore"):  # of a metric that is undefined throughout
            variance = np.nanmean((values[:, 1:] - values[:, :1]) ** 2, axis=1)
        return variance * images / np.maximum(images - strata, 1)


def _correlation(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a, b = (own - own.mean(axis=1, keepdims=True) for own in (a, b))
    norms = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    return np.where(norms > 1e-12, ratio((a * b).sum(axis=1), norms), 0)


def _columns(found: Mapping[str, Interval]) -> dict[str, Any]:
    return {key: own for name, one in found.items() for key, own in one.columns(name).items()}
