"""What every backend provides."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from fastflow.head.program import Program

# The draws, their mean, and whether some of the mean is known not to be finite.
Output = tuple[Tensor, Tensor, bool]


class Backend(ABC):
    """One program, packed for one device and precision. Calls may come from several threads.

    Given a program without a UNet, it runs the anchor alone, and in float32 where it says "half".
    """

    name: ClassVar[str]
    precisions: ClassVar[tuple[str, ...]]  # "auto" takes the first
    max_state: ClassVar[int | None] = None

    @classmethod
    @abstractmethod
    def missing(cls, device: torch.device) -> str | None:
        """Why this backend cannot run on `device`, or None if it can."""

    @classmethod
    @abstractmethod
    def describe(cls, device: torch.device) -> str:
        """What it would run on."""

    @abstractmethod
    def __init__(self, program: Program, device: torch.device, precision: str) -> None: ...

    @abstractmethod
    def run(self, features: Tensor, logits: Tensor, noise: Tensor) -> Output:
        """The draws [images, n, state] and a mean over them [images, state].

        The mean is of softmax(z) at the first evaluation if the head is anchored, and else of the
        draws. It is not finite for an image whose inputs are not, or whose numbers overflowed.
        On an accelerator, finding that out would wait for the device, so the flag stays False.

        The arguments are checked, contiguous, on the device, and float32 unless the precision is
        float64. There is at least one image. `noise` is [n, state] or [images, n, state].
        """
