"""The C++ kernels in csrc/cpu, for tensors on a CPU that can run them."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastflow.backends import cpu

if TYPE_CHECKING:
    from fastflow._cpu import PairScorer

PAIRS = 1 << 20  # in one call, which takes 16 bytes for each, and does not hear Ctrl-C


def scorer(given: Tensor | None = None) -> "PairScorer | None":
    if cpu.UNAVAILABLE or (given is not None and not given.is_cpu):
        return None
    from fastflow import _cpu

    _cpu.survive_forks()
    return _cpu.PairScorer(_cpu.instruction_sets()[0], torch.get_num_threads())
