"""Calibration pairs as counts on a grid of scores, so that a fit's cost ignores their number."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np
import torch

from fastflow.faircal.maps import CHUNK, logs

FOLDS = 5
# Knots spread over the bulk of the scores, and over their whole range.
BULK_KNOTS, RANGE_KNOTS = 112, 32
FINE = 16  # parts that each gap is cut into, for the final beta maps

_COUPLES = np.array(list(combinations_with_replacement(range(FOLDS), 2)))


@dataclass(frozen=True)
class Sample:
    """Calibration pairs."""

    cosines: np.ndarray
    same: np.ndarray
    sides: np.ndarray  # [2, pairs]: each image's cluster
    folds: np.ndarray  # [2, pairs]: the fold of each image's identity
    clusters: int
    once: bool  # whether a pair inside one cluster counts once there, or once for each image

    @cached_property
    def sizes(self) -> np.ndarray:
        first, second = self.sides
        parts = first, second[first != second] if self.once else second
        return sum((np.bincount(p, minlength=self.clusters) for p in parts), np.zeros(1))

    def held_out(self, rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """Arguments for FOLDS × clusters maps: each image gets one that never saw its identity."""
        sides = self.folds.take(rows, 1).astype(np.int32) * self.clusters + self.sides.take(rows, 1)
        return torch.from_numpy(self.cosines[rows]), torch.from_numpy(np.column_stack(sides).T)


class Grid:
    """A pair is shared between the two knots around it, which keeps the mean of the scores."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        odds = torch.sub(*logs(torch.from_numpy(sample.cosines))).numpy()
        bulk = np.quantile(odds[:: 1 + len(odds) // 50_000], [0.001, 0.999])
        whole = np.linspace(odds.min() - 1e-6, odds.max() + 1e-6, RANGE_KNOTS)
        outside = whole[(whole < bulk[0]) | (whole > bulk[1])]
        self.knots = np.union1d(np.linspace(bulk[0], bulk[1], BULK_KNOTS), outside)
        self._place = np.interp(odds, self.knots, np.arange(len(self.knots)))

    def finer(self, parts: int) -> np.ndarray:
        steps = np.arange((len(self.knots) - 1) * parts + 1) / parts
        return np.interp(steps, np.arange(len(self.knots)), self.knots)

    def by_cluster(self, parts: int) -> np.ndarray:
        """[clusters + 1, 2, knots] counts of impostors and matches. The last row has all pairs."""
        clusters = self.sample.clusters
        both, inside = np.zeros((2, 1, clusters, 2, len(self.finer(parts))))
        self._add(both, np.zeros(len(self._place), np.int8), parts, inside)
        pooled = (both + inside if self.sample.once else both).sum(axis=1) / 2
        return np.concatenate([both[0], pooled])

    def by_fold(self) -> np.ndarray:
        """[FOLDS, clusters, 2, knots]: counts of the pairs that have no identity in each fold."""
        couple = np.zeros((FOLDS, FOLDS), np.int8)
        couple[*_COUPLES.T] = couple[*_COUPLES.T[::-1]] = np.arange(len(_COUPLES))
        counts = np.zeros((len(_COUPLES), self.sample.clusters, 2, len(self.knots)))
        first, second = self.sample.folds
        self._add(counts, couple.ravel().take(first * FOLDS + second), 1, None)
        # A pair across two folds is left out twice. Weighting it keeps the share of matches.
        weights = np.where(_COUPLES[:, 0] == _COUPLES[:, 1], 1, (FOLDS - 1) / (FOLDS - 2))
        kept = (np.arange(FOLDS)[:, None, None] != _COUPLES).all(axis=2)
        return np.einsum("fc,c...->f...", kept * weights, counts)

    def _add(
        self, counts: np.ndarray, couples: np.ndarray, parts: int, spare: np.ndarray | None
    ) -> None:
        """Count each pair under its entry of `couples`.

        With `once`, the second images of pairs inside one cluster go to `spare`.
        """
        sample, knots = self.sample, counts.shape[-1]
        for start in range(0, len(couples), CHUNK):
            rows = slice(start, start + CHUNK)
            place = self._place[rows] * parts
            below = np.minimum(place.astype(int), knots - 2)
            above = place - below
            base = (couples[rows].astype(int) * (2 * sample.clusters) + sample.same[rows]) * knots
            first, second = base + below + sample.sides[:, rows] * (2 * knots)
            _share(counts, first, above)
            if sample.once:
                inside = first == second
                if spare is not None:
                    _share(spare, second[inside], above[inside])
                second, above = second[~inside], above[~inside]
            _share(counts, second, above)


def has_both(counts: np.ndarray) -> np.ndarray:
    """[..., 1, 1]: whether [..., 2, knots] counts have impostors and matches."""
    return counts.sum(axis=-1, keepdims=True).min(axis=-2, keepdims=True) > 0


def _share(counts: np.ndarray, cells: np.ndarray, above: np.ndarray) -> None:
    np.add.at(counts.reshape(-1), cells, 1 - above)
    np.add.at(counts.reshape(-1)[1:], cells, above)
