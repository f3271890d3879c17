"""Fixed-step solvers, written as tables so that one loop per backend runs them all.

A solver keeps two states, both equal to the noise at first. At each evaluation the head gives the
slope d at the point y, and then

    y ← x + to_y·d        x ← x + to_x·d

After the last evaluation y holds the draw.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from fastflow.methods import Method

SOLVERS = ("single", "euler", "heun", "dopri5")
DEFAULT_STEPS = {"single": 1, "euler": 18, "heun": 18}


@dataclass(frozen=True)
class Schedule:
    """One entry per evaluation of the head."""

    level: Tensor
    to_y: Tensor
    to_x: Tensor


def schedule(method: Method, solver: str, steps: int | None, classes: int) -> Schedule:
    if solver not in SOLVERS:
        raise ValueError(f"unknown solver {solver!r}: choose from {', '.join(SOLVERS)}")
    if solver == "single":
        if method.default_solver != "single":
            raise ValueError(
                f"the single-step solver needs the straight paths of ccfm, and {method.name} is a "
                'diffusion method: use solver="heun"'
            )
        if steps not in (None, 1):
            raise ValueError(f'the single-step solver cannot take {steps} steps: use solver="heun"')
    rows = []
    levels = method.levels(steps or DEFAULT_STEPS[solver], classes).tolist()
    for level, after in pairwise(levels):
        h = after - level
        if solver == "heun" and (method.reaches_end or after != levels[-1]):
            # x takes each half of the trapezoid as its slope becomes known.
            rows += [(level, h, h / 2), (after, h / 2, h / 2)]
        else:
            rows.append((level, h, h))
    return Schedule(*torch.tensor(rows, dtype=torch.float64, device="cpu").T)
