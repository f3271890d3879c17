"""The paths from noise to a label.

A method describes x = α·μ + s·ε at each *level* of its path, and the ODE that carries noise to the
prototype μ. Solvers and backends see only the coefficients that it returns.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True)
class Method(ABC):
    anchored: bool

    name: ClassVar[str]
    default_solver: ClassVar[str]

    @abstractmethod
    def levels(self, steps: int, classes: int) -> Tensor:
        """The `steps + 1` levels that a solver visits, from noise to label, in float64."""

    @abstractmethod
    def training_levels(self, quantiles: Tensor) -> Tensor:
        """The levels to train at, for uniform numbers in (0, 1)."""

    @abstractmethod
    def corrupt(self, prototype: Tensor, level: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """A point on the path, and what a plain head should output there. `noise` is [2, ...]."""

    @abstractmethod
    def evidence(self, level: Tensor) -> Tensor:
        """α/s²: the weight of x·μ_k in the exact log-posterior of class k."""

    @abstractmethod
    def slope(self, level: Tensor) -> tuple[Tensor, Tensor]:
        """(u, v) in dx/dlevel = u·x + v·out. `out` is the denoised label if anchored, else net."""

    @abstractmethod
    def time(self, level: Tensor) -> Tensor:
        """What the head is told about the level. It spans a range of about 1."""

    @abstractmethod
    def input_scale(self, level: Tensor) -> Tensor:
        """The factor on x where it enters the head."""

    @abstractmethod
    def start(self) -> tuple[float, float]:
        """(a, b) in the first state, a·ε + b·Σ_k p_k·μ_k."""


class FlowMatching(Method):
    """CCFM: the straight path x = t·μ + (1 − t)·ε + σ·ε′, for t from 0 to 1."""

    name = "ccfm"
    default_solver = "single"
    SIGMA = 0.05

    def levels(self, steps: int, classes: int) -> Tensor:
        t = torch.linspace(0, 1, steps + 1, dtype=torch.float64, device="cpu")
        # Many classes lie far apart, so a draw picks its class early and needs short steps there.
        return t**2 if classes > 100 else t

    def training_levels(self, quantiles: Tensor) -> Tensor:
        return quantiles

    def corrupt(self, prototype: Tensor, level: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        velocity = prototype - noise[0]
        return noise[0] + level * velocity + self.SIGMA * noise[1], velocity

    def evidence(self, level: Tensor) -> Tensor:
        return level / self._variance(level)

    def slope(self, level: Tensor) -> tuple[Tensor, Tensor]:
        if not self.anchored:
            return torch.zeros_like(level), torch.ones_like(level)
        pull = (1 - level) / self._variance(level)
        return -pull, 1 + level * pull

    def time(self, level: Tensor) -> Tensor:
        return level

    def input_scale(self, level: Tensor) -> Tensor:
        return torch.ones_like(level)

    def start(self) -> tuple[float, float]:
        return 1.0, 0.0

    def _variance(self, t: Tensor) -> Tensor:
        return (1 - t) ** 2 + self.SIGMA**2


METHODS: dict[str, type[Method]] = {"ccfm": FlowMatching}
