"""Cached features and taps as the standardised inputs of a regression."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fastflow.classifier.features import coarsen
from fastflow.common.tensors import slices
from fastflow.head.reader import Tap
from fastflow.inference.encoded import EncodedSet

KEPT_VALUES = 2**27  # 512 MB. A larger matrix is made again for each pass.
CHUNK_VALUES = 2**20  # which stay in cache between a pass's two products
LEAST_CHUNK_ROWS = 256  # or a product with many classes would wait for its weights
SAMPLE_ROWS = 4096
# A channel may vary this much less than its layer's usual one before it is no longer scaled up.
# What is left of a dead one is rounding, which is another in each engine.
QUIET = 0.03
MOST_DEVIATIONS = 16  # that a channel which is nearly always zero is scaled to


class Scaling(NamedTuple):
    mean: Tensor
    deviation: Tensor


class Chunk(NamedTuple):
    rows: Tensor  # as `Design.rows` counts them
    inputs: Tensor


def inputs(data: EncodedSet, taps: tuple[Tap, ...], rows: Tensor) -> Tensor:
    """The features and some of the cached taps, on grids no finer. Rows run through all views."""
    where = rows // len(data.labels), rows % len(data.labels)
    parts, start = [data.features[where]], 0
    wanted = {tap[:2]: tap for tap in taps}
    for cached in data.taps:
        if tap := wanted.get(cached[:2]):
            assert data.pooled is not None
            cells = data.pooled[..., start : start + cached.width][where].float()
            square = cells.view(len(rows), cached.channels, cached.grid, cached.grid)
            parts.append(coarsen(square, tap))
        start += cached.width
    return torch.cat(parts, dim=1) if taps else parts[0]


def spaced(rows: Tensor, most: int) -> Tensor:
    """Some from all over, as the data may be sorted."""
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")
    return rows if len(rows) <= most else rows[order[:most].sort().values]


def standardise(data: EncodedSet, taps: tuple[Tap, ...]) -> Scaling:
    """Each channel gets the same variance, and all of them together a variance of 1.

    A channel's cells share a deviation, so a corner that is nearly constant stays quiet.
    """
    sample = inputs(data, taps, spaced(torch.arange(len(data.labels), device="cpu"), SAMPLE_ROWS))
    mean = sample.mean(dim=0)
    # The square of a large feature would overflow, and the sample is too large for float64.
    size = sample.sub_(mean).abs_().amax(dim=0).clamp(min=1e-30)
    peak = size.double().square()
    variance = sample.div_(size).square_().mean(dim=0) * peak
    shapes = [(data.features.shape[2], 1), *((tap.channels, tap.grid**2) for tap in taps)]
    sizes, parts = [channels * cells for channels, cells in shapes], []
    for shape, own, top in zip(shapes, variance.split(sizes), peak.split(sizes), strict=True):
        channel = own.view(shape).mean(dim=1).maximum(top.view(shape).amax(1) / MOST_DEVIATIONS**2)
        varying = own.view(shape).any(dim=1)
        usual = channel[varying].median() if varying.any() else 1
        parts.append((channel + QUIET**2 * usual).repeat_interleave(shape[1]))
    scaled = torch.cat(parts)
    return Scaling(mean, (scaled * (variance / scaled).sum().clamp(min=1)).sqrt().float())


@dataclass(frozen=True, eq=False)
class Design:
    """A matrix with a row for some views of some images, in chunks on the device."""

    data: EncodedSet
    taps: tuple[Tap, ...]
    scaling: Scaling
    rows: Tensor  # view × images + image
    device: torch.device

    @property
    def width(self) -> int:
        return len(self.scaling.mean)

    def take(self, rows: Tensor) -> Tensor:
        found = inputs(self.data, self.taps, rows)
        return found.sub_(self.scaling.mean).div_(self.scaling.deviation).to(self.device)

    def images(self, rows: Tensor) -> Tensor:
        return rows % len(self.data.labels)

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self._kept) if len(self.rows) * self.width <= KEPT_VALUES else self.stream()

    def stream(self) -> Iterator[Chunk]:
        """For a single pass."""
        parts = slices(len(self.rows), max(LEAST_CHUNK_ROWS, CHUNK_VALUES // self.width))
        return (Chunk(self.rows[part], self.take(self.rows[part])) for part in parts)

    @cached_property
    def _kept(self) -> list[Chunk]:
        return list(self.stream())


def all_rows(data: EncodedSet, views: int | None = None) -> Tensor:
    return torch.arange((views or len(data.features)) * len(data.labels), device="cpu")
