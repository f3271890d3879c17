"""An exponential moving average of a module's weights."""

import copy
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)


class Average(Generic[M]):
    """Averages parameters and BatchNorm statistics alike, since they only fit together."""

    def __init__(self, module: M, decay: float) -> None:
        self.module = copy.deepcopy(module).eval().requires_grad_(False)
        self.decay = decay
        self.updates = 0

    @torch.no_grad()
    def update(self, module: M) -> None:
        self.updates += 1
        # The memory grows with the run, so that a short one does not stay at its first weights.
        decay = min(self.decay, self.updates / (self.updates + 9))
        torch._foreach_lerp_(_floats(self.module), _floats(module), 1 - decay)


def _floats(module: nn.Module) -> list[Tensor]:
    return [t for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()]
