"""When preparing a faster engine pays.

The estimates come from counts and not from a clock, so a job takes the same way on every run.
They lean towards waiting: the rates are those of fast hardware.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastflow.engines.base import Shape, probes
from fastflow.engines.torch import TorchEngine
from fastflow.model.model import Model

# Tracing and checking take some ten passes, so no fewer images than this can pay for them.
LEAST_IMAGES = 32
CHECK_IMAGES = 10


@dataclass(frozen=True)
class Rates:
    multiply_adds: float  # each second, in eager torch
    values: float  # that layers write each second
    saved: float  # the share of that time that the faster engine saves
    operation: float  # seconds of Python and launching that it saves for each operation
    start: float  # seconds to prepare: for imports, for each operation and for each weight
    per_operation: float
    per_weight: float


CPU_THREAD = Rates(85e9, 0.7e9, 0.45, 10e-6, 0.15, 0.5e-3, 25e-9)
GPU = Rates(100e12, 100e9, 0.5, 15e-6, 3.0, 15e-3, 2e-9)
USEFUL_THREADS = 16  # eager torch gains little from more


class Work(TorchFunctionMode):
    """What the classifier does for one image."""

    def __init__(self, model: Model, shape: Shape) -> None:
        super().__init__()
        self.operations = self.multiply_adds = self.values = 0
        image = probes(model, shape)[:1]
        with self:
            TorchEngine(model)(image)
        self.weights = sum(weight.numel() for weight in model.require_classifier().parameters())
        self.on_cpu = model.device.type == "cpu"

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        self.operations += isinstance(output, Tensor)
        if func in (torch.conv2d, torch.nn.functional.linear) and len(args) > 1:
            self.values += output.numel()
            self.multiply_adds += output.numel() * args[1].numel() // len(args[1])
        return output

    def pays(self, images: int, batches: int) -> bool:
        """Whether the faster engine would save more on this much work than it costs to prepare."""
        rates = CPU_THREAD if self.on_cpu else GPU
        threads = min(torch.get_num_threads(), USEFUL_THREADS) if self.on_cpu else 1
        image = (self.multiply_adds / rates.multiply_adds + self.values / rates.values) / threads
        saving = images * image * rates.saved + batches * self.operations * rates.operation
        fixed = rates.start + self.operations * rates.per_operation
        return saving > fixed + self.weights * rates.per_weight + CHECK_IMAGES * image
