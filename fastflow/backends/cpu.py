"""Backend `cpu`: the C++ sampler in csrc/cpu."""

import platform

import numpy as np
import torch
from torch import Tensor

from fastflow.backends.base import Backend, Output
from fastflow.common import openmp
from fastflow.head.program import Program, UnetProgram

try:
    from fastflow import _cpu
except ImportError as error:
    UNAVAILABLE: str | None = (
        f"its extension did not load ({error}): reinstall fastflow on Linux with a C++17 compiler "
        "that has OpenMP"
    )
else:
    UNAVAILABLE = None if _cpu.instruction_sets() else "this processor has no AVX2, AVX-512 or NEON"

# The values of the state that the anchor alone steps in the time of one evaluation of the UNet.
ANCHOR_VALUES = 4096
# Its work for each thread, in those evaluations. Less is done before a sleeping thread has woken.
ANCHOR_SHARE = 100


def cost(program: Program) -> float:
    """Of one draw, in evaluations of the UNet. Each is a microsecond or two of one thread."""
    networks = program.nfe if program.unet else 0
    return networks + (len(program.table) - networks) * program.space.width / ANCHOR_VALUES


def instruction_set() -> str:
    """The processor's best, unless ATEN_CPU_CAPABILITY holds torch to AVX2."""
    best, *_, last = 2 * _cpu.instruction_sets()
    return last if torch.backends.cpu.get_cpu_capability() == "AVX2" else best


def survive_forks() -> None:
    """Let a forked child of this process use threads, both torch's and the sampler's."""
    if UNAVAILABLE is None:
        _cpu.survive_forks()


class Cpu(Backend):
    name = "cpu"
    # NEON has no instruction that multiplies pairs of int16s, so there "half" saves no work.
    precisions = ("float32", "half") if platform.machine() == "aarch64" else ("half", "float32")

    @classmethod
    def missing(cls, device: torch.device) -> str | None:
        return UNAVAILABLE if device.type == "cpu" else f"the model is on {device}"

    @classmethod
    def describe(cls, device: torch.device) -> str:
        return f"C++ with {instruction_set()}, {torch.get_num_threads()} threads"

    def __init__(
        self, program: Program, device: torch.device, precision: str, isa: str | None = None
    ) -> None:
        arrays = {
            name: _array(tensor, torch.float64 if name in ("scale", "shift") else torch.float32)
            for name, tensor in program.tensors().items()
        }
        hidden = program.hidden_weights if isinstance(program, UnetProgram) else ()
        self.unet = program.unet
        self.cost = cost(program)
        self.sampler = _cpu.Sampler(
            isa or instruction_set(),
            precision == "half",
            program.anchored,
            program.space.sizes,
            program.start,
            arrays,
            [_array(weight) for weight in hidden],
        )

    def run(self, features: Tensor, logits: Tensor, noise: Tensor) -> Output:
        work = features.shape[0] * noise.shape[-2] * self.cost
        threads = openmp.threads_for(work)
        if not self.unet:
            threads = min(threads, max(1, int(work / ANCHOR_SHARE)))
        draws, mean, finite = self.sampler.run(
            features.numpy(), logits.numpy(), noise.numpy(), threads
        )
        return torch.from_numpy(draws), torch.from_numpy(mean), not finite


def _array(tensor: Tensor, dtype: torch.dtype = torch.float32) -> np.ndarray:
    return tensor.to(dtype).contiguous().numpy()
