"""An exponential moving average of a module's weights."""

import copy
from typing import Generic, TypeVar

from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

M = TypeVar("M", bound=nn.Module)


class MovingAverage(Generic[M]):
    """Averages parameters and BatchNorm statistics alike, since they only fit together.

    torch's `AveragedModel` counts updates on the device, so each step would wait for the GPU.
    """

    def __init__(self, module: M, decay: float) -> None:
        self.module = copy.deepcopy(module).eval().requires_grad_(False)
        self.decay = decay
        self.updates = 0

    def update(self, module: M) -> None:
        self.updates += 1
        # The memory grows with the run, so that a short one does not stay at its first weights.
        decay = min(self.decay, self.updates / (self.updates + 9))
        get_ema_multi_avg_fn(decay)(_floats(self.module), _floats(module), self.updates)


def _floats(module: nn.Module) -> list[Tensor]:
    return [t for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()]
