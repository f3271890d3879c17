"""Engine `native`: the classifier's trace on the C++ kernels in csrc/cpu/engine."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastflow import _cpu
from fastflow.engines.native.packing import pack
from fastflow.engines.native.steps import Program, aligned
from fastflow.head.rows import Encoded
from fastflow.inputs.preprocess import Preprocess

# Multiplications of each thread in one call, a second at most, so that Ctrl-C is heard.
CALL_MULTIPLICATIONS = 4e10


class NativeEngine:
    name = "native"

    def __init__(self, program: Program, preprocess: Preprocess | None, precision: str, isa: str):
        self.network = _cpu.Network(isa, pack(program, precision, isa), *program[1:])
        self.narrow = precision != "float32"
        channels = program.steps[0].sizes[-1]
        self.as_they_are = np.repeat(np.float32([[1], [0]]), channels, axis=1)
        self.affine: Any = preprocess and preprocess.affine().numpy()
        work = sum(
            math.prod(step.sizes[:-1]) * step.weights.size
            for step in program.steps
            if step.weights is not None
        )
        self.at_once = max(1, int(CALL_MULTIPLICATIONS / max(work, 1)))
        self.spare: list[np.ndarray] = []  # working memory, one piece for each caller at a time

    def __call__(self, pixels: Tensor) -> Encoded:
        threads = torch.get_num_threads()
        if len(pixels) > self.at_once * threads:
            return Encoded.join(map(self, pixels.split(self.at_once * threads)))
        floats = pixels.dtype is not torch.uint8
        images = (pixels.float() if floats else pixels).numpy(force=True)
        needed = self.network.memory_floats(threads, len(images))
        try:
            memory = self.spare.pop()
        except IndexError:
            memory = aligned(needed)
        memory = memory if len(memory) >= needed else aligned(needed)
        found = self.network.run(images, self.as_they_are if floats else self.affine, threads, memory)
        self.spare.append(memory)
        if self.narrow and not math.isfinite(found[0].sum() + found[1].sum()):
            raise OverflowError("the classifier overflowed")
        return Encoded(*map(torch.from_numpy, found))
