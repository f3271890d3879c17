"""The noise that draws start from."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

# Tables up to this many numbers are kept, since making one costs more than sampling an image.
CACHED_VALUES = 2**18


def shared_noise(n: int, width: int, seed: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """[n, width] scrambled Sobol points, through the normal quantile. Do not write to it."""
    make = _cached_sobol if n * width <= CACHED_VALUES else _sobol
    return make(n, width, seed, device, dtype)


def _sobol(n: int, width: int, seed: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.device("cpu"):
        engine = torch.quasirandom.SobolEngine(width, scramble=True, seed=seed)
        # The points lie on a grid that includes 0, whose quantile is infinite.
        points = engine.draw(n, dtype=torch.float64).clamp(2**-31, 1 - 2**-31)
    # Rounded to float32 first, so that every precision starts from the same numbers.
    return torch.special.ndtri(points).float().to(device, dtype)


_cached_sobol = lru_cache(maxsize=16)(_sobol)


class IndependentNoise:
    """Fresh noise for every draw of every image, the same however the images are batched."""

    def __init__(self, n: int, width: int, seed: int) -> None:
        self.shape = (n, width)
        self.generator = np.random.default_rng(seed)

    def take(self, images: int) -> Tensor:
        return torch.from_numpy(self.generator.standard_normal((images, *self.shape), np.float32))
