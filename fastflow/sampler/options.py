"""The options that decide a result."""

from numbers import Integral
from typing import NamedTuple

from fastflow.common.checks import MAX_DRAWS, MAX_STEPS, positive_integer
from fastflow.common.thresholds import Calibration
from fastflow.head.methods import Method
from fastflow.head.solvers import DEFAULT_STEPS


class Options(NamedTuple):
    """The options that decide a result, and that a threshold is therefore tied to."""

    n: int
    solver: str
    steps: int | None
    seed: int

    @classmethod
    def resolve(
        cls,
        method: Method,
        calibration: Calibration | None,
        n: int | None,
        solver: str | None,
        steps: int | None,
        seed: int | None,
    ) -> "Options":
        usual = calibration.options if calibration else {}
        solver = solver or usual.get("solver", method.default_solver)
        if steps is None:
            steps = usual["steps"] if solver == usual.get("solver") else DEFAULT_STEPS.get(solver)
        n = usual.get("n", 100) if n is None else n
        seed = usual.get("seed", 0) if seed is None else seed
        if not (type(seed) is int or isinstance(seed, Integral)) or not 0 <= seed < 2**63:
            raise ValueError(f"seed must be an integer from 0 to 2**63 - 1, not {seed!r}")
        steps = steps if steps is None else positive_integer("steps", steps, MAX_STEPS)
        return cls(positive_integer("n", n, MAX_DRAWS), solver, steps, int(seed))
