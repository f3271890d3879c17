"""The paths from noise to a label.

A method describes x = α·μ + s·ε at each *level* of its path, and the ODE that carries noise to the
prototype μ. Solvers and backends see only the coefficients that it returns.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Method(ABC):
    anchored: bool

    name: ClassVar[str]
    straight: ClassVar[bool]  # whether a single step reaches the mean label
    reaches_end: ClassVar[bool]  # whether the slope exists at the last level

    @property
    def draws_solver(self) -> str:
        """The one to take for samples of the label."""
        return "multirate" if self.anchored else "heun"

    @property
    def default_solver(self) -> str:
        return "single" if self.straight else self.draws_solver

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
    def noise_ratio(self, level: Tensor) -> Tensor:
        """s/α, which puts the levels of all methods on one scale."""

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
    straight = True
    reaches_end = True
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

    def noise_ratio(self, level: Tensor) -> Tensor:
        return self._variance(level).sqrt() / level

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


class Diffusion(Method):
    """x = μ + σ·ε, with the choices of Karras et al. (2022) for data of deviation 1.

    Every variant integrates in σ, and its schedule only supplies the values: steps taken in VP's
    or VE's own time put much of the probability on the wrong class.
    """

    straight = False
    reaches_end = False

    @abstractmethod
    def sigma(self, u: Tensor) -> Tensor:
        """The schedule, from the largest σ at u = 0 to the smallest at u = 1."""

    @abstractmethod
    def skip_and_out(self, sigma: Tensor) -> tuple[Tensor, Tensor]:
        """A plain head's denoised label is skip·x + out·net."""

    def levels(self, steps: int, classes: int) -> Tensor:
        u = torch.linspace(0, 1, steps, dtype=torch.float64, device="cpu")
        return functional.pad(self.sigma(u), (0, 1))

    def training_levels(self, quantiles: Tensor) -> Tensor:
        return self.sigma(quantiles)

    def corrupt(self, prototype: Tensor, level: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        # Each variant's loss weight is 1/out², so its loss is the plain squared error of net.
        x = prototype + level * noise[0]
        skip, out = self.skip_and_out(level)
        return x, (prototype - skip * x) / out

    def evidence(self, level: Tensor) -> Tensor:
        return level**-2

    def noise_ratio(self, level: Tensor) -> Tensor:
        return level

    def slope(self, level: Tensor) -> tuple[Tensor, Tensor]:
        if self.anchored:
            return 1 / level, -1 / level
        skip, out = self.skip_and_out(level)
        return (1 - skip) / level, -out / level

    def input_scale(self, level: Tensor) -> Tensor:
        return (1 + level**2).rsqrt()

    def start(self) -> tuple[float, float]:
        return self.levels(1, 2)[0].item(), float(self.anchored)


class VariancePreserving(Diffusion):
    name = "vp"
    LINEAR, QUADRATIC = 0.1, 9.95  # ln(1 + σ²) as a polynomial in t

    def sigma(self, u: Tensor) -> Tensor:
        return self._at(1 + u * (1e-3 - 1))

    def training_levels(self, quantiles: Tensor) -> Tensor:
        return self._at(1 + quantiles * (1e-5 - 1))

    def skip_and_out(self, sigma: Tensor) -> tuple[Tensor, Tensor]:
        return torch.ones_like(sigma), -sigma

    def time(self, level: Tensor) -> Tensor:
        root = (self.LINEAR**2 + 4 * self.QUADRATIC * level.square().log1p()).sqrt()
        return (root - self.LINEAR) / (2 * self.QUADRATIC)

    def _at(self, t: Tensor) -> Tensor:
        return (self.QUADRATIC * t**2 + self.LINEAR * t).expm1().sqrt()


class VarianceExploding(Diffusion):
    name = "ve"

    def sigma(self, u: Tensor) -> Tensor:
        return 100 * (0.02 / 100) ** u

    def skip_and_out(self, sigma: Tensor) -> tuple[Tensor, Tensor]:
        return torch.ones_like(sigma), sigma

    def time(self, level: Tensor) -> Tensor:
        return (level / 2).log() / 8

    def input_scale(self, level: Tensor) -> Tensor:
        # As published, x enters unscaled. At σ = 100 it would drown the prior beside it.
        return super().input_scale(level) if self.anchored else torch.ones_like(level)


class Elucidated(Diffusion):
    name = "edm"

    def sigma(self, u: Tensor) -> Tensor:
        return (80 ** (1 / 7) + u * (0.002 ** (1 / 7) - 80 ** (1 / 7))) ** 7

    def training_levels(self, quantiles: Tensor) -> Tensor:
        # An anchored head's probabilities come from σ = 80, which the log-normal never visits.
        if self.anchored:
            return self.sigma(quantiles)
        # Published for data of deviation 0.5, hence the factor 2.
        return 2 * (1.2 * torch.special.ndtri(quantiles.clamp(1e-6, 1 - 1e-6)) - 1.2).exp()

    def skip_and_out(self, sigma: Tensor) -> tuple[Tensor, Tensor]:
        return 1 / (1 + sigma**2), sigma * (1 + sigma**2).rsqrt()

    def time(self, level: Tensor) -> Tensor:
        return level.log() / 10


METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (FlowMatching, VariancePreserving, VarianceExploding, Elucidated)
}
