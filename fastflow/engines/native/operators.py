"""The steps of each ATen operator that the kernels cover.

A rule takes a `Builder` and the operator's arguments, and raises `ValueError` or `TypeError` for a
use that it does not cover.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastflow.engines.native.builder import Builder, from_map, require
from fastflow.engines.native.steps import AXES, VECTOR, Activation, Kind

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
# These only change strides, so torch itself runs them.
VIEWS = {"expand", "permute", "select", "slice", "split", "split_with_sizes", "transpose", "unbind"}


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


# Elementwise


def _activation(kind: Activation) -> Rule:
    return lambda b, x: b.activate(x, kind)


_PLAIN = ("sigmoid", "silu", "tanh", "hardsigmoid", "hardswish", "reciprocal", "sqrt")
RULES |= {name: _activation(Activation[name.upper()]) for name in _PLAIN}
RULES |= {
    "relu": lambda b, x: _clamp(b, x, 0),
    "hardtanh": lambda b, x, low=-1, high=1: _clamp(b, x, low, high),
    "leaky_relu": lambda b, x, slope=0.01: b.activate(x, Activation.LEAKY, slope),
    "gelu": lambda b, x, approximate="none": b.activate(
        x, Activation.GELU if approximate == "none" else Activation.GELU_TANH
    ),
    "rsqrt": lambda b, x: RULES["reciprocal"](b, RULES["sqrt"](b, x)),
    "mul": Builder.multiply,
    "neg": lambda b, x: b.multiply(x, -1),
    "add": lambda b, x, y, alpha=1: b.add(x, y) if alpha == 1 else b.map(y, alpha, x),
    "sub": lambda b, x, y, alpha=1: RULES["add"](b, x, y, -alpha),
    "rsub": lambda b, x, y: b.map(x, -1, y),
    "addcmul": lambda b, x, y, z: b.map(y, z, x),
}


@rule("clamp clamp_min")
def _clamp(b: Builder, x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    require(not any(isinstance(bound, Tensor) for bound in (low, high)))
    bounds = -math.inf if low is None else low, math.inf if high is None else high
    return b.activate(x, Activation.CLAMP, *bounds)


@rule("div")
def _divide(b: Builder, x: Any, y: Any) -> Tensor:
    return b.multiply(x, RULES["reciprocal"](b, b.map(y)) if b.varies(y) else 1 / y)


@rule("pow")
def _power(b: Builder, x: Tensor, exponent: Any) -> Tensor:
    require(isinstance(exponent, int | float) and exponent in (2, 3))
    return b.map(x, x if exponent == 2 else b.map(x, x))


@rule("prelu")
def _prelu(b: Builder, x: Tensor, slope: Tensor) -> Tensor:
    b.close(x)
    return b.map(_clamp(b, x, None, 0), _along_channels(x, slope), _clamp(b, x, 0))


def _along_channels(x: Tensor, values: Tensor) -> Tensor:
    return values.view([-1] + [1] * (x.ndim - 2))


@rule("batch_norm")
def _batch_norm(
    b: Builder, x: Tensor, gain: Any, shift: Any, mean: Any, variance: Any, *rest: Any
) -> Tensor:
    training, _, eps, _ = rest
    require(not (training or any(map(b.varies, (gain, shift, mean, variance)))))
    gain = (variance + eps).rsqrt() * (1 if gain is None else gain)
    shift = (0 if shift is None else shift) - mean * gain
    return b.add(b.multiply(x, _along_channels(x, gain)), _along_channels(x, shift))


# Layers with weights


def _weighted(
    b: Builder, kind: Kind, out: Tensor, x: Tensor, weight: Tensor, bias: Any, **fields: Any
) -> None:
    require(not (b.varies(weight) or b.varies(bias)))
    gain = weight.new_ones(len(weight))
    own = {"weights": weight, "gain": gain, "bias": 0 * gain if bias is None else bias}
    b.emit(kind, out, x, source=tuple(x.shape), window=tuple(weight.shape[2:]), **own, **fields)


def _pair(sizes: Any) -> tuple[int, ...]:
    return tuple(sizes) * (2 // len(sizes))


@rule("convolution")
def _convolution(b: Builder, x: Tensor, weight: Tensor, bias: Any, *geometry: Any) -> Tensor:
    transposed, _, groups = geometry[3:]
    if x.ndim == 3:  # as one line
        own = ([unit, *sizes] for unit, sizes in zip((1, 0, 1), geometry, strict=False))
        b.shape = (*b.shape[:2], 1, b.shape[2])
        return _convolution(b, x[:, :, None], weight[:, :, None], bias, *own, *geometry[3:])[
            :, :, 0
        ]
    require(x.ndim == 4 and not transposed)
    stride, padding, dilation = map(_pair, geometry[:3])
    x, top, left = b.padded.get(x, (x, 0, 0))
    fields: dict[str, Any] = {"stride": stride, "dilation": dilation}
    fields["padding"] = padding[0] + top, padding[1] + left
    out = b.new_map(*b.shape[1:])
    if groups == x.shape[1] == len(weight) > 1:
        _weighted(b, Kind.DEPTHWISE, out, b.as_map(x), weight, bias, **fields)
    elif groups == 1:
        x, gate = _ungated(b, x) if weight.shape[2:] == (1, 1) else (x, None)
        _weighted(b, Kind.CONVOLUTION, out, b.as_map(x), weight, bias, y=gate, **fields)
    else:
        weight, groups = _wider_groups(weight, groups)
        biases = [None] * groups if bias is None else bias.chunk(groups)
        maps = out.chunk(groups, 2), b.as_map(x).chunk(groups, 2)
        for part in zip(*maps, weight.chunk(groups), biases, strict=True):
            _weighted(b, Kind.CONVOLUTION, *part, **fields)
    return from_map(out)


def _wider_groups(weight: Tensor, groups: int) -> tuple[Tensor, int]:
    """Neighbouring groups as one, with zeros between them, until their outputs fill a vector."""
    outputs = len(weight) // groups
    joined = max(k for k in range(1, max(1, VECTOR // outputs) + 1) if groups % k == 0)
    own = torch.eye(joined, dtype=weight.dtype, device="cpu").repeat_interleave(outputs, dim=0)
    wider = own.repeat(groups // joined, 1)[:, :, None, None, None] * weight[:, None]
    return wider.flatten(1, 2), groups // joined


def _ungated(b: Builder, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """A map and its gate for each channel, if `x` is their product, as after a squeeze-excite."""
    b.shape = tuple(x.shape)
    step = b.maker(x, Kind.MAP)
    if step and step.out is x and step.is_linear and step.z is None:
        for own, gate in ((step.x, step.y), (step.y, step.x)):
            if b.varies(own) and b.varies(gate) and gate.stride()[1:] == (1, 0, 0):
                return own, gate[0, :, 0, 0]
    return x, None


@rule("linear")
def _linear(b: Builder, x: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    rows = b.rows(b.reshape(x, [1, -1, x.shape[-1]]))
    out = b.new([1, rows.shape[1], len(weight)])
    _weighted(b, Kind.CONVOLUTION, out, rows, weight[:, :, None, None], bias)
    return out.view(*x.shape[:-1], len(weight))


@rule("matmul mm bmm")
def _matmul(b: Builder, x: Tensor, y: Tensor, new: Rule | None = None) -> Tensor:
    if y.ndim == 2 and not b.varies(y):
        return _linear(b, x, y.T)
    require(min(x.ndim, y.ndim) >= 2 and max(x.ndim, y.ndim) <= AXES)
    lead = torch.broadcast_tensors(x[..., 0, 0], y[..., 0, 0])[0].shape
    x, y = (own.expand(*lead, -1, -1) for own in (b.rows(x), y))
    out = (new or b.new)([*lead, x.shape[-2], y.shape[-1]])
    b.emit(Kind.MATMUL, out, x, y=y, source=(1, 1, x.shape[-1]))
    return out


@rule("scaled_dot_product_attention")
def _attention(
    b: Builder, q: Tensor, k: Tensor, v: Tensor, mask: Any = None, *, scale: Any = None
) -> Tensor:
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = _matmul(b, q, k.transpose(-1, -2), new=partial(_on_cache_lines, b))
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, -math.inf)
    if mask is not None or scale <= 0:
        scores, scale = b.map(scores, scale, mask), 1.0
    # The heads of a token lie together, as they do in `q` and as the next layer takes them.
    like = q if q.ndim == scores.ndim and q.stride(-1) == 1 and min(q.stride()) > 0 else None
    scores = b.rows(scores)
    b.emit(Kind.SOFTMAX, scores, scores, scale=scale)
    return _matmul(b, scores, v, partial(b.new, like=like))


def _on_cache_lines(b: Builder, shape: list[int]) -> Tensor:
    return b.new([*shape[:-1], -(-shape[-1] // VECTOR) * VECTOR])[..., : shape[-1]]


def _rowwise(b: Builder, kind: Kind, x: Tensor, **fields: Any) -> Tensor:
    require(x.ndim <= AXES)
    out = b.new(x.shape)
    b.emit(kind, out, b.rows(x), **fields)
    return out


@rule("softmax")
def _softmax(b: Builder, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return _rowwise(b, Kind.SOFTMAX, x.transpose(dim, -1)).transpose(dim, -1)


@rule("layer_norm")
def _layer_norm(
    b: Builder,
    x: Tensor,
    shape: Any,
    gain: Any = None,
    shift: Any = None,
    eps: float = 1e-5,
    _: Any = 0,
) -> Tensor:
    require(not (b.varies(gain) or b.varies(shift)))
    ones = torch.ones(math.prod(shape), dtype=torch.float32, device="cpu")
    gain, shift = ones if gain is None else gain, 0 * ones if shift is None else shift
    rows = b.reshape(x, [*x.shape[: -len(shape)], -1])
    return _rowwise(b, Kind.NORM, rows, gain=gain, bias=shift, scale=eps).view(x.shape)


# Pools and sums


def _pool(
    b: Builder, kind: Kind, x: Tensor, windows: list[list[range]], gain: Any = None
) -> Tensor:
    """Of a map. `windows` has those of the lines and those of the columns."""
    out = b.new_map(x.shape[2], *map(len, windows))
    sides = zip(windows, x.shape, strict=False)
    bounds = [(max(own.start, 0), min(own.stop, side)) for axis, side in sides for own in axis]
    b.emit(kind, out, x, gain=gain, bounds=torch.tensor(bounds, dtype=torch.int32, device="cpu"))
    return from_map(out)


def _sliding(b: Builder, size: Any, stride: Any, padding: Any) -> list[list[range]]:
    axes = zip(b.shape[2:], _pair(size), _pair(stride or size), _pair(padding), strict=True)
    return [
        [range(i * step - pad, i * step - pad + side) for i in range(count)]
        for count, side, step, pad in axes
    ]


def _mean_pool(b: Builder, x: Tensor, windows: list[list[range]], pool: Rule) -> Tensor:
    """torch's own `pool` of ones says what each window's sum is divided by."""
    ones = x.new_ones(1, *x.shape[2:])
    down, across = (
        x.new_tensor([min(own.stop, side) - max(own.start, 0) for own in axis])
        for axis, side in zip(windows, x.shape[2:], strict=True)
    )
    return _pool(b, Kind.MEAN, b.as_map(x), windows, pool(ones)[0] / down.outer(across))


@rule("max_pool2d")
def _max_pool(
    b: Builder, x: Tensor, size: Any, stride: Any = (), pad: Any = (0,), gap: Any = (1,), _: Any = 0
) -> Tensor:
    require(set(gap) == {1})
    return _pool(b, Kind.MAX, b.as_map(x), _sliding(b, size, stride, pad))


@rule("avg_pool2d")
def _average_pool(
    b: Builder, x: Tensor, size: Any, stride: Any = (), pad: Any = (0,), *rest: Any
) -> Tensor:
    def pool(ones: Tensor) -> Tensor:
        return torch.ops.aten.avg_pool2d(ones, size, stride, pad, *rest)

    require(x.ndim == 4)
    return _mean_pool(b, x, _sliding(b, size, stride, pad), pool)


@rule("adaptive_avg_pool2d")
def _adaptive_pool(b: Builder, x: Tensor, size: Any) -> Tensor:
    windows = [
        [range(i * side // count, -(-(i + 1) * side // count)) for i in range(count)]
        for side, count in zip(x.shape[2:], size, strict=True)
    ]
    return _mean_pool(b, x, windows, lambda ones: ones.new_ones(1, *size))


@rule("sum")
def _sum(b: Builder, x: Tensor, dims: Any, *_: Any, mean: bool = False, **__: Any) -> Tensor:
    summed = sorted(dim % x.ndim for dim in dims)
    count = math.prod(x.shape[dim] for dim in summed)
    order = summed + [dim for dim in range(x.ndim) if dim not in summed]
    rows = b.rows(b.reshape(x.permute(order), [1, count, -1]))
    gain = x.new_full([1], 1 / count if mean else 1)
    return _pool(b, Kind.MEAN, rows, [[range(1)], [range(count)]], gain).view(b.shape)


rule("mean")(lambda b, x, dims, *_, **__: _sum(b, x, dims, mean=True))


@rule("linalg_vector_norm")
def _norm(b: Builder, x: Tensor, order: Any, dims: Any, *_: Any, **__: Any) -> Tensor:
    require(order == 2)
    return RULES["sqrt"](b, _sum(b, b.map(x, x), dims))


# Shapes

rule("clone contiguous detach alias to _to_copy")(lambda b, x, *_, **__: x)
rule("view reshape flatten unflatten squeeze unsqueeze _unsafe_view")(
    lambda b, x, *_: b.reshape(x, b.shape)
)
rule("stack")(lambda b, xs, dim=0: _concatenate(b, [x.unsqueeze(dim) for x in xs], dim))


@rule("cat")
def _concatenate(b: Builder, xs: list[Tensor], dim: int = 0) -> Tensor:
    xs = [x for x in xs if x.numel()]
    out = b.new(b.shape, max(filter(b.varies, xs), key=Tensor.numel))
    for x, part in zip(xs, out.split([x.shape[dim] for x in xs], dim), strict=True):
        b.map(x, out=part)
    return out


@rule("roll")
def _roll(b: Builder, x: Tensor, shifts: Any, dims: Any) -> Tensor:
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = _concatenate(b, list(x.tensor_split([cut], dim))[::-1], dim)
    return x


@rule("pad constant_pad_nd")
def _pad(b: Builder, x: Tensor, pads: Any, mode: Any = "constant", value: Any = None) -> Tensor:
    if not any(pads):
        return x
    mode, value = (mode, value) if isinstance(mode, str) else ("constant", mode)
    require(mode == "constant" and min(pads) >= 0)
    out = inner = b.map(value or 0, out=b.new(b.shape, x))
    for axis, before in enumerate(pads[::2], start=1):
        inner = inner.narrow(-axis, before, x.shape[-axis])
    b.map(x, out=inner)
    b.close(out)
    if x.ndim == 4 and len(pads) == 4 and not value:
        b.padded[out] = x, pads[2], pads[0]
    return out
