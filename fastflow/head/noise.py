"""The noise that draws start from."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastflow.common.tensors import as_tensor, slices

# Tables up to this many numbers are kept, since making one costs more than sampling an image.
CACHED_VALUES = 2**18

Noise = str | Tensor | np.ndarray
# The noise of some draws of some images: [draws, state] if they share it. Parts are asked for in
# order, and those of a large table are made only then. Images may be passed over, and the last ones
# may be asked for again.
Source = Callable[[slice, slice], Tensor]


def noise_source(
    noise: Noise, images: int, n: int, width: int, seed: int, device: torch.device
) -> Source:
    if not isinstance(noise, str):
        table = as_tensor(noise)
        if table.shape not in ((n, width), (images, n, width)):
            raise ValueError(
                f"the noise has shape {list(table.shape)}, but n={n} needs [{n}, {width}] or "
                f"[{images}, {n}, {width}]"
            )
        if table.is_cpu and not table.isfinite().all():
            raise ValueError("the noise holds NaN or infinity")
        return lambda rows, span: table[span] if table.ndim == 2 else table[rows, span]

    if noise == "independent":
        return _independent(n, width, seed)
    if noise != "shared":
        raise ValueError(f'noise must be "shared", "independent" or a tensor, not {noise!r}')
    if n * width <= CACHED_VALUES:
        kept = shared_noise(n, width, seed, device)
        return lambda rows, span: kept if _size(span) == n else kept[span]
    engine = _sobol(width, seed)

    @lru_cache(maxsize=1)
    def part(start: int, stop: int) -> Tensor:
        return _normal(engine if start else engine.reset(), stop - start).to(device)

    return lambda rows, span: part(span.start, span.stop)


def noise_of(source: Source, rows: Sequence[int]) -> Source:
    """For some of the images, in rising order."""

    def part(own: slice, span: slice) -> Tensor:
        parts = [source(slice(row, row + 1), span) for row in rows[own]]
        return parts[0] if parts[0].ndim == 2 else torch.cat(parts)

    return part


def _independent(n: int, width: int, seed: int) -> Source:
    generator, reached = np.random.default_rng(seed), 0

    @lru_cache(maxsize=1)
    def state_before(image: int) -> Any:
        for passed in slices(max(0, image - reached) * n * width, 2**20):
            generator.standard_normal(_size(passed), np.float32)
        return generator.bit_generator.state

    def part(rows: slice, span: slice) -> Tensor:
        nonlocal reached
        if not span.start:
            generator.bit_generator.state, reached = state_before(rows.start), rows.stop
        shape = (_size(rows), _size(span), width)
        return torch.from_numpy(generator.standard_normal(shape, np.float32))

    return part


@lru_cache(maxsize=16)
def shared_noise(n: int, width: int, seed: int, device: torch.device) -> Tensor:
    """[n, width] scrambled Sobol points, through the normal quantile. Do not write to it."""
    return _normal(_sobol(width, seed), n).to(device)


def _sobol(width: int, seed: int) -> torch.quasirandom.SobolEngine:
    with torch.device("cpu"):
        return torch.quasirandom.SobolEngine(width, scramble=True, seed=seed)


def _normal(engine: torch.quasirandom.SobolEngine, count: int) -> Tensor:
    # The points lie on a grid that includes 0, whose quantile is infinite.
    points = engine.draw(count, dtype=torch.float64).clamp_(2**-31, 1 - 2**-31)
    # Float32, so that every precision starts from the same numbers.
    return torch.special.ndtri(points).float()


def _size(part: slice) -> int:
    return part.stop - part.start
