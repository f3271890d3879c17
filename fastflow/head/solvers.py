"""Fixed-step solvers, written as tables so that one loop per backend runs them all.

A solver keeps two states, both equal to the noise at first. At each evaluation the head gives the
slope d at the point y, and then

    y ← x + to_y·d        x ← x + to_x·d

After the last evaluation y holds the draw.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastflow.head.methods import Method

SOLVERS = ("single", "euler", "heun", "dopri5")
DEFAULT_STEPS = {"single": 1, "euler": 18, "heun": 18}


@dataclass(frozen=True)
class Schedule:
    """One entry per evaluation of the head."""

    level: Tensor
    to_y: Tensor
    to_x: Tensor

    def to(self, like: Tensor) -> "Schedule":
        return Schedule(self.level.to(like), self.to_y.to(like), self.to_x.to(like))


def check_solver(solver: str) -> None:
    if solver not in SOLVERS:
        raise ValueError(f"unknown solver {solver!r}: choose from {', '.join(SOLVERS)}")


def schedule(method: Method, solver: str, steps: int | None, classes: int) -> Schedule:
    check_solver(solver)
    if solver == "single":
        if method.default_solver != "single":
            raise ValueError(
                f"the single-step solver needs the straight paths of ccfm, and {method.name} is a "
                'diffusion method: use solver="heun"'
            )
        if steps not in (None, 1):
            raise ValueError(f'the single-step solver cannot take {steps} steps: use solver="heun"')
    levels = method.levels(steps or DEFAULT_STEPS[solver], classes)
    return tabulate(solver, levels, method.reaches_end)


def tabulate(solver: str, levels: Tensor, reaches_end: bool = True) -> Schedule:
    """Steps from each level to the next. The last is Euler's if the end has no slope."""
    level, after = levels[:-1], levels[1:]
    h = after - level
    if solver != "heun":
        return Schedule(level, h, h)
    # x takes each half of the trapezoid as its slope becomes known.
    pairs = ((level, after), (h, h / 2), (h / 2, h / 2))
    level, to_y, to_x = (torch.stack(pair, dim=1).flatten() for pair in pairs)
    if reaches_end:
        return Schedule(level, to_y, to_x)
    return Schedule(level[:-1], to_y[:-1], torch.cat([to_x[:-2], h[-1:]]))
