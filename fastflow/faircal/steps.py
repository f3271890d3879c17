"""Isotonic regression and binning, as probabilities at the knots."""

import numpy as np
from scipy.optimize import isotonic_regression

from fastflow.faircal.tally import has_both


class Steps:
    """A cluster is shrunk by adding `strength` pairs that are spread as all the pairs are."""

    strength_grids = ((1e12, 1e5, 3e4, 1e4, 3000, 1000, 300, 100, 30, 10),)

    def __init__(self, bins: int | None) -> None:
        self.bins = bins

    def fit(
        self,
        knots: np.ndarray,
        counts: np.ndarray,
        strengths: tuple[float, ...],
        near: np.ndarray | None = None,
        tolerance: float = 0,
    ) -> np.ndarray:
        """[..., clusters, knots] for [..., clusters, 2, knots] counts."""
        pooled = counts.sum(axis=-3, keepdims=True) + 1e-12
        pooled /= pooled.sum(axis=(-2, -1), keepdims=True)
        if strengths[0]:
            counts = counts + strengths[0] * pooled
        else:
            counts = np.where(has_both(counts), counts, pooled)
        rows = [self._one(knots, own) for own in counts.reshape(-1, 2, len(knots))]
        return np.reshape(rows, (*counts.shape[:-2], -1))

    def _one(self, knots: np.ndarray, counts: np.ndarray) -> np.ndarray:
        total = counts.sum(axis=0)
        seen = total > 1e-11 * total.sum()
        total, matches = total[seen], counts[1, seen]
        if self.bins:  # of equal counts
            bins = ((total.cumsum() - total / 2) * self.bins / total.sum()).astype(int)
            matches = total * np.bincount(bins, matches)[bins] / np.bincount(bins, total)[bins]
        rising = np.interp(
            knots, knots[seen], isotonic_regression(matches / total, weights=total).x
        )
        return np.maximum.accumulate(rising.clip(0, 1))  # against rounding

    @staticmethod
    def losses(probability: np.ndarray, same: np.ndarray) -> np.ndarray:
        """Brier's, as these maps reach 0 and 1."""
        return np.square(probability - same)
