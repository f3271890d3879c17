"""Runs someone else's function as a CUDA graph, captured again when what it reads is replaced."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product
from types import CellType, CodeType, FunctionType, MethodType, ModuleType

import numpy as np
import torch
from torch import Tensor

from fastflow.common.cuda_graphs import Recorder

LIBRARIES = {"fastflow", "numpy", "torch", *sys.stdlib_module_names}
MAX_GRAPHS = 4  # each keeps the memory of one run

Parts = tuple[Tensor, ...]
Prepare = Callable[[Parts], Callable[[Parts], Parts]]


class Reads:
    """What a function can reach through its closure, globals, arguments and attributes.

    A graph holds the addresses of tensors on the GPU, and the values of everything else.
    """

    def __init__(self, function: object) -> None:
        self.tensors: list[Tensor] = []
        self.held: list[object] = []  # so that no address or id is used again
        facts: list[object] = []
        seen: set[int] = set()
        waiting = [function]
        # Of users' classes and modules, only the attributes that some reached code names count.
        names: dict[str, None] = {}
        spaces: dict[object, None] = {}

        def named() -> bool:
            for space, name in product(spaces, names):
                if name in vars(space) and (space, name) not in taken:
                    taken.add((space, name))
                    waiting.append(vars(space)[name])
            return bool(waiting)

        taken: set[tuple[object, str]] = set()
        while waiting or named():
            item = waiting.pop()
            if item is None or isinstance(item, int | float | complex | str | np.generic):
                facts.append(item)
            elif isinstance(item, Tensor):
                self.tensors.append(item)
                self.held.append(item.detach())
                facts.append((item.shape, item.stride(), item.dtype, _identity(item)))
            elif isinstance(item, np.ndarray):
                facts.append(item.tobytes())
            elif id(item) not in seen:
                seen.add(id(item))
                self.held.append(item)
                if isinstance(item, FunctionType) and _is_users(item):
                    names.update(dict.fromkeys(_names(item.__code__)))
                kinds = (item if isinstance(item, type) else type(item)).__mro__
                spaces.update(
                    dict.fromkeys(
                        filter(_is_users, [item] if isinstance(item, ModuleType) else kinds)
                    )
                )
                fact, inner = _opened(item)
                facts.append((fact, len(inner)))
                waiting += inner
        self.key = tuple(facts)


def _identity(tensor: Tensor) -> object:
    # A kernel takes a CPU tensor by value, and the solver's table is made from one.
    if tensor.is_cpu and tensor.ndim <= 1:
        return tuple(tensor.reshape(-1).tolist())
    return tensor.data_ptr()


def _is_users(item: object) -> bool:
    name = item.__name__ if isinstance(item, ModuleType) else item.__module__
    return (name or "").partition(".")[0] not in LIBRARIES


def _opened(item: object) -> tuple[object, list[object]]:
    """What `item` is, and what it refers to."""
    if isinstance(item, list | tuple):
        return type(item), list(item)
    if isinstance(item, dict):
        return tuple(item), list(item.values())
    if isinstance(item, partial):
        return partial, [item.func, item.args, item.keywords]
    if isinstance(item, MethodType):
        return MethodType, [item.__func__, item.__self__]
    if isinstance(item, FunctionType):
        if not _is_users(item) and not item.__closure__:
            return item.__code__, []
        named = [item.__globals__.get(name) for name in _names(item.__code__)]
        return item.__code__, [
            *(item.__closure__ or ()),
            *named,
            item.__defaults__,
            item.__kwdefaults__,
        ]
    if isinstance(item, property):
        return property, [item.fget]
    if isinstance(item, staticmethod | classmethod):
        return type(item), [item.__func__]
    if isinstance(item, CellType):
        with suppress(ValueError):  # a variable that is not set yet
            return CellType, [item.cell_contents]
    if isinstance(item, type | ModuleType) or not hasattr(item, "__dict__"):
        return id(item), []
    calls = [getattr(type(item), name, None) for name in ("forward", "__call__")]
    return type(item), [vars(item), *(call for call in calls if isinstance(call, FunctionType))]


def _names(code: CodeType) -> list[str]:
    inner = [name for part in code.co_consts if isinstance(part, CodeType) for name in _names(part)]
    return [*code.co_names, *inner]


class _Graph:
    def __init__(self, prepare: Prepare, like: Parts) -> None:
        # Not inference tensors, which a later call outside that mode could not write to.
        with torch.inference_mode(False), torch.no_grad(), _uncached_autocast():
            self.inputs = tuple(part.detach().clone() for part in like)
            self.run = prepare(self.inputs)  # kept, as the graph reads the tensors that it holds
            recorder = Recorder(self.inputs[0].device)
            self.replay, self.outputs = recorder.record(partial(self.run, self.inputs))
        # After the runs, so that a count of evaluations in the function is no reason to capture.
        self.reads = Reads(prepare)
        self.idle = torch.cuda.Event()

    def __call__(self, parts: Parts) -> Parts:
        self.idle.wait()  # the last call may have been on another stream
        for slot, part in zip(self.inputs, parts, strict=True):
            slot.copy_(part)
        self.replay()
        outputs = tuple(output.clone() for output in self.outputs)
        self.idle.record()
        return outputs


def _uncached_autocast() -> torch.autocast:
    """A cast of the weights from before the capture would be freed, and would never be redone."""
    enabled, dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    return torch.autocast("cuda", dtype, enabled, cache_enabled=False)


_graphs: dict[object, _Graph] = {}
_lock = threading.Lock()


def replayed(prepare: Prepare, parts: Parts) -> Parts:
    """`prepare(parts)(parts)`, of which the second call is the graph."""
    device = parts[0].device
    if not all(part.is_cuda and part.device == device for part in parts):
        raise ValueError(
            f"graph=True needs the whole state on one CUDA device, and it is on {device}"
        )
    reads = Reads(prepare)
    if torch.is_grad_enabled() and any(t.requires_grad for t in (*parts, *reads.tensors)):
        raise ValueError("a CUDA graph gives no gradients: use torch.no_grad(), or graph=False")
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    setting = (device, autocast, *((part.shape, part.dtype) for part in parts))
    with _lock, torch.cuda.device(device):
        graph = _graphs.pop((setting, reads.key), None)
        if graph is None:
            if len(_graphs) >= MAX_GRAPHS:
                _graphs.pop(next(iter(_graphs))).idle.synchronize()
            graph = _Graph(prepare, parts)
        if replaced := _graphs.get((setting, graph.reads.key)):
            replaced.idle.synchronize()
        _graphs[setting, graph.reads.key] = graph
        return graph(parts)
