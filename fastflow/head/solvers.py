"""Fixed-step solvers, written as tables so that one loop per backend runs them all.

A solver keeps two states, both equal to the noise at first. At each evaluation the head gives the
slope d at the point y, and then

    y ← x + to_y·d        x ← x + to_x·d

After the last evaluation y holds the draw. An evaluation that is not `fresh` skips the UNet, and
puts the last `net` into the anchor at its own y and level.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastflow.head.methods import Method

SOLVERS = ("single", "euler", "heun", "multirate", "dopri5")
# Multirate's steps are the slow ones: one for each evaluation of the UNet.
DEFAULT_STEPS = {"single": 1, "euler": 18, "heun": 18, "multirate": 6}
# Multirate's evaluations are the quantiles of a logistic curve in the log of the noise ratio, with
# this middle for two classes and this width. Both were chosen against Heun on trained heads.
SETTLES_AT, SETTLES_OVER = 2.1, 0.35
APART = 0.5  # in that log: attributes that settle so far apart each get evaluations of their own
SECOND_VISIT = 0.25  # in quantiles: how much nearer a level's second evaluation must be


@dataclass(frozen=True)
class Schedule:
    """One entry per evaluation of the head."""

    level: Tensor
    to_y: Tensor
    to_x: Tensor
    fresh: Tensor  # 1 or 0, and 1 at the first

    def to(self, like: Tensor) -> "Schedule":
        return Schedule(*(t.to(like) for t in (self.level, self.to_y, self.to_x, self.fresh)))


def check_solver(solver: str, known: tuple[str, ...] = SOLVERS) -> None:
    if solver not in known:
        raise ValueError(f"unknown solver {solver!r}: choose from {', '.join(known)}")


def schedule(method: Method, solver: str, steps: int | None, sizes: Sequence[int]) -> Schedule:
    check_solver(solver)
    if solver == "single":
        instead = f'use solver="{method.draws_solver}"'
        if not method.straight:
            raise ValueError(
                f"the single-step solver needs the straight paths of ccfm, and {method.name} is a "
                f"diffusion method: {instead}"
            )
        if steps not in (None, 1):
            raise ValueError(f"the single-step solver cannot take {steps} steps: {instead}")
    levels = step_levels(method, solver, steps, max(sizes))
    if solver != "multirate":
        return tabulate(solver, levels, method.reaches_end)
    if not method.anchored:
        raise ValueError(
            "the multirate solver steps the anchor between the network's evaluations, and this "
            'head has none (anchored=False): use solver="heun"'
        )
    heun = tabulate("heun", levels, method.reaches_end)
    count = steps or DEFAULT_STEPS[solver]
    return replace(heun, fresh=_place(method.noise_ratio(heun.level), count, sizes))


def step_levels(method: Method, solver: str, steps: int | None, classes: int) -> Tensor:
    """Where the state's steps begin and end."""
    steps = steps or DEFAULT_STEPS[solver]
    if solver == "multirate":  # Heun's usual steps, or as many as hold these evaluations
        steps = max(DEFAULT_STEPS["heun"], (steps + 2 - method.reaches_end) // 2)
    return method.levels(steps, classes)


def _place(noise_ratio: Tensor, count: int, sizes: Sequence[int]) -> Tensor:
    """Marks the first of Heun's evaluations, and `count` − 1 wherever draws pick a class."""
    # Prototypes lie further apart among more classes, so a draw settles under more noise.
    spreads = [(size**2 / (4 * size - 4)) ** 0.25 for size in sorted(sizes)]
    # Heun visits a level twice, and a net from the first visit serves both.
    distance = torch.zeros_like(noise_ratio)
    distance[::2], distance[0] = SECOND_VISIT, torch.inf
    for spread in {round(math.log(own) / APART): own for own in spreads}.values():
        settled = torch.sigmoid((SETTLES_AT * spread / noise_ratio).log() / SETTLES_OVER)
        for i in range(count - 1):
            distance[((settled - (i + 0.5) / (count - 1)).abs() + distance).argmin()] = torch.inf
    return distance.isinf().to(noise_ratio)


def tabulate(solver: str, levels: Tensor, reaches_end: bool = True) -> Schedule:
    """Steps from each level to the next. The last is Euler's if the end has no slope."""
    level, after = levels[:-1], levels[1:]
    h = after - level
    if solver != "heun":
        return Schedule(level, h, h, torch.ones_like(h))
    # x takes each half of the trapezoid as its slope becomes known.
    pairs = ((level, after), (h, h / 2), (h / 2, h / 2))
    level, to_y, to_x = (torch.stack(pair, dim=1).flatten() for pair in pairs)
    if not reaches_end:
        level, to_y, to_x = level[:-1], to_y[:-1], torch.cat([to_x[:-2], h[-1:]])
    return Schedule(level, to_y, to_x, torch.ones_like(level))
