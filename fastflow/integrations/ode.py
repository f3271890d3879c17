"""`solve`: the samplers' solvers, for any ODE."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastflow.backends.adaptive import TOLERANCE
from fastflow.common.checks import positive_integer
from fastflow.common.extras import require
from fastflow.head.solvers import check_solver, tabulate
from fastflow.integrations.captures import replayed

State = TypeVar("State", Tensor, tuple[Tensor, ...])
Parts = tuple[Tensor, ...]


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
        graph: Capture the whole solve as a CUDA graph, and replay it in later calls.
    """
    parts = (x,) if isinstance(x, Tensor) else x
    if not (isinstance(parts, tuple) and parts and all(map(_is_state, parts))):
        raise TypeError("x must be a floating-point or complex tensor, or a tuple of them")
    times = _check_times(t)
    check_solver(solver)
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
        path = replayed(prepare, parts) if graph else prepare(parts)(parts)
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
) -> Callable[[Parts], Parts]:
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
