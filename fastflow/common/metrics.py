"""Scores of confidence against correctness.

Each takes sums over bins of confidence, along the last axis and with the surest bin first. One bin
for each distinct value gives the exact score, and leading axes score many resamples at once.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import digamma

ECE_BINS = 15


def ratio(part: ArrayLike, whole: ArrayLike) -> np.ndarray:
    """NaN, which means undefined, where there is no whole."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.true_divide(part, whole)


def distinct_bins(confidence: np.ndarray, correct: np.ndarray) -> list[np.ndarray]:
    """The count, the sum of confidence and the number right, for each distinct confidence."""
    values, bins, count = np.unique(-confidence, return_inverse=True, return_counts=True)
    return [count, -values * count, np.bincount(bins, correct)]


def width_bins(confidence: np.ndarray) -> np.ndarray:
    """Which of ECE's bins of equal width each confidence is in, from the lowest."""
    return np.clip(np.ceil(confidence * ECE_BINS).astype(int) - 1, 0, ECE_BINS - 1)


def aurc(count: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The mean error rate over all acceptance rates. A bin is accepted in no particular order."""
    wrong = count - right
    accepted = count.cumsum(axis=-1)
    before, wrong_before = accepted - count, wrong.cumsum(axis=-1) - wrong
    # Σ (wrong_before + j·rate)/(before + j), over the bin's j-th rows, is a harmonic sum.
    harmonic = np.diff(digamma(accepted + 1), axis=-1, prepend=digamma(1))
    rate = wrong / np.maximum(count, 1)
    return (wrong + (wrong_before - rate * before) * harmonic).sum(axis=-1) / accepted[..., -1]


def ks(count: np.ndarray, confidence: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The largest gap between cumulative confidence and correctness, from the least sure up."""
    gaps = (confidence - right)[..., ::-1].cumsum(axis=-1)
    return np.abs(gaps).max(axis=-1) / count.sum(axis=-1)


def ece(confidence: np.ndarray, correct: np.ndarray) -> float:
    """From rows, not bins."""
    return np.abs(np.bincount(width_bins(confidence), confidence - correct)).sum() / len(correct)


def auroc(count: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The chance that a right row is surer than a wrong one. Sharing a bin counts half."""
    wrong = count - right
    above = (wrong * (right.cumsum(axis=-1) - right / 2)).sum(axis=-1)
    return ratio(above, right.sum(axis=-1) * wrong.sum(axis=-1))
