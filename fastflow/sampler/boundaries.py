"""Which images' decisions a small error could change. In NumPy, as every call pays for it."""

import math
from functools import lru_cache

import numpy as np

from fastflow.common.thresholds import Calibration
from fastflow.head.space import Space

ROUNDING = 1e-6  # of a float32 probability


def near_boundary(
    probs: np.ndarray,
    space: Space,
    calibration: Calibration | None,
    margin: float,
    most_moved: float,
) -> np.ndarray:
    """[images]: whether an error of `margin` in the log-odds of any two classes could matter.

    It matters if it changes a label or an acceptance, or moves a probability by over `most_moved`.
    """
    if margin > 20:
        return np.ones(len(probs), bool)
    starts, attribute = _columns(space.sizes)
    top = np.maximum.reduceat(probs, starts, axis=1)
    rivals = probs > (top * math.exp(-margin)).take(attribute, axis=1)
    near = np.count_nonzero(rivals, axis=1) > len(starts)
    growth = math.expm1(margin)
    if calibration is None and growth / 4 <= most_moved:
        return near
    # No other class's probability can move further than the likeliest one's bound.
    moved = growth * top * (1 - top) + ROUNDING
    near |= (moved > most_moved).any(axis=1)
    if calibration is None:
        return near
    score = top
    if calibration.score == "entropy":
        logs = np.log(probs.clip(min=1e-30))
        score = np.add.reduceat(probs * logs, starts, axis=1)
        slopes = probs * (np.abs(logs - score.take(attribute, axis=1)) / 2)
        curve = margin * np.add.reduceat(probs * (1 - probs), starts, axis=1)
        moved = growth * (np.add.reduceat(slopes, starts, axis=1) + curve) + ROUNDING
    limits = [-math.inf if limit is None else limit for limit in calibration.thresholds]
    return near | (np.abs(score - limits) <= moved).any(axis=1)


@lru_cache(maxsize=16)
def _columns(sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Each attribute's first column, and each column's attribute."""
    return np.cumsum([0, *sizes[:-1]]), np.repeat(np.arange(len(sizes)), sizes)
