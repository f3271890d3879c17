"""Pillow's resize of the part that a crop keeps: the same bits, from csrc/cpu/resize_kernel.h."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from fastflow.inputs.pictures import Picture

try:
    from fastflow import _cpu
except ImportError:
    ISA = None
else:
    ISA = next(iter(_cpu.instruction_sets()), None)

WEIGHT_BITS = 22
LONGEST_SIDE = 2**15  # which bounds the memory of the filters


class Axis(NamedTuple):
    """It is resized to `whole` pixels, of which `kept` stay, from `first` on."""

    whole: int
    first: int
    kept: int


def _triangle(x: np.ndarray) -> np.ndarray:
    return np.maximum(1 - x, 0)


def _cubic(x: np.ndarray) -> np.ndarray:
    far = np.where(x < 2, (((x - 5) * x + 8) * x - 4) * -0.5, 0)
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, far)


def _lanczos(x: np.ndarray) -> np.ndarray:
    return np.where(x < 3, np.sinc(x) * np.sinc(x / 3), 0)


# Each one's reach, and its weight at a distance. The order of their arithmetic is Pillow's.
FILTERS: dict[Image.Resampling, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    Image.Resampling.BILINEAR: (1, _triangle),
    Image.Resampling.BICUBIC: (2, _cubic),
    Image.Resampling.LANCZOS: (3, _lanczos),
}


def resize(picture: Picture, rows: Axis, columns: Axis, kind: Image.Resampling) -> np.ndarray:
    """The upright picture as uint8 [channels, rows.kept, columns.kept]."""
    height, width = picture.shape
    # Some versions of Pillow take the columns of such an image first, which rounds differently.
    tall = height - rows.whole > max(0, 2 * (width - columns.whole)) or height > 100 * width
    usual = picture.image.mode == "RGB" and not tall and max(height, width) <= LONGEST_SIDE
    if ISA and usual and kind in FILTERS and _agrees(ISA, kind):
        return with_kernel(picture, rows, columns, kind, ISA)
    return with_pillow(picture, rows, columns, kind)


def with_pillow(
    picture: Picture,
    rows: Axis,
    columns: Axis,
    kind: Image.Resampling,
    area: tuple[float, float, float, float] | None = None,
) -> np.ndarray:
    whole = picture.upright().resize((columns.whole, rows.whole), kind, area)
    top, left = rows.first, columns.first
    kept = whole.crop((left, top, left + columns.kept, top + rows.kept))
    return np.atleast_3d(np.asarray(kept)).transpose(2, 0, 1)


def with_kernel(
    picture: Picture, rows: Axis, columns: Axis, kind: Image.Resampling, isa: str
) -> np.ndarray:
    """The filters are turned, and not the picture."""
    (height, width), turn = picture.shape, picture.turn
    x = _filter(width, columns, kind, turn.mirrors_x)
    y = _filter(height, rows, kind, turn.mirrors_y)
    return _cpu.resize(isa, picture.words(), turn.transposes, *x, *y)


@cache
def _agrees(isa: str, kind: Image.Resampling) -> bool:
    """Whether the installed Pillow still computes what the kernel does."""
    noise = np.random.default_rng(0).integers(256, size=(23, 61, 3), dtype=np.uint8)
    given = Picture(Image.fromarray(noise)), Axis(37, 0, 37), Axis(19, 0, 19), kind
    return np.array_equal(with_kernel(*given, isa), with_pillow(*given))


@lru_cache(maxsize=256)
def _filter(
    side: int, axis: Axis, kind: Image.Resampling, mirrored: bool
) -> tuple[np.ndarray, np.ndarray]:
    """For each output, the first of its inputs, and their weights in fixed point."""
    outputs = np.arange(axis.first, axis.first + axis.kept)
    if side == axis.whole:
        starts, weights = outputs, np.ones((axis.kept, 1))
    else:
        (reach, weigh), scale = FILTERS[kind], side / axis.whole
        spread, centres = max(scale, 1), (outputs + 0.5) * scale
        firsts = np.maximum((centres - reach * spread + 0.5).astype(int), 0)
        ends = np.minimum((centres + reach * spread + 0.5).astype(int), side)
        taps = (ends - firsts).max()
        starts = np.minimum(firsts, side - taps)
        inputs = starts[:, None] + np.arange(taps)
        weights = weigh(np.abs((inputs - centres[:, None] + 0.5) * (1 / spread)))
        weights *= (inputs >= firsts[:, None]) & (inputs < ends[:, None])
        weights /= weights.cumsum(axis=1)[:, -1:]  # `sum` would add them in another order
    if mirrored:
        starts, weights = side - weights.shape[1] - starts, weights[:, ::-1]
    fixed = weights * 2**WEIGHT_BITS + np.copysign(0.5, weights)
    return starts.astype(np.int32), fixed.astype(np.int32, order="C")
