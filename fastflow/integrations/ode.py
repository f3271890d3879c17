"""`solve`: the samplers' solvers, for any ODE."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import MethodType
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastflow.backends.adaptive import TOLERANCE
from fastflow.common.checks import positive_integer
from fastflow.common.cuda_graphs import Recorder
from fastflow.common.extras import require
from fastflow.common.locks import Lock
from fastflow.head.solvers import SOLVERS, check_solver, tabulate

State = TypeVar("State", Tensor, tuple[Tensor, ...])
Parts = tuple[Tensor, ...]
Solver = Callable[[Parts], Parts]

GPU = "cuda"
MAX_GRAPHS = 4  # each keeps its function, and the memory of one solve


def solve(
    f: Callable[[Tensor, State], Any],
    x: State,
    t: Tensor | Sequence[float],
    *,
    solver: str = "heun",
    steps: int | None = None,
    vmap: bool = False,
    graph: bool = False,
) -> State:
    """Solve dx/dt = f(t, x), and return [len(t), *x.shape] as `torchdiffeq.odeint` does.

    Args:
        f: Takes a scalar tensor and the state. It is called once an evaluation, for all draws.
        x: The state at t[0], with the draws along its first axis. Or a tuple of such tensors.
        t: The times to return, rising or falling.
        solver: "single", "euler", "heun" (torchdiffeq's "heun2"), or the adaptive "dopri5".
        steps: Equal steps from each time to the next, for "euler" and "heun"; 1 by default.
        vmap: Whether `f` takes one draw, and is to be mapped over the first axis.
        graph: Capture the whole solve as a CUDA graph, and replay it in later calls with the same
            object `f`, times, options, shapes, dtypes and autocast. A replay does not call `f`. It
            reads the GPU tensors that `f` read, so it sees updates in place. Python values, control
            flow and which tensor a name means are fixed at capture. To capture afresh, pass a new
            function, such as `functools.partial(f)`. The four graphs last used are kept.
    """
    parts = (x,) if isinstance(x, Tensor) else x
    if not (isinstance(parts, tuple) and parts and all(map(_is_state, parts))):
        raise TypeError("x must be a floating-point or complex tensor, or a tuple of them")
    times = _check_times(t)
    if solver == "multirate":
        raise ValueError('multirate needs the anchor of a fastflow head: use solver="heun"')
    check_solver(solver, tuple(name for name in SOLVERS if name != "multirate"))
    if solver in ("single", "dopri5") and steps is not None:
        raise ValueError(f'{solver} picks its own steps: use solver="heun"')
    if solver == "single" and len(times) != 2:
        raise ValueError(f"a single step needs two times, not {len(times)}")
    slope = partial(_slope, f, isinstance(x, tuple), vmap)
    if solver == "dopri5":
        if graph:
            raise ValueError("dopri5 picks its steps on the host, so it cannot be a CUDA graph")
        odeint = require("torchdiffeq", "dopri5").odeint
        path = odeint(slope, parts, times.to(parts[0].device), rtol=TOLERANCE, atol=TOLERANCE)
    else:
        steps = 1 if steps is None else positive_integer("steps", steps)
        prepare = partial(_prepare, slope, times, solver, steps)
        if graph:
            # Each lookup of a method makes a new object.
            identity = (id(f.__self__), id(f.__func__)) if isinstance(f, MethodType) else id(f)
            key = (identity, isinstance(x, tuple), vmap, solver, steps)
            path = _replay(key, prepare, parts, times)
        else:
            path = prepare(parts)(parts)
    return path[0] if isinstance(x, Tensor) else path


def _is_state(part: object) -> bool:
    return isinstance(part, Tensor) and (part.is_floating_point() or part.is_complex())


def _check_times(t: Tensor | Sequence[float]) -> Tensor:
    times = torch.as_tensor(t, dtype=torch.float64, device="cpu")
    if times.ndim != 1 or not len(times) or not times.isfinite().all():
        raise ValueError("t must be a list or a one-dimensional tensor of finite times")
    if not ((times.diff() > 0).all() or (times.diff() < 0).all()):
        raise ValueError("t must be strictly increasing or strictly decreasing")
    return times


def _slope(f: Callable[..., Any], is_tuple: bool, vmap: bool, time: Tensor, y: Parts) -> Parts:
    call = torch.vmap(f, (None, 0), randomness="different") if vmap else f
    if not is_tuple:
        found = call(time, y[0])
        # Adding a slope of another shape would broadcast the state in silence.
        if (
            found.shape != y[0].shape
            and torch.broadcast_shapes(found.shape, y[0].shape) != y[0].shape
        ):
            raise ValueError(f"f gave {list(found.shape)} for a state of {list(y[0].shape)}")
        return (found,)
    found = tuple(call(time, y))
    if [part.numel() for part in found] != [part.numel() for part in y]:
        given, needed = ([list(part.shape) for part in parts] for parts in (found, y))
        raise ValueError(f"f gave {given} for a state of {needed}")
    return tuple(
        d if d.shape == p.shape else d.reshape(p.shape) for d, p in zip(found, y, strict=True)
    )


def _prepare(
    slope: Callable[[Tensor, Parts], Parts], times: Tensor, solver: str, steps: int, like: Parts
) -> Solver:
    """The solve for states `like` these, with nothing left to copy from the host."""
    grid = times
    if steps > 1:
        shares = torch.arange(steps, dtype=times.dtype, device="cpu") / steps
        grid = torch.cat(
            [(times[:-1, None] + times.diff()[:, None] * shares).flatten(), times[-1:]]
        )
    table = tabulate(solver, grid)
    place = {"device": like[0].device, "dtype": like[0].dtype.to_real()}
    levels = table.level.to(**place).unbind()  # type: ignore[call-overload]
    # A number as the factor makes each update one kernel, but it carries no gradient.
    columns = (table.to_y, table.to_x)
    to_y, to_x = (c.to(**place).unbind() if c.requires_grad else c.tolist() for c in columns)  # type: ignore[call-overload]
    together = (table.to_y == table.to_x).tolist()
    stride = len(levels) // max(1, len(times) - 1)

    def run(start: Parts) -> Parts:
        x = y = tuple(part.clone() for part in start)  # f may call requires_grad_ on its input
        path = [start]
        for i, level in enumerate(levels):
            d = slope(level, y)
            y = _step(x, d, to_y[i])
            x = y if together[i] else _step(x, d, to_x[i])
            if (i + 1) % stride == 0:
                path.append(y)
        return tuple(torch.stack(states).to(states[0].dtype) for states in zip(*path, strict=True))

    return run


def _step(x: Parts, d: Parts, h: float | Tensor) -> Parts:
    if isinstance(h, float):
        return tuple([part.add(slope, alpha=h) for part, slope in zip(x, d, strict=True)])
    return tuple([part + h * slope for part, slope in zip(x, d, strict=True)])


class _Operands(TorchFunctionMode):
    """Notes the tensors that torch's functions are given, until they are freed."""

    def __init__(self) -> None:
        self.alive: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in (*args, *(kwargs or {}).values()):
            items = value if isinstance(value, list | tuple) else [value]
            self.alive.update({id(item): item for item in items if isinstance(item, Tensor)})
        return func(*args, **kwargs or {})


class _Graph:
    def __init__(
        self, prepare: Callable[[Parts], Solver], like: Parts, autocast: tuple[torch.dtype, bool]
    ) -> None:
        # A cast of the weights from before the capture would be freed, and would never be redone.
        uncached = torch.autocast(GPU, *autocast, cache_enabled=False)
        # Not inference tensors, which a later call outside that mode could not write to.
        with torch.inference_mode(False), torch.no_grad(), uncached:
            self.inputs = tuple(part.detach().clone() for part in like)
            self.run = partial(prepare(self.inputs), self.inputs)  # holds f, so its id stays taken
            with torch.compiler.set_stance("force_eager"), _Operands() as operands:
                self.run()
            # The graph has only their addresses. The aliases keep that memory after `.data = new`.
            self.operands = list(operands.alive.values())
            self.aliases = [tensor.detach() for tensor in self.operands]
            self.replay, self.outputs = Recorder(like[0].device).record(self.run)
        self.idle = torch.cuda.Event()

    def __call__(self, parts: Parts) -> Parts:
        self.idle.wait()  # the last call may have been on another stream
        for slot, part in zip(self.inputs, parts, strict=True):
            slot.copy_(part)
        self.replay()
        outputs = tuple(output.clone() for output in self.outputs)
        self.idle.record()
        return outputs


_graphs: dict[Hashable, _Graph] = {}  # the least recently used first
_lock = Lock()


def _replay(
    key: Hashable, prepare: Callable[[Parts], Solver], parts: Parts, times: Tensor
) -> Parts:
    device = parts[0].device
    if device.type != GPU or any(part.device != device for part in parts):
        raise ValueError(
            f"graph=True needs the whole state on one CUDA device, and it is on {device}"
        )
    autocast = torch.get_autocast_dtype(GPU), torch.is_autocast_enabled(GPU)
    key = (key, tuple(times.tolist()), device, autocast, *((p.shape, p.dtype) for p in parts))
    with _lock, torch.cuda.device(device):
        graph = _graphs.pop(key, None)
        if len(_graphs) == MAX_GRAPHS:
            oldest = next(iter(_graphs))
            _graphs[oldest].idle.synchronize()
            del _graphs[oldest]
        graph = _graphs[key] = graph or _Graph(prepare, parts, autocast)
        read = (times, *parts, *graph.operands)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in read):
            raise ValueError("a CUDA graph gives no gradients: use torch.no_grad(), or graph=False")
        return graph(parts)
