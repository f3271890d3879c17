"""Predictions as sums, from which every metric follows.

Sums add up, so a resample of the rows is one matrix product and a group is the sum of its parts.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastflow.common import metrics
from fastflow.common.metrics import ECE_BINS, ratio

RANK_BINS = 256  # for the resamples of AURC and KS. Their estimates use no bins.
SMALLEST_PROBABILITY = np.finfo(float).eps

Sums = dict[str, np.ndarray]  # each [..., width]


@dataclass(frozen=True)
class Predictions:
    """One system's answers. What it does not give is None, and its metrics are undefined."""

    truth: np.ndarray
    predicted: np.ndarray
    classes: int
    confidence: np.ndarray | None = None
    probs: np.ndarray | None = None
    score: np.ndarray | None = None  # what it rejects by
    accepted: np.ndarray | None = None
    familiar: np.ndarray | None = None  # an unfamiliar image is never accepted
    sets: np.ndarray | None = None  # [images, classes]: the classes in each prediction set

    def __post_init__(self) -> None:
        if self.accepted is not None and self.familiar is not None:
            object.__setattr__(self, "accepted", self.accepted & self.familiar)

    @classmethod
    def from_probs(cls, truth: np.ndarray, probs: np.ndarray) -> "Predictions":
        confidence = probs.max(axis=1)
        return cls(truth, probs.argmax(axis=1), probs.shape[1], confidence, probs, confidence)

    @cached_property
    def right(self) -> np.ndarray:
        return self.predicted == self.truth

    @cached_property
    def flags(self) -> dict[str, np.ndarray]:
        """For each metric that is a rate, the rows that count towards it."""
        flags = {"accuracy": self.right}
        if self.accepted is not None:
            flags |= {"coverage": self.accepted, "accepted_accuracy": self.accepted & self.right}
        if self.familiar is not None:
            flags["unfamiliar"] = ~self.familiar
            if self.accepted is not None:
                flags["doubtful"] = self.familiar & ~self.accepted
        if self.sets is not None:
            flags["set_coverage"] = self.sets[np.arange(len(self.truth)), self.truth]
        return flags

    def among(self, indices: np.ndarray, classes: int) -> "Predictions":
        """The same answers, with each class at its index among `classes`."""

        def widen(columns: np.ndarray | None) -> np.ndarray | None:
            if columns is None:
                return None
            wide = np.zeros((len(columns), classes), columns.dtype)
            wide[:, indices] = columns
            return wide

        truth, predicted = indices[self.truth], indices[self.predicted]
        probs, sets = widen(self.probs), widen(self.sets)
        return replace(
            self, truth=truth, predicted=predicted, classes=classes, probs=probs, sets=sets
        )

    @cached_property
    def counts(self) -> dict[str, tuple[np.ndarray | int, int, np.ndarray | None]]:
        """For each sum: the column that a row adds to, how many there are, and what it adds."""
        return {
            "true": (self.truth, self.classes, None),
            "predicted": (self.predicted, self.classes, None),
            "found": (self.truth, self.classes, self.right),
        }

    @cached_property
    def terms(self) -> dict[str, tuple[np.ndarray | int, int, np.ndarray | None]]:
        terms = dict(self.counts)
        if self.accepted is not None:
            terms["accepted"] = (0, 1, self.accepted)
            terms["accepted_right"] = (0, 1, self.accepted & self.right)
        if self.sets is not None:
            terms["set_size"] = (0, 1, self.sets.sum(axis=1))
        if self.probs is not None:
            own = self.probs[np.arange(len(self.truth)), self.truth]
            squares = np.einsum("ij,ij->i", self.probs, self.probs) - 2 * own + 1
            terms["nll"] = (0, 1, -np.log(np.maximum(own, SMALLEST_PROBABILITY)))
            terms["brier"] = (0, 1, squares / 2 if self.classes == 2 else squares)
        if (confidence := self.confidence) is not None:
            edges = np.sort(-confidence)[np.arange(RANK_BINS) * len(confidence) // RANK_BINS]
            rank = np.searchsorted(edges, -confidence, side="right") - 1
            terms["gap"] = (metrics.width_bins(confidence), ECE_BINS, confidence - self.right)
            terms["rank_count"] = (rank, RANK_BINS, None)
            terms["rank_confidence"] = (rank, RANK_BINS, confidence)
            terms["rank_right"] = (rank, RANK_BINS, self.right)
        return terms

    def sums(
        self, rows: np.ndarray, keys: np.ndarray, size: int, only_counts: bool = False
    ) -> Sums:
        """[size, width] for each term: the sums over those of `rows` that have each key."""
        sums = {}
        for name, (column, width, value) in (self.counts if only_counts else self.terms).items():
            cells = keys * width + (column if isinstance(column, int) else column[rows])
            total = np.bincount(cells, None if value is None else value[rows], size * width)
            sums[name] = total.reshape(size, width).astype(float)
        return sums

    def exact(self, rows: np.ndarray) -> dict[str, float]:
        """The metrics that `scores` only has to within a bin."""
        if self.confidence is None:
            return {}
        count, confidence, right = metrics.distinct_bins(self.confidence[rows], self.right[rows])
        return {
            "ks": float(metrics.ks(count, confidence, right)),
            "aurc": float(metrics.aurc(count, right)),
        }


def scores(sums: Sums) -> Sums:
    """The metrics of one set of rows."""
    count = sums["true"].sum(axis=-1)
    found = {"accuracy": ratio(sums["found"].sum(axis=-1), count)}
    if "accepted" in sums:
        found["accepted_accuracy"] = ratio(sums["accepted_right"], sums["accepted"])[..., 0]
    means = ("set_size", "nll", "brier")
    found |= {name: sums[name][..., 0] / count for name in means if name in sums}
    if "gap" in sums:
        found["ece"] = np.abs(sums["gap"]).sum(axis=-1) / count
        found["ks"] = metrics.ks(sums["rank_count"], sums["rank_confidence"], sums["rank_right"])
        found["aurc"] = metrics.aurc(sums["rank_count"], sums["rank_right"])
    return found


def class_rates(sums: Sums, positive: int | None) -> Sums:
    """How often each class is predicted, and how often it is found. With `positive`, that one."""
    chosen = slice(None) if positive is None else slice(positive, positive + 1)
    count = sums["true"].sum(axis=-1, keepdims=True)
    return {
        "selection_rate": ratio(sums["predicted"][..., chosen], count),
        "true_positive_rate": ratio(sums["found"][..., chosen], sums["true"][..., chosen]),
    }


def accuracy_spread(accuracies: np.ndarray) -> Sums:
    """The paper's summary of [groups, ...] accuracies. A group with no rows is left out."""
    defined = (~np.isnan(accuracies)).sum(axis=0)
    mean = ratio(np.nansum(accuracies, axis=0), defined)
    lowest, highest = np.fmin.reduce(accuracies), np.fmax.reduce(accuracies)
    return {
        "avg_group_accuracy": mean,
        "min_group_accuracy": lowest,
        "max_group_accuracy": highest,
        "std": np.sqrt(ratio(np.nansum((accuracies - mean) ** 2, axis=0), defined)),
        "ser": ratio(lowest, highest),
    }


def largest_gap(rates: np.ndarray) -> np.ndarray:
    """The widest range over groups of [groups, ..., classes] rates. Two must be defined."""
    gaps = np.fmax.reduce(rates) - np.fmin.reduce(rates)
    return np.fmax.reduce(np.where((~np.isnan(rates)).sum(axis=0) > 1, gaps, np.nan), axis=-1)
