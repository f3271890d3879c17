"""Engine `native`: the classifier's trace on the C++ kernels in csrc/cpu/engine."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from fastflow.backends import cpu
from fastflow.engines.base import Beyond
from fastflow.engines.native.packing import pack
from fastflow.engines.native.steps import Program, View, aligned
from fastflow.head.rows import Encoded
from fastflow.inputs.preprocess import Preprocess

# Multiplications of each thread in one call, a second at most, so that Ctrl-C is heard.
CALL_MULTIPLICATIONS = 4e10
# One large value coarsens its whole row. The measured error says nothing of an image whose rows
# are this many times as coarse as any probe's, in any layer.
HEADROOM = 3


def precisions() -> tuple[str, ...]:
    """Those that the kernels have on this processor."""
    isa = None if cpu.UNAVAILABLE else cpu.instruction_set()
    if isa in (None, "neon"):
        return ()
    return ("float32", "half", "int8") if isa == "avx512vnni" else ("float32", "half")


class NativeEngine:
    name = "native"

    def __init__(self, program: Program, preprocess: Preprocess | None, precision: str) -> None:
        isa = cpu.instruction_set()
        self.network = cpu._cpu.Network(isa, pack(program, precision, isa), *program[1:])
        self.narrow = precision != "float32"
        channels = program.steps[0].sizes[-1]
        self.as_they_are = np.array([[1] * channels, [0] * channels], np.float32)
        self.affine: Any = preprocess and preprocess.affine().numpy()
        weighted = [step for step in program.steps if step.weights is not None]
        work = sum(math.prod(step.sizes[:-1]) * step.weights.size for step in weighted)
        self.at_once = max(1, int(CALL_MULTIPLICATIONS / max(work, 1)))
        self.spare: list[np.ndarray] = []  # working memory, one piece for each caller at a time
        self.limits: np.ndarray | None = None  # of each step's coarseness, once the probes have run

    def __call__(self, pixels: Tensor) -> Encoded:
        features, logits, coarseness = self.run(pixels)
        found = Encoded(torch.from_numpy(features), torch.from_numpy(logits))
        if self.limits is not None and not (within := coarseness <= self.limits).all():
            raise Beyond(found, np.flatnonzero(~within.all(axis=1)).tolist())
        return found

    def set_limits(self, pixels: Tensor) -> Encoded:
        """Takes these as the images that the engine's error is measured on, and runs them."""
        features, logits, coarseness = self.run(pixels)
        if self.narrow:
            self.limits = HEADROOM * np.nan_to_num(coarseness.max(axis=0), posinf=0)
        return Encoded(torch.from_numpy(features), torch.from_numpy(logits))

    def run(self, pixels: Tensor) -> list[np.ndarray]:
        """The features, the logits, and for each step the sum of the scales of an image's rows."""
        threads, count = torch.get_num_threads(), pixels.shape[0]
        if count > self.at_once * threads:
            parts = map(self.run, pixels.split(self.at_once * threads))
            return list(map(np.concatenate, zip(*parts, strict=True)))
        floats = pixels.dtype is not torch.uint8
        images = (pixels.float() if floats else pixels).numpy(force=True)
        needed = self.network.memory_floats(threads, count)
        try:
            memory = self.spare.pop()
        except IndexError:
            memory = aligned(needed)
        memory = memory if len(memory) >= needed else aligned(needed)
        found = self.network.run(
            images, self.as_they_are if floats else self.affine, threads, memory
        )
        self.spare.append(memory)
        return found


def digest(program: Program, pixels: Tensor) -> str:
    """Of all that a program computes for these preprocessed pixels."""
    total = xxhash.xxh3_128(pixels.contiguous().numpy().data)
    total.update(repr(program[1:]).encode())
    for step in program.steps:
        fields: dict[str, Any] = {
            name: value._replace(constant=None) if isinstance(value, View) else None
            for name, value in vars(step).items()
            if isinstance(value, View | np.ndarray)
        }
        total.update(repr(replace(step, **fields)).encode())
        for value in map(vars(step).get, fields):
            array = value.constant if isinstance(value, View) else value
            total.update(b"" if array is None else np.ascontiguousarray(array).data)
    return total.hexdigest()
