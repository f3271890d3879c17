"""Traces a classifier, where a trace can stand for it.

torch's own tracers take seconds, and meanwhile switch cuDNN and oneDNN off for every thread. This
one follows a tensor subclass through two ordinary passes, and so touches nothing that is shared.
"""

import operator
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate
from torch.overrides import BaseTorchFunctionMode

from fastflow.classifier.features import stand_in
from fastflow.common.locks import Lock
from fastflow.common.tensors import shares_memory
from fastflow.engines.base import Unfit
from fastflow.model.model import Model

aten = torch.ops.aten

HOOKED = "it has forward hooks, which a trace would not call"
ONE_BATCH_SIZE = "its trace holds for one batch size alone"
# Held while an engine is prepared, so that two threads do not prepare the same one.
LOCK = Lock(delays_fork=True)
BATCHES = (2, 3)  # the sizes of the two passes; torch takes short cuts for a size of 1
# How a write to a view reaches the tensor that it is a view of.
SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
}

# What hands a tensor's values to Python, or lets them decide a shape.
READERS = {
    *("__array__", "__bool__", "__contains__", "__float__", "__index__", "__int__", "item"),
    *("allclose", "data_ptr", "equal", "is_nonzero", "numpy", "tolist"),
    *("argwhere", "masked_select", "nonzero", "unique"),
}


class Encoder(nn.Module):
    """`Model.encode` as a module of its own, so that a tracer sets no mode on the user's."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model: Any = stand_in(model, training=False)
        self.training = False

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        # Under any mode, MultiheadAttention leaves its fused path, which has no ONNX form.
        with BaseTorchFunctionMode():
            return tuple(output.float() for output in self.model.encode(images))


class _Sealed(Tensor):
    """A tensor whose values, and those of all that is made from it, Python may not see."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        masked = name == "__getitem__" and getattr(args[1], "dtype", None) is torch.bool
        if name in READERS or masked:
            raise Unfit(f"what it runs depends on the image, which it reads with {name}")
        return super().__torch_function__(func, types, args, kwargs)


def has_hooks(classifier: nn.Module) -> bool:
    return any(m._forward_hooks or m._forward_pre_hooks for m in classifier.modules())


def refuse_untraceable(model: Model, pixels: Tensor) -> None:
    """For torch's exporter. `trace` finds the same for itself.

    A comparison of outputs cannot show that a trace misses something: a branch on the pixels may
    be taken by one image in a thousand.
    """
    if has_hooks(model.require_classifier()):
        raise Unfit(HOOKED)
    with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
        model.encode(model.prepare(pixels).as_subclass(_Sealed))


class Trace(NamedTuple):
    """A graph of ATen operators for any batch size, none of them in place.

    What does not depend on the inputs is a constant in it. A tensor's node has `dtype` and `shape`
    in its `meta`, where a size of −k stands for k times the batch size.
    """

    graph: fx.Graph
    constants: dict[str, Tensor]


def trace(module: nn.Module, inputs: Sequence[Tensor], keep: Container[str] | None = None) -> Trace:
    """Operators that are not named in `keep` are split into simpler ones, where torch can."""
    tapes = [_Tape(keep) for _ in BATCHES]
    # In inference mode an operator such as `linear` arrives whole.
    with torch.inference_mode(), torch.autocast(inputs[0].device.type, enabled=False):
        for tape, count in zip(tapes, BATCHES, strict=True):
            given = [tensor[[i % len(tensor) for i in range(count)]] for tensor in inputs]
            outputs = module(*(_Traced.of(x, tape.add(None, (), {}, x), tape) for x in given))
            tape.add(None, tuple(outputs), {}, None)
    merged = _Merged(*tapes)
    return Trace(merged.graph, merged.constants)


@dataclass(eq=False)
class _Call:
    op: Any  # None for an input or the outputs
    args: Any
    kwargs: Any
    meta: dict[str, Any]


@dataclass
class _Tape:
    keep: Container[str] | None
    calls: list[_Call] = field(default_factory=list)

    def add(self, op: Any, args: Any, kwargs: Any, result: Any) -> _Call:
        known = isinstance(result, Tensor)
        meta = {"shape": tuple(result.shape), "dtype": result.dtype} if known else {}
        read = map_aggregate((args, kwargs), _call)
        self.calls.append(_Call(op, *read, meta))
        return self.calls[-1]


class _Traced(Tensor):
    """A tensor that depends on the inputs, with the call that made its present values."""

    value: Tensor
    call: Any
    tape: _Tape
    source: Any = None  # of a view: the tensor that it shows, and that tensor's call at the time
    source_call: Any
    origin: _Call

    @staticmethod
    def of(value: Tensor, call: _Call, tape: _Tape, source: Any = None) -> "_Traced":
        self = value.as_subclass(_Traced)
        self.value, self.call, self.origin, self.tape = value, call, call, tape
        if isinstance(source, _Traced) and shares_memory(value, source.value):
            self.source, self.source_call = source, source.call
        return self

    def is_current(self) -> bool:
        source = self.source
        return source is None or (source.call is self.source_call and source.is_current())

    def read(self) -> _Call:
        if not (isinstance(self.call, _Call) and self.is_current()):
            raise Unfit("it changes a tensor in place, and reads it through another view")
        return self.call

    def write(self, call: Any) -> None:
        self.call, source = call, self.source
        if source is not None:
            changed = object()  # in a way that is not followed, which matters only if it is read
            if self.origin.op in SCATTERS and all(
                isinstance(c, _Call) for c in (call, source.call)
            ):
                args = (source.call, call, *self.origin.args[1:])
                changed = self.tape.add(SCATTERS[self.origin.op], args, {}, source.value)
            source.write(changed)
            self.source_call = changed

    def tolist(self, *_: Any, **__: Any) -> Any:
        raise Unfit("what it runs depends on the image, whose values it reads")

    numpy = data_ptr = __dlpack__ = tolist

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, flat = kwargs or {}, list[Any]()
        map_aggregate((args, kwargs), flat.append)
        tape = next(x.tape for x in flat if isinstance(x, _Traced))
        name, overload = op.__name__.split(".")
        whole = not name.endswith("__") and (tape.keep is None or name.rstrip("_") in tape.keep)
        if not whole and (parts := op.decompose(*args, **kwargs)) is not NotImplemented:
            return parts
        result = op(*map_aggregate(args, _value), **map_aggregate(kwargs, _value))
        first, several = args[0], isinstance(result, tuple | list)
        if not (several or isinstance(result, Tensor)):
            raise Unfit(f"what it runs depends on the image, which it reads with {name}")
        if name.endswith("_") or "out" in kwargs:
            if "out" in kwargs or not isinstance(first, _Traced) or first.shape != result.shape:
                raise Unfit(f"it writes into a tensor with {name}, which a trace cannot follow")
            functional = getattr(getattr(aten, name[:-1]), overload)
            first.write(tape.add(functional, args, kwargs, result))
            return first
        if result is _value(first) and op.namespace == "aten":  # as from dropout
            return first
        call = tape.add(op, args, kwargs, result)
        if not several:
            return _Traced.of(result, call, tape, first)
        return type(result)(
            _Traced.of(part, tape.add(operator.getitem, (call, i), {}, part), tape, first)
            if isinstance(part, Tensor)
            else part
            for i, part in enumerate(result)
        )


def _call(x: Any) -> Any:
    return x.read() if isinstance(x, _Traced) else x


def _value(x: Any) -> Any:
    return x.value if isinstance(x, _Traced) else x


def _per_image(few: Any, more: Any) -> int:
    """k, where a number is k times the batch size in both passes."""
    if not (isinstance(few, int) and few / BATCHES[0] == more / BATCHES[1] == few // BATCHES[0]):
        raise Unfit(ONE_BATCH_SIZE)
    return few // BATCHES[0]


def _shape(few: Sequence[int], more: Sequence[int]) -> tuple[int, ...]:
    return tuple(a if a == b else -_per_image(a, b) for a, b in zip(few, more, strict=True))


class _Merged:
    """One graph from two passes, which may differ only in multiples of the batch size."""

    def __init__(self, few: _Tape, more: _Tape) -> None:
        if [call.op for call in few.calls] != [call.op for call in more.calls]:
            raise Unfit(ONE_BATCH_SIZE)
        self.graph = graph = fx.Graph()
        self.constants: dict[str, Tensor] = {}
        self.nodes: dict[_Call | Tensor, fx.Node] = {}
        self.first_input = few.calls[0]
        for a, b in zip(few.calls, more.calls, strict=True):
            args, kwargs = tuple(self.argument(a.args, b.args)), self.argument(a.kwargs, b.kwargs)
            if a.op is not None:
                node = graph.call_function(a.op, args, kwargs)
            else:
                node = graph.output(args) if args else graph.placeholder(f"input{len(self.nodes)}")
            if a.meta:
                node.meta.update(a.meta, shape=_shape(a.meta["shape"], b.meta["shape"]))
            self.nodes[a] = node
        graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))

    def argument(self, a: Any, b: Any) -> Any:
        if isinstance(a, Tensor) and a not in self.nodes:
            self.nodes[a] = self.constant(a, b)
        if isinstance(a, _Call | Tensor):
            return self.nodes[a]
        if isinstance(a, dict):
            return {key: self.argument(a[key], b[key]) for key in a}
        if isinstance(a, tuple | list):
            return [self.argument(*pair) for pair in zip(a, b, strict=True)]
        return a if a == b else self.times_batch(_per_image(a, b))

    def times_batch(self, k: int) -> fx.Node:
        size = self.graph.call_function(aten.sym_size.int, (self.nodes[self.first_input], 0))
        return self.graph.call_function(operator.mul, (size, k))

    def constant(self, a: Tensor, b: Tensor) -> fx.Node:
        shape = _shape(a.shape, b.shape)
        unit = a[tuple(slice(abs(size)) for size in shape)].detach()
        for whole, count in zip((a, b), BATCHES, strict=True):
            times = [count if size < 0 else 1 for size in shape]
            if not (a.is_set_to(b) or torch.equal(unit.repeat(times), whole)):
                raise Unfit("it gives other values on each pass")
        self.constants[name := f"constant{len(self.constants)}"] = unit
        node = self.graph.get_attr(name)
        if unit.shape != a.shape:  # such as a class token
            repeats = [self.times_batch(1) if size < 0 else 1 for size in shape]
            node = self.graph.call_function(aten.repeat.default, (node, repeats))
        node.meta.update(shape=shape, dtype=a.dtype)
        return node
