"""When preparing a faster engine pays.

The estimates come from counts and not from a clock, so a job takes the same way on every run.
They lean towards waiting: the rates are those of fast hardware.
"""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from operator import add
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastflow.engines.base import Shape, probes
from fastflow.engines.torch import TorchEngine
from fastflow.model.model import Model

# Tracing and checking take as long as CHECK_IMAGES in eager torch, so no fewer than LEAST_IMAGES
# can pay for them.
CHECK_IMAGES, LEAST_IMAGES = 18, 24


@dataclass(frozen=True)
class Load:
    images: int = 0
    batches: int = 0
    calls: int = 0

    def __add__(self, other: "Load") -> "Load":
        return Load(*map(add, astuple(self), astuple(other)))


@dataclass(frozen=True)
class Rates:
    """Of one thread of a CPU, or of one multiprocessor of a GPU."""

    multiply_adds: float  # each second, in eager torch
    values: float  # that layers write each second
    saved: float  # the share of that time that the faster engine saves
    operation: float  # seconds of Python and launching that it saves for each operation
    checksum: float  # seconds for each weight that it adds to a call
    start: float  # seconds to prepare: for imports, for each operation and for each weight
    per_operation: float
    per_weight: float


CPU = Rates(85e9, 0.7e9, 0.75, 10e-6, 0.1e-9, 0.02, 0.3e-3, 4e-9)
# The first two give the 5.8 ms that an H100 takes for a ResNet-18 and 256 images of 224 px.
GPU = Rates(1.5e12, 1.4e9, 0.5, 15e-6, 0.0, 0.3, 2e-3, 2e-9)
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
        if model.device.type == "cuda":
            card = torch.cuda.get_device_properties(model.device)
            self.rates, self.units = GPU, card.multi_processor_count
        else:
            self.rates, self.units = CPU, min(torch.get_num_threads(), USEFUL_THREADS)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        self.operations += isinstance(output, Tensor)
        if func in (torch.conv2d, torch.nn.functional.linear) and len(args) > 1:
            self.values += output.numel()
            self.multiply_adds += output.numel() * args[1].numel() // len(args[1])
        return output

    def pays(self, load: Load) -> bool:
        """Whether the faster engine would save more on this much work than it costs to prepare."""
        rates = self.rates
        image = (self.multiply_adds / rates.multiply_adds + self.values / rates.values) / self.units
        saving = (
            load.images * image * rates.saved
            + load.batches * self.operations * rates.operation
            - load.calls * self.weights * rates.checksum
        )
        fixed = rates.start + self.operations * rates.per_operation
        return saving > fixed + self.weights * rates.per_weight + CHECK_IMAGES * image
