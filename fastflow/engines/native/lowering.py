"""Turns a trace into a `Program`."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from fastflow.engines.base import Unfit
from fastflow.engines.native.builder import Builder, buffer_of, from_map
from fastflow.engines.native.memory import plan
from fastflow.engines.native.operators import RULES, VIEWS
from fastflow.engines.native.steps import Kind, Program, Step
from fastflow.engines.tracing import Trace

BATCH_SIZE = torch.ops.aten.sym_size.int


@torch.inference_mode()
def lower(trace: Trace) -> Program:
    """For one image, which stands for each of a batch. It raises `Unfit` for what has no kernel."""
    b, (pixels, *nodes, results) = Builder(), trace.graph.nodes
    if len(pixels.meta["shape"]) != 4:
        raise Unfit("its input is no image")
    entrance = Step(Kind.MAP, b.new_map(*pixels.meta["shape"][1:]))
    values: dict[fx.Node, Any] = {pixels: from_map(entrance.out)}
    with torch.autocast("cpu", enabled=False):
        for node in nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "get_attr":
                values[node] = trace.constants[node.target]
                continue
            values[node] = made = 1 if node.target is BATCH_SIZE else _apply(b, node, args, kwargs)
            if sum(user.target is not BATCH_SIZE for user in node.users) > 1:
                b.close(*(made if isinstance(made, tuple | list) else [made]))
    outputs = [b.dense(values[node]) for node in results.args[0]]
    try:
        return plan([entrance, *_needed(b.steps, outputs)], outputs, b.buffers)
    except ValueError:
        raise Unfit("it has a tensor with too many axes for the kernels") from None


def _apply(b: Builder, node: fx.Node, args: Any, kwargs: Any) -> Any:
    op: Any = node.target
    given: list[Any] = []
    fx.node.map_aggregate((args, kwargs), given.append)
    if op is operator.getitem or not any(map(b.varies, given)):
        return op(*args, **kwargs)
    name = op.overloadpacket.__name__
    b.shape = tuple(map(abs, node.meta.get("shape", ())))
    try:
        made = op(*args, **kwargs) if name in VIEWS else RULES[name](b, *args, **kwargs)
        fits = node.meta.get("dtype", torch.float32) is torch.float32
    except (KeyError, TypeError, ValueError, IndexError, RuntimeError):
        fits = False
    if not fits or (isinstance(made, Tensor) and made.shape != _shape(node)):
        raise Unfit(f"its use of the operator {name} has no kernel")
    return made


def _shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(map(abs, node.meta["shape"]))


def _needed(steps: list[Step], outputs: list[Tensor]) -> list[Step]:
    """Without those whose work a later one took over."""
    read, kept = set(map(buffer_of, outputs)), []
    for step in reversed(steps):
        if buffer_of(step.out) in read:
            read.update(buffer_of(x) for x in (step.x, step.y, step.z) if x is not None)
            kept.append(step)
    return kept[::-1]
