"""Which images' decisions a small error could change. In NumPy, as every call pays for it."""

import math
from functools import partial
from typing import Any

import numpy as np

from fastflow.common.thresholds import Calibration
from fastflow.head.space import Space

ROUNDING = 1e-6  # of a float32 probability
HOPELESS = 20  # in log-odds: a margin that leaves no image in the clear


class Margins:
    """For each attribute, how far the log-odds of any two of its classes may be off.

    And how far an image's `novelty` may.
    """

    def __init__(
        self, space: Space, sizes: np.ndarray, most_moved: float, novelty: float = 0
    ) -> None:
        self.novelty = novelty
        self.starts = np.cumsum([0, *space.sizes[:-1]])  # each attribute's first column
        self.attribute = np.repeat(np.arange(len(space.sizes)), space.sizes)  # of each column
        self.sizes, self.most_moved = np.minimum(sizes, HOPELESS), most_moved
        self.ratios, self.growth = np.exp(-self.sizes), np.expm1(self.sizes)
        self.hopeless = bool(self.sizes.max() == HOPELESS)
        self.moves_little = bool(self.growth.max() / 4 <= most_moved)

    def near(self, probs: np.ndarray, calibration: Calibration | None) -> np.ndarray:
        """[images]: whether such an error could change a label, an acceptance or a set.

        Or move a probability by more than `most_moved`.
        """
        if self.hopeless:
            return np.ones(len(probs), bool)
        top = np.maximum.reduceat(probs, self.starts, axis=1)
        rivals = probs > (top * self.ratios).take(self.attribute, axis=1)
        near: Any = (np.add.reduceat(rivals, self.starts, axis=1, dtype=np.int32) > 1).any(axis=1)
        if calibration is None and self.moves_little:
            return near
        # No other class's probability can move further than the likeliest one's bound.
        moved = self.growth * top * (1 - top) + ROUNDING
        near |= (moved > self.most_moved).any(axis=1)
        if calibration is None:
            return near
        if calibration.set_limits:
            edges = np.take(calibration.set_limits, self.attribute)
            reach = self.growth.take(self.attribute) * probs * (1 - probs) + ROUNDING
            near |= ((np.abs(probs - edges) <= reach) & (edges > 0)).any(axis=1)
        score, moved = self._entropy(probs) if calibration.score == "entropy" else (top, moved)
        limits = [-math.inf if limit is None else limit for limit in calibration.thresholds]
        return near | (np.abs(score - limits) <= moved).any(axis=1)

    def _entropy(self, probs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The score, and how far it can move."""
        total = partial(np.add.reduceat, indices=self.starts, axis=1)
        logs = np.log(probs.clip(min=1e-30))
        score = total(probs * logs)
        slope = total(probs * np.abs(logs - score.take(self.attribute, axis=1))) / 2
        curve = self.sizes * total(probs * (1 - probs))
        return score, self.growth * (slope + curve) + ROUNDING
