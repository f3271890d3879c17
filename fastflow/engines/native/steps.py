"""A classifier as the kernels take it: steps for one image. It mirrors csrc/cpu/engine/step.h."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

AXES = 6
VECTOR = 16  # floats in a cache line, and in the widest vector


class Kind(IntEnum):
    """What a step computes. A map is [lines, columns, channels], and its channels are dense."""

    CONVOLUTION = 0  # of the map x, times the gate y of each channel, with the residual z
    WINOGRAD = 1  # the same for a 3 × 3 window at every pixel, with no gate
    MATMUL = 2  # x @ y
    DEPTHWISE = 3  # of the map x by the weights y, with the residual z
    MAX = 4  # over the windows that `bounds` gives
    MEAN = 5  # their sums, each times its `gain`
    MAP = 6  # activation(x * y + z)
    NORM = 7  # a layer norm of the last axis
    SOFTMAX = 8  # of `scale` times the last axis


class Math(IntEnum):
    FLOAT32 = 0
    INT16 = 1
    INT8 = 2


class Activation(IntEnum):
    CLAMP = 0  # between `low` and `high`
    LEAKY = 1  # with the slope `low`
    SIGMOID = 2
    SILU = 3
    TANH = 4
    GELU = 5
    GELU_TANH = 6
    HARDSIGMOID = 7
    HARDSWISH = 8
    RECIPROCAL = 9
    SQRT = 10


class View(NamedTuple):
    """Strided floats of a constant, or of the working memory."""

    constant: np.ndarray | None
    offset: int
    place: int  # where its buffer starts, for each image of a group; 0 if images take turns
    size: int  # from one image's buffer to the next one's
    strides: tuple[int, ...]


@dataclass(eq=False)
class Step:
    """Its operands are tensors while it is built, and `View`s once memory has been planned."""

    kind: Kind
    out: Any
    x: Any = None
    y: Any = None
    z: Any = None
    sizes: tuple[int, ...] = ()  # of `out`
    source: tuple[int, ...] = (1, 1, 1)  # the sizes of the map x
    window: tuple[int, ...] = (1, 1)
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)  # before the first line and column
    dilation: tuple[int, ...] = (1, 1)
    weights: Any = None  # torch's [outputs, inputs, lines, columns], until they are packed
    gain: Any = None
    bias: Any = None
    bounds: Any = None
    activation: Activation = Activation.CLAMP
    low: float = -math.inf
    high: float = math.inf
    scale: float = 1.0
    adds_last: bool = False  # whether z comes after the activation
    math: Math = Math.FLOAT32
    tile: int = 0  # the side of Winograd's output

    @property
    def is_linear(self) -> bool:
        return (self.activation, self.low, self.high) == (Activation.CLAMP, -np.inf, np.inf)


class Layout(NamedTuple):
    early: int  # the steps that take images one at a time, so that their maps stay in cache
    group: int  # the most images that take the other steps together, and share their weights
    early_floats: int
    image_floats: int


class Program(NamedTuple):
    """The first step's `out` takes the pixels. It holds for any precision and instruction set."""

    steps: list[Step]
    outputs: list[tuple[View, int]]
    layout: Layout


def aligned(count: int, dtype: Any = np.float32) -> np.ndarray:
    """Words that start on a cache line, and are followed by one that a kernel may read."""
    room = np.zeros(count + 2 * VECTOR, dtype)
    start = -room.ctypes.data // 4 % VECTOR
    return room[start : start + count]


def readable(values: Any, dtype: Any = np.float32) -> np.ndarray:
    """A copy that a kernel can take."""
    values = np.asarray(values)
    copy = aligned(values.size, dtype).reshape(values.shape)
    copy[...] = values
    return copy
