"""Writes a trace as an ONNX graph."""

import contextlib
import operator
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fastflow.common.onnx import OPSET, from_program
from fastflow.engines import tracing
from fastflow.engines.base import Unfit, first_line
from fastflow.engines.onnxruntime.operators import RULES

IR_VERSION = 8
TYPES = {torch.float32: 1, torch.uint8: 2, torch.int32: 6, torch.int64: 7, torch.bool: 9}
TYPES |= {torch.float16: 10, torch.float64: 11}
# For each type of attribute, its field and its code.
ATTRIBUTES = {float: (2, 1), int: (3, 2), bool: (3, 2), str: (4, 3)}
INTEGERS = (8, 7)

Message = dict[int, Any]  # by the numbers of its fields in onnx.proto


class Value(NamedTuple):
    """A tensor in the graph, with the shape and type of its node in the trace."""

    name: str
    shape: tuple[int, ...] = ()
    dtype: Any = None


class Writer:
    """What the rules write with. `node` is the one in hand, with its `shape` and `dtype`."""

    node: fx.Node
    shape: tuple[int, ...]
    dtype: Any

    def __init__(self, first_input: str) -> None:
        self.first_input = Value(first_input)
        self.nodes: list[Message] = []
        self.constants: list[Message] = []

    def __call__(self, kind: str, *inputs: Any, outputs: int = 0, **attributes: Any) -> Any:
        """Adds a node. A bare number among its inputs takes the output's type, and a list int64."""
        names = ["" if x is None else self.cast(x, None).name for x in inputs]
        name, own = f"{kind}{len(self.nodes)}", []
        for key, value in attributes.items():
            field, code = ATTRIBUTES.get(type(value), INTEGERS)
            own.append({1: key, field: value, 20: code})
        made = [f"{name}_{i}" for i in range(outputs or 1)]
        self.nodes.append({1: names, 2: made, 3: name, 4: kind, 5: own})
        return list(map(Value, made)) if outputs else Value(made[0])

    def cast(self, x: Any, dtype: Any) -> Value:
        if isinstance(x, Value):
            return x if dtype in (None, x.dtype) else self("Cast", x, to=TYPES[dtype])
        if not isinstance(x, Tensor):
            dtype = dtype or (torch.int64 if isinstance(x, list | tuple) else self.dtype)
            x = torch.tensor(x, dtype=dtype, device="cpu")
        name, data = f"constant{len(self.constants)}", x.contiguous().numpy().data
        self.constants.append({1: x.shape, 2: TYPES[x.dtype], 8: name, 9: data})
        return Value(name, tuple(x.shape), x.dtype)

    def sizes(self, shape: Sequence[int]) -> Any:
        """A shape of the trace, with its multiples of the batch size worked out."""
        if min(shape, default=0) >= 0:
            return list(shape)
        batch = self("Shape", self.first_input, end=1)
        parts = [[size] if size >= 0 else self("Mul", batch, [-size]) for size in shape]
        return self("Concat", *parts, axis=0)


def to_onnx(trace: tracing.Trace, inputs: Sequence[str], outputs: Sequence[str]) -> bytes:
    """From a trace that kept `RULES`. The first axis is free in every input and output."""
    g, nodes = Writer(inputs[0]), list(trace.graph.nodes)
    given = [Value(name, **node.meta) for name, node in zip(inputs, nodes, strict=False)]
    values: dict[fx.Node, Any] = dict(zip(nodes, given, strict=False))
    for node in nodes[len(inputs) : -1]:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        g.node, g.shape, g.dtype = node, node.meta.get("shape", ()), node.meta.get("dtype")
        if node.op == "get_attr":
            values[node] = g.cast(trace.constants[node.target], None)
            continue
        if node.target is operator.getitem:
            made = args[0][args[1]]
        elif node.target in (operator.mul, torch.ops.aten.sym_size.int):
            made = NotImplemented  # rules take such sizes from the output's shape
        else:
            name = node.target.overloadpacket.__name__
            try:
                made = RULES[name](g, *args, **kwargs)
            except (KeyError, TypeError, ValueError) as error:
                raise Unfit(f"its use of the operator {name} has no ONNX form here") from error
        values[node] = Value(made.name, g.shape, g.dtype) if isinstance(made, Value) else made
    results = dict(zip(outputs, map(values.__getitem__, nodes[-1].args[0]), strict=True))
    g.nodes += [{1: x.name, 2: name, 3: name, 4: "Identity"} for name, x in results.items()]
    graph = {1: g.nodes, 2: "main", 5: g.constants, 11: list(map(_declared, inputs, given))}
    graph[12] = list(map(_declared, results, results.values()))
    return b"".join(_encoded({1: IR_VERSION, 7: graph, 8: {1: "", 2: OPSET}}))


def _declared(name: str, like: Value) -> Message:
    axes = [{2: "images"}, *({1: size} if size >= 0 else {} for size in like.shape[1:])]
    return {1: name, 2: {1: {1: TYPES[like.dtype], 2: {1: axes}}}}


def _encoded(message: Message) -> list[Any]:
    """Protobuf's wire format, in pieces.

    The package `onnx` takes longer to import than a ResNet takes to trace, and copies each weight
    three times.
    """
    pieces: list[Any] = []
    for field, values in message.items():
        for value in values if isinstance(values, list | tuple) else [values]:
            if isinstance(value, int):
                pieces.append(_varint(field << 3) + _varint(value % 2**64))
            elif isinstance(value, float):
                pieces.append(_varint(field << 3 | 5) + struct.pack("<f", value))
            else:
                data = value.encode() if isinstance(value, str) else value
                body = _encoded(data) if isinstance(data, dict) else [data]
                size = sum(memoryview(piece).nbytes for piece in body)
                pieces += [_varint(field << 3 | 2) + _varint(size), *body]
    return pieces


def _varint(n: int) -> bytes:
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + _varint(n >> 7)


def export(module: nn.Module, inputs: dict[str, Tensor], outputs: Sequence[str]) -> bytes:
    """Traces and writes a module. If that fails, torch's general exporter has a try.

    It takes seconds, and meanwhile changes torch's settings for every thread, so no job calls it.
    """
    with contextlib.suppress(Unfit):
        return to_onnx(tracing.trace(module, [*inputs.values()], RULES), [*inputs], outputs)
    had_onednn, shapes = torch.backends.mkldnn.enabled, torch.export.ShapesCollection()
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            examples = tuple(tensor.clone() for tensor in inputs.values())
            for example in examples:
                shapes[example] = {0: torch.export.Dim.DYNAMIC}
            program = torch.export.export(module, examples, dynamic_shapes=shapes)
            proto = from_program(program, input_names=list(inputs), output_names=outputs)
    except Exception as error:  # its errors share no other base
        raise Unfit(first_line(error)) from error
    finally:
        torch.backends.mkldnn.enabled = had_onednn  # which a failure can leave off
    for value in (*proto.graph.input, *proto.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "images"
    return proto.SerializeToString()
