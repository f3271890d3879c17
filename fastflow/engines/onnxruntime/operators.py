"""The ONNX form of each ATen operator that image classifiers and the head use.

A rule takes a `graph.Writer` and the operator's arguments, and raises `ValueError` or `TypeError`
for a use that it does not cover. The forms are those that ONNX Runtime's fusions look for.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
END = 2**63 - 1


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _require(condition: Any) -> None:
    if not condition:
        raise ValueError


# Elementwise


def _plain(kind: str) -> Rule:
    return lambda g, *inputs: g(kind, *(g.cast(x, g.dtype) for x in inputs))


def _scaled(kind: str) -> Rule:
    def apply(g: Any, x: Any, y: Any, alpha: float = 1) -> Any:
        y = g.cast(y, g.dtype)
        return g(kind, g.cast(x, g.dtype), y if alpha == 1 else g("Mul", y, alpha))

    return apply


def _comparison(kind: str) -> Rule:
    def apply(g: Any, *pair: Any) -> Any:
        likes = [torch.empty(1, dtype=x.dtype) if hasattr(x, "dtype") else x for x in pair]
        return g(kind, *(g.cast(x, torch.result_type(*likes)) for x in pair))

    return apply


_SAME = "Abs Ceil Cos Div Erf Exp Floor HardSwish Log Mish Mul Neg Pow Reciprocal Relu Round"
RULES |= {kind.lower(): _plain(kind) for kind in f"{_SAME} Sigmoid Sign Sin Sqrt Tanh".split()}
RULES |= {
    "add": _scaled("Add"),
    "sub": _scaled("Sub"),
    "rsub": lambda g, x, y: RULES["sub"](g, y, x),
    "maximum": _plain("Max"),
    "minimum": _plain("Min"),
    "clamp_min": _plain("Max"),
    "clamp_max": _plain("Min"),
    "eq": _comparison("Equal"),
    "ne": lambda g, x, y: g("Not", RULES["eq"](g, x, y)),
    "lt": _comparison("Less"),
    "le": _comparison("LessOrEqual"),
    "gt": _comparison("Greater"),
    "ge": _comparison("GreaterOrEqual"),
    "bitwise_and": _plain("And"),
    "bitwise_or": _plain("Or"),
    "bitwise_not": _plain("Not"),
    "isnan": lambda g, x: g("IsNaN", x),
    "where": lambda g, mask, x, y: g("Where", mask, g.cast(x, g.dtype), g.cast(y, g.dtype)),
    "masked_fill": lambda g, x, mask, value: RULES["where"](g, mask, value, x),
    "rsqrt": lambda g, x: g("Reciprocal", g("Sqrt", x)),
    "addcmul": lambda g, x, y, z, value=1: g(
        "Add", x, g("Mul", y if value == 1 else g("Mul", y, value), z)
    ),
    "silu": lambda g, x: g("Mul", x, g("Sigmoid", x)),
    "hardsigmoid": lambda g, x: g("HardSigmoid", x, alpha=1 / 6),
    "hardtanh": lambda g, x, low=-1, high=1: g("Clip", x, low, high),
    "clamp": lambda g, x, low=None, high=None: g("Clip", x, low, high),
    "leaky_relu": lambda g, x, slope=0.01: g("LeakyRelu", x, alpha=float(slope)),
    "elu": lambda g, x, alpha=1: g("Elu", x, alpha=float(alpha)),
    "softplus": lambda g, x: g("Softplus", x),
    "prelu": lambda g, x, slope: g("PRelu", x, _by_channel(g, slope)),
}


@rule("gelu")
def _gelu(g: Any, x: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        curve = g("Erf", g("Div", x, math.sqrt(2)))
    else:
        cubic = g("Add", x, g("Mul", g("Pow", x, 3), 0.044715))
        curve = g("Tanh", g("Mul", cubic, math.sqrt(2 / math.pi)))
    return g("Mul", g("Mul", x, g("Add", curve, 1)), 0.5)


# Layers


def _by_channel(g: Any, weight: Any) -> Any:
    return g("Reshape", weight, [-1] + [1] * (len(g.shape) - 2))


def _each(sizes: list[int], axes: int = 2) -> list[int]:
    return list(sizes) * (axes // len(sizes))


@rule("convolution")
def _convolution(g: Any, x: Any, weight: Any, bias: Any, *geometry: Any) -> Any:
    stride, padding, dilation = (_each(sizes, len(x.shape) - 2) for sizes in geometry[:3])
    transposed, extra, groups = geometry[3:]
    own = {"kernel_shape": weight.shape[2:], "strides": stride, "pads": padding * 2}
    own |= {"output_padding": _each(extra, len(stride))} if transposed else {}
    inputs = [x, weight] + [bias] * (bias is not None)
    return g(
        "ConvTranspose" if transposed else "Conv", *inputs, dilations=dilation, group=groups, **own
    )


@rule("linear")
def _linear(g: Any, x: Any, weight: Any, bias: Any = None) -> Any:
    if len(x.shape) == 2 and bias is not None:
        return g("Gemm", x, weight, bias, transB=1)
    product = g("MatMul", x, g("Transpose", weight))
    return product if bias is None else g("Add", bias, product)


rule("matmul mm bmm")(_plain("MatMul"))
rule("addmm baddbmm")(lambda g, bias, x, y: g("Add", bias, g("MatMul", x, y)))
rule("softmax")(lambda g, x, dim, dtype=None: g("Softmax", g.cast(x, g.dtype), axis=dim))
rule("log_softmax")(lambda g, x, dim, dtype=None: g("LogSoftmax", g.cast(x, g.dtype), axis=dim))


@rule("scaled_dot_product_attention")
def _attention(g: Any, q: Any, k: Any, v: Any, mask: Any = None, *, scale: Any = None) -> Any:
    *lead, row, column = range(len(k.shape))
    scores = g("MatMul", q, g("Transpose", k, perm=[*lead, column, row]))
    scores = g("Mul", scores, q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        bias = g("Where", mask, 0, -math.inf) if mask.dtype is torch.bool else mask
        scores = g("Add", scores, bias)
    return g("MatMul", g("Softmax", scores, axis=-1), v)


def _or_full(g: Any, weight: Any, shape: Any, value: float) -> Any:
    return weight or torch.full(shape, value, dtype=g.dtype, device="cpu")


@rule("batch_norm")
def _batch_norm(g: Any, x: Any, gain: Any, shift: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    training, _, eps, _ = rest
    _require(not training)
    affine = _or_full(g, gain, mean.shape, 1), _or_full(g, shift, mean.shape, 0)
    return g("BatchNormalization", x, *affine, mean, variance, epsilon=float(eps))


@rule("layer_norm")
def _layer_norm(
    g: Any, x: Any, shape: Any, gain: Any = None, shift: Any = None, eps: float = 1e-5, _: Any = 0
) -> Any:
    affine = _or_full(g, gain, shape, 1), _or_full(g, shift, shape, 0)
    return g("LayerNormalization", x, *affine, axis=-len(shape), epsilon=float(eps))


@rule("group_norm")
def _group_norm(
    g: Any, x: Any, groups: int, gain: Any = None, shift: Any = None, eps: float = 1e-5, _: Any = 0
) -> Any:
    affine = (_or_full(g, None, [groups], value) for value in (1, 0))
    x = g("InstanceNormalization", g("Reshape", x, [0, groups, -1]), *affine, epsilon=float(eps))
    x = _reshape(g, x)
    x = g("Mul", x, _by_channel(g, gain)) if gain else x
    return g("Add", x, _by_channel(g, shift)) if shift else x


def _pool(g: Any, kind: str, x: Any, size: Any, stride: Any, padding: Any, **own: Any) -> Any:
    window = {"kernel_shape": _each(size), "strides": _each(stride or size)}
    return g(kind, x, pads=_each(padding, 4), **window, **own)


@rule("max_pool2d")
def _max_pool(
    g: Any, x: Any, size: Any, stride: Any = (), pad: Any = (0,), gap: Any = (1,), ceil: int = 0
) -> Any:
    return _pool(g, "MaxPool", x, size, stride, pad, dilations=_each(gap), ceil_mode=ceil)


@rule("avg_pool2d")
def _average_pool(
    g: Any, x: Any, size: Any, stride: Any = (), pad: Any = (0,), ceil: int = 0, padded: int = 1
) -> Any:
    return _pool(g, "AveragePool", x, size, stride, pad, ceil_mode=ceil, count_include_pad=padded)


@rule("adaptive_avg_pool2d")
def _adaptive_pool(g: Any, x: Any, size: Any) -> Any:
    if list(size) == [1, 1] or g.shape == x.shape:
        return x if g.shape == x.shape else g("GlobalAveragePool", x)
    window = _factors(x.shape, g.shape)
    return _average_pool(g, x, window) if window else _resample(g, x, size)


@rule("upsample_nearest2d")
def _nearest(g: Any, x: Any, *options: Any) -> Any:
    if not (factors := _factors(g.shape, x.shape)):
        return _resample(g, x, *options)
    own = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return g("Resize", x, None, g.cast([1, 1, *factors], torch.float32), **own)


def _factors(large: Any, small: Any) -> list[int] | None:
    """How many times one map's sides go into another's, if they do so evenly."""
    pairs = [divmod(a, b) for a, b in zip(large[-2:], small[-2:], strict=True)]
    return None if any(rest for _, rest in pairs) else [factor for factor, _ in pairs]


@rule("upsample_bilinear2d upsample_bicubic2d")
def _resample(g: Any, x: Any, *options: Any) -> Any:
    """Rows and columns are each mixed by a matrix, which torch's own operator gives."""
    height, width = x.shape[2:]
    rows = torch.eye(height, device="cpu")[:, None, :, None].expand(-1, 1, -1, width)
    columns = torch.eye(width, device="cpu")[:, None, None].expand(-1, 1, height, -1)
    x = g("MatMul", x, g.node.target(columns, *options)[:, 0, 0])
    return g("MatMul", g.node.target(rows, *options)[:, 0, :, 0].T, x)


# Shapes


@rule("view reshape flatten unflatten squeeze unsqueeze _unsafe_view")
def _reshape(g: Any, x: Any, *_: Any) -> Any:
    fixed = sum(size < 0 for size in g.shape) <= 1
    return g("Reshape", x, [max(size, -1) for size in g.shape] if fixed else g.sizes(g.shape))


def _spread(g: Any, x: Any) -> Any:
    return g("Expand", g.cast(x, g.dtype), g.sizes(g.shape))


rule("clone contiguous detach alias to _to_copy")(lambda g, x, *_, **__: g.cast(x, g.dtype))
rule("expand")(lambda g, x, *_, **__: _spread(g, x))
rule("copy fill full_like")(lambda g, x, value, *_, **__: _spread(g, value))
rule("zero zeros_like new_zeros empty_like new_empty")(lambda g, *_, **__: _spread(g, 0))
rule("ones_like new_ones")(lambda g, *_, **__: _spread(g, 1))
rule("permute")(lambda g, x, dims: g("Transpose", x, perm=[dim % len(dims) for dim in dims]))
rule("cat")(lambda g, xs, dim=0: g("Concat", *(g.cast(x, g.dtype) for x in xs), axis=dim))
rule("stack")(lambda g, xs, dim=0: g("Concat", *(g("Unsqueeze", x, [dim]) for x in xs), axis=dim))
rule("select")(lambda g, x, dim, index: g("Gather", x, g.cast(index, torch.int64), axis=dim))
rule("index_select")(lambda g, x, dim, index: g("Gather", x, index, axis=dim))
rule("gather")(lambda g, x, dim, index: g("GatherElements", x, index, axis=dim))
rule("flip")(
    lambda g, x, dims: g("Slice", x, *([k] * len(dims) for k in (-1, -END)), dims, [-1] * len(dims))
)
rule("scatter_add")(
    lambda g, x, dim, index, y: g("ScatterElements", x, index, y, axis=dim, reduction="add")
)


@rule("repeat")
def _repeat(g: Any, x: Any, _: Any) -> Any:
    shape = [1] * (len(g.shape) - len(x.shape)) + list(x.shape)
    x = g("Expand", x, [1] * len(shape)) if len(shape) > len(x.shape) else x
    return g("Tile", x, g.sizes([new // old for new, old in zip(g.shape, shape, strict=True)]))


@rule("transpose")
def _transpose(g: Any, x: Any, first: int, second: int) -> Any:
    order = list(range(len(x.shape)))
    order[first], order[second] = order[second], order[first]
    return g("Transpose", x, perm=order)


@rule("slice")
def _slice(g: Any, x: Any, dim: int = 0, start: Any = 0, end: Any = END, step: int = 1) -> Any:
    if g.shape == x.shape:
        return x
    return g("Slice", x, [start or 0], [END if end is None else end], [dim], [step])


@rule("slice_scatter")
def _slice_scatter(
    g: Any, x: Any, y: Any, dim: int = 0, start: Any = 0, end: Any = END, step: int = 1
) -> Any:
    if y.shape == x.shape:
        return y
    size = x.shape[dim]
    order = torch.arange(size, device="cpu")
    order[start:end:step] = size + torch.arange(len(order[start:end:step]), device="cpu")
    return g("Gather", g("Concat", x, y, axis=dim), order, axis=dim)


@rule("select_scatter")
def _select_scatter(g: Any, x: Any, y: Any, dim: int, index: int) -> Any:
    return _slice_scatter(g, x, g("Unsqueeze", y, [dim]), dim, index, index + 1 or END)


@rule("index")
def _index(g: Any, x: Any, indices: Any) -> Any:
    ((dim, index),) = ((dim, index) for dim, index in enumerate(indices) if index)
    _require(index.dtype is torch.int64)
    return g("Gather", x, index, axis=dim)


@rule("split split_with_sizes")
def _split(g: Any, x: Any, sizes: Any, dim: int = 0) -> Any:
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[dim] - start) for start in range(0, x.shape[dim], sizes)]
    return g("Split", x, sizes, axis=dim, outputs=len(sizes))


@rule("unbind")
def _unbind(g: Any, x: Any, dim: int = 0) -> Any:
    return [g("Squeeze", part, [dim]) for part in _split(g, x, 1, dim)]


@rule("roll")
def _roll(g: Any, x: Any, shifts: Any, dims: Any) -> Any:
    for shift, dim in zip(shifts, dims, strict=True):
        _require(g.shape[dim] > 0)
        cut = [-shift % g.shape[dim]]
        x = g("Concat", g("Slice", x, cut, [END], [dim]), g("Slice", x, [0], cut, [dim]), axis=dim)
    return x


@rule("unfold")
def _unfold(g: Any, x: Any, dim: int, size: int, step: int) -> Any:
    dim, axes = dim % len(x.shape), range(len(g.shape))
    windows = g(
        "Gather", x, torch.arange(x.shape[dim], device="cpu").unfold(0, size, step), axis=dim
    )
    return g("Transpose", windows, perm=[*axes[: dim + 1], *axes[dim + 2 :], dim + 1])


@rule("im2col")
def _im2col(g: Any, x: Any, *geometry: Any) -> Any:
    """torch's own operator says where each pixel goes. Place 0 holds the padding."""
    height, width = x.shape[2:]
    places = torch.arange(1.0, height * width + 1, device="cpu").view(1, height, width)
    pixels = g("Pad", g("Reshape", x, [0, 0, -1]), [0, 0, 1, 0, 0, 0])
    return _reshape(g, g("Gather", pixels, g.node.target(places, *geometry).long(), axis=2))


@rule("col2im")
def _col2im(g: Any, x: Any, size: Any, window: Any, gap: Any, pad: Any, stride: Any) -> Any:
    return g("Col2Im", x, size, window, dilations=gap, pads=_each(pad, 4), strides=stride)


@rule("pad constant_pad_nd")
def _pad(g: Any, x: Any, pads: Any, mode: Any = "constant", value: Any = None) -> Any:
    if not any(pads):
        return x
    mode, value = (mode, value) if isinstance(mode, str) else ("constant", mode)
    mode = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}[mode]
    pads = [*pads, *[0] * (2 * len(x.shape) - len(pads))]
    return g("Pad", x, pads[-2::-2] + pads[::-2], value or 0, mode=mode)


# Reductions


def _reduction(kind: str) -> Rule:
    def apply(g: Any, x: Any, dims: Any = None, keep: bool = False, dtype: Any = None) -> Any:
        return g(kind, g.cast(x, g.dtype), dims or None, keepdims=keep)

    return apply


RULES |= {"mean": _reduction("ReduceMean"), "sum": _reduction("ReduceSum")}
RULES |= {"amax": _reduction("ReduceMax"), "amin": _reduction("ReduceMin")}
rule("argmax")(lambda g, x, dim, keep=False: g("ArgMax", x, axis=dim, keepdims=keep))
rule("topk")(lambda g, x, k, dim=-1: g("TopK", x, [k], axis=dim, outputs=2))
rule("sort")(lambda g, x, dim=-1: g("TopK", x, [x.shape[dim]], axis=dim, largest=0, outputs=2))


@rule("max")
def _max(g: Any, x: Any, dim: int, keep: bool = False) -> Any:
    return [g("ReduceMax", x, [dim], keepdims=keep), RULES["argmax"](g, x, dim, keep)]


@rule("linalg_vector_norm")
def _norm(g: Any, x: Any, order: Any = 2, *rest: Any) -> Any:
    return _reduction({1: "ReduceL1", 2: "ReduceL2"}[order])(g, x, *rest)


@rule("var")
def _variance(
    g: Any, x: Any, dims: Any, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Any:
    _require(all(x.shape[dim] > 0 for dim in dims))
    count = math.prod(x.shape[dim] for dim in dims) - (
        unbiased if correction is None else correction
    )
    centred = g("Sub", x, g("ReduceMean", x, dims))
    return g("Div", g("ReduceSumSquare", centred, dims, keepdims=keepdim), count)


rule("std")(lambda g, *args, **options: g("Sqrt", _variance(g, *args, **options)))
