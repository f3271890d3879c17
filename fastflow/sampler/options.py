"""The options that decide a result."""

from numbers import Integral
from typing import NamedTuple

import torch

from fastflow.backends import check_names
from fastflow.common.checks import MAX_DRAWS, MAX_STEPS, positive_integer
from fastflow.common.thresholds import Calibration
from fastflow.head.network import Head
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
        default_solver: str,
        calibration: Calibration | None,
        n: int | None,
        solver: str | None,
        steps: int | None,
        seed: int | None,
    ) -> "Options":
        usual = calibration.options if calibration else {}
        solver = solver or usual.get("solver", default_solver)
        if steps is None:
            steps = usual["steps"] if solver == usual.get("solver") else DEFAULT_STEPS.get(solver)
        n = usual.get("n", 100) if n is None else n
        seed = usual.get("seed", 0) if seed is None else seed
        if not (type(seed) is int or isinstance(seed, Integral)) or not 0 <= seed < 2**63:
            raise ValueError(f"seed must be an integer from 0 to 2**63 - 1, not {seed!r}")
        steps = steps if steps is None else positive_integer("steps", steps, MAX_STEPS)
        return cls(positive_integer("n", n, MAX_DRAWS), solver, steps, int(seed))


class Precision(NamedTuple):
    """What `precision=` asks of each part."""

    # "int8", "float32", "half" where the device gains by it, or None for the module as it is.
    classifier: str | None
    head: str  # "auto" is the backend's first

    @classmethod
    def resolve(cls, name: str, backend: str, head: Head) -> "Precision":
        check_names(backend, name)
        weight = head.temperature
        # These two are the classifier's, and the head takes the best that it has.
        ignored = name == "int8" or (name == "half" and backend == "auto" and weight.is_cuda)
        own = "auto" if ignored else name
        if own == "auto" and weight.dtype is torch.float64 and backend in ("auto", "torch"):
            own = "float64"
        if name != "int8" and (backend == "torch" or name == "float64"):
            return cls(None, own)
        return cls("half" if name == "auto" else name, own)

    def exact(self) -> "Precision":
        """With a classifier that is not narrowed."""
        return self._replace(classifier=self.classifier and "float32")
