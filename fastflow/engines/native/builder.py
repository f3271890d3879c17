"""Collects the steps of one image, and fuses each operator into the last step where it can.

An activation is a tensor whose values are never set. torch's own views of it work out the strides.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastflow.engines.native.steps import AXES, Activation, Kind, Step

WEIGHTED = (Kind.CONVOLUTION, Kind.DEPTHWISE)
CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def require(condition: Any) -> None:
    if not condition:
        raise ValueError


def buffer_of(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


class Builder:
    """What the rules write with. `shape` is that of the operator in hand."""

    shape: tuple[int, ...]

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.buffers: dict[int, Tensor] = {}
        # The steps whose output only the next operator reads, so that it may still be changed.
        self.open: dict[int, Step] = {}
        # For each map that is another with zeros around it: that map, and the zeros before it.
        self.padded: dict[Tensor, tuple[Tensor, int, int]] = {}

    def new(self, shape: Sequence[int], like: Tensor | None = None) -> Tensor:
        """Dense, with its axes in the order that `like` has in memory."""
        require(min(shape, default=1) > 0)
        order = list(range(len(shape))) if like is None else _order(like)
        made = torch.empty_permuted(shape, order, dtype=torch.float32, device="cpu")
        self.buffers[buffer_of(made)] = made
        return made

    def varies(self, x: Any) -> bool:
        """Whether it depends on the image."""
        return isinstance(x, Tensor) and buffer_of(x) in self.buffers

    def is_whole(self, x: Any) -> bool:
        """Whether it is a view of all of an activation, so that images lie end to end in it."""
        if not (self.varies(x) and x.numel() == self.buffers[buffer_of(x)].numel()):
            return False
        return x.permute(_order(x)).is_contiguous()

    def emit(self, kind: Kind, out: Tensor, x: Any, **fields: Any) -> Step:
        step = Step(kind, out, x, **fields)
        self.close(step.x, step.y, step.z)
        self.steps.append(step)
        if self.is_whole(out):
            self.open[buffer_of(out)] = step
        return step

    def close(self, *values: Any) -> None:
        for x in filter(self.varies, values):
            self.open.pop(buffer_of(x), None)

    def maker(self, x: Any, *kinds: Kind) -> Step | None:
        """The open step of one of these kinds, if `x` is all of its output and `shape` is x's."""
        step = self.open.get(buffer_of(x)) if self.is_whole(x) else None
        return step if step and step.kind in kinds and x.shape == self.shape else None

    # Elementwise

    def map(self, x: Any, y: Any = None, z: Any = None, out: Tensor | None = None) -> Tensor:
        """x * y + z as a step of its own."""
        operands: list[Any] = [None if v is None else _as_floats(v) for v in (x, y, z)]
        if out is None:
            given = [v for v in operands if v is not None]
            shape = torch.broadcast_tensors(*given)[0].shape
            like = max(given, key=lambda v: (self.varies(v), v.numel()))
            out = self.new(shape, like.expand(shape))
        x, y, z = (None if v is None else v.expand(out.shape) for v in operands)
        self.emit(Kind.MAP, out, x, y=y, z=z)
        return out

    def multiply(self, x: Any, y: Any) -> Tensor:
        x, y = (x, y) if self.varies(x) else (y, x)
        step = self.maker(x, *WEIGHTED)
        if step and step.is_linear and step.z is None and (gain := self._by_channel(step, x, y)):
            step.gain, step.bias = step.gain * gain[0], step.bias * gain[0]
            return x
        return self.map(x, y)

    def add(self, x: Any, y: Any) -> Tensor:
        if self.varies(x) and self.varies(y) and buffer_of(x) == buffer_of(y):
            return self.map(x, None, y)
        for own, other in ((x, y), (y, x)):
            step = self.maker(own, *WEIGHTED, Kind.MAP)
            if step is None or step.z is not None:
                continue
            if step.kind is Kind.MAP:
                if not (step.is_linear and _same_layout(own, step.out)):
                    continue
                step.z = _as_floats(other).expand(own.shape)
            elif step.is_linear and (bias := self._by_channel(step, own, other)):
                step.bias = step.bias + bias[0]
                return own
            elif self.is_whole(other) and _same_layout(own, other):
                step.z = other.as_strided(step.out.shape, step.out.stride())
                step.adds_last = not step.is_linear
            else:
                continue
            self.close(other)
            self.steps.remove(step)  # to after the steps that make `other`
            self.steps.append(step)
            return own
        return self.map(x, None, y)

    def activate(
        self, x: Tensor, activation: Activation, low: float = -math.inf, high: float = math.inf
    ) -> Tensor:
        step = self.maker(x, *WEIGHTED, Kind.MAP)
        if step is None or not step.is_linear:
            x = self.map(x)
            step = self.steps[-1]
        step.activation, step.low, step.high = activation, float(low), float(high)
        return x

    def _by_channel(self, step: Step, x: Tensor, given: Any) -> list[Tensor]:
        """[a value for each of the step's channels], if `given` is a constant that is no more."""
        if self.varies(given):
            return []
        values, channels = _as_floats(given).expand(x.shape), step.out.shape[-1]
        axes = [i for i, size in enumerate(x.shape) if size > 1 and values.stride(i)]
        if any((x.shape[i], x.stride(i)) != (channels, 1) for i in axes):
            return []
        return [values.as_strided([channels], [values.stride(axes[0]) if axes else 0])]

    # Layouts

    def dense(self, x: Tensor) -> Tensor:
        return x if x.is_contiguous() and self.varies(x) else self.map(x, out=self.new(x.shape))

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        try:
            return x.view(shape)
        except RuntimeError:
            return self.dense(x).view(shape)

    def rows(self, x: Tensor) -> Tensor:
        """With a dense last axis."""
        return x if self.varies(x) and (x.stride(-1) == 1 or x.shape[-1] == 1) else self.dense(x)

    def as_map(self, x: Tensor) -> Tensor:
        """[lines, columns, channels], of a [1, channels, lines, columns] tensor."""
        require(x.ndim == 4 and len(x) == 1)
        return self.rows(x.permute(CHANNELS_LAST)[0])

    def new_map(self, channels: int, lines: int, columns: int) -> Tensor:
        return self.new([lines, columns, channels])


def from_map(x: Tensor) -> Tensor:
    return x[None].permute(CHANNELS_FIRST)


def _as_floats(x: Any) -> Tensor:
    return torch.as_tensor(x, dtype=torch.float32, device="cpu")


def _order(x: Tensor) -> list[int]:
    """The axes from the outermost in memory. One that is broadcast counts as outermost."""
    return sorted(range(x.ndim), key=lambda i: -(x.stride()[i] or math.inf))


def _same_layout(x: Tensor, y: Tensor) -> bool:
    pairs = zip(x.shape, x.stride(), y.stride(), strict=False)
    return x.shape == y.shape and all(size == 1 or a == b for size, a, b in pairs)


def merged_axes(views: Sequence[Tensor]) -> tuple[list[int], list[list[int]]]:
    """The fewest axes that go through tensors of one shape, in the order of the first one's memory.

    Returns their sizes, and each tensor's strides. The first is dense along the last axis.
    """
    sizes: list[int] = []
    strides: list[list[int]] = []
    for axis in _order(views[0]):
        size, own = views[0].shape[axis], [view.stride(axis) for view in views]
        if size == 1:
            continue
        if strides and strides[-1] == [stride * size for stride in own]:
            size *= sizes.pop()
            strides.pop()
        sizes.append(size)
        strides.append(own)
    if not strides or strides[-1][0] != 1:
        sizes.append(1)
        strides.append([1] * len(views))
    require(len(sizes) <= AXES)
    return sizes, [list(own) for own in zip(*strides, strict=True)]
