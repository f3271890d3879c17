"""Scores of predictions against labels."""

import numpy as np
from numpy.typing import ArrayLike


def aurc(confidence: ArrayLike, correct: ArrayLike) -> float:
    """The mean error rate over all acceptance rates. Ties are accepted in no particular order."""
    _, rank, tied = np.unique(-np.asarray(confidence), return_inverse=True, return_counts=True)
    errors = np.repeat(np.bincount(rank, ~np.asarray(correct, bool)) / tied, tied)
    return float(np.mean(errors.cumsum() / np.arange(1, len(errors) + 1)))
