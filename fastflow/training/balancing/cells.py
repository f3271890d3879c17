"""A cell is the images of one class in one group."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastflow.audit.intervals import Changes, Interval, Rates, lowest_change

FOLDS = 5


@dataclass(frozen=True, eq=False)
class Cells:
    labels: np.ndarray
    groups: np.ndarray
    min_images: int  # a smaller cell is never the worst, and counts for less than the others

    @cached_property
    def _found(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        pairs = np.stack([self.labels, self.groups], axis=1)
        return np.unique(pairs, axis=0, return_inverse=True, return_counts=True)

    @property
    def keys(self) -> np.ndarray:
        """The class and the group of each cell that has images."""
        return self._found[0]

    @property
    def index(self) -> np.ndarray:
        """Each image's cell."""
        return self._found[1].ravel()

    @property
    def sizes(self) -> np.ndarray:
        return self._found[2]

    @property
    def judged(self) -> np.ndarray:
        return self.sizes >= self.min_images

    @property
    def weights(self) -> np.ndarray:
        """Of each image."""
        return 1 / np.maximum(self.sizes, self.min_images)[self.index]

    def folds(self, seed: int) -> np.ndarray:
        """Each image's fold. Every fold has its share of every cell."""
        shuffled = np.random.default_rng(seed).permutation(len(self.index))
        order = shuffled[np.argsort(self.index[shuffled], kind="stable")]
        return np.argsort(order) % FOLDS

    def rates(self, right: np.ndarray, rows: np.ndarray | slice = slice(None)) -> Rates:
        """Each cell's accuracy, from whether each of `rows` was answered rightly."""
        index, cells = self.index[rows], len(self.sizes)
        return Rates(np.bincount(index, right, cells), np.bincount(index, minlength=cells))

    def worst(self, right: np.ndarray) -> float:
        return float(self.rates(right)[self.judged].value.min())

    def gain(self, before: np.ndarray, after: np.ndarray) -> Interval:
        """In the worst cell's accuracy, as the audit bounds it: any cell may come last by luck."""
        old, new = self.rates(before), self.rates(after)
        wins, losses = self.rates(after & ~before).hits, self.rates(before & ~after).hits
        changes = Changes(wins, losses, old.count)
        return lowest_change(new[self.judged], old[self.judged], changes[self.judged])
