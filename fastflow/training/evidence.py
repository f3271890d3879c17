"""Whether a gain on the validation set is more than its own noise."""

import math
from typing import Any, NamedTuple

from scipy.special import stdtrit
from torch import Tensor

LEVEL = 0.05  # of the test
# With fewer images the level shrinks in proportion, as a part that wins by luck then costs more.
ENOUGH_IMAGES = 200


class Gain(NamedTuple):
    """By how much a part lowered the validation loss, over the same images without it."""

    mean: float
    error: float  # the standard error of that mean
    images: float  # which count for fewer if their weights differ

    @classmethod
    def of(cls, before: Tensor, after: Tensor, shares: Tensor, fitted: int = 0) -> "Gain":
        """From each image's loss. `fitted` numbers were set on these images for `after` alone."""
        weights = shares.double() / shares.sum()
        each, images = (before - after).double(), 1 / weights.square().sum().item()
        mean = (each @ weights).item()
        variance = ((each - mean) * weights).square().sum().item() * images / max(images - 1, 1e-9)
        # By Akaike's correction, each flatters the sum over the images by 1.
        return cls(mean - fitted / images, math.sqrt(variance), images)

    @property
    def real(self) -> bool:
        """By a one-sided paired t-test."""
        level = LEVEL * min(1, self.images / ENOUGH_IMAGES)
        margin = float(stdtrit(max(self.images - 1, 1), 1 - level)) * self.error
        return self.images > 1.5 and self.mean > margin


def smoothing_for(images: Any) -> Any:
    """A model that gets every image right would be made sure of everything.

    Platt's remedy is to count one more image that it gets wrong.
    """
    return 1 / (images + 2)
