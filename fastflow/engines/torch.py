"""Engine `torch`: the classifier as it is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastflow.engines.base import HEADROOM, NARROW, Shape, Unfit, check, probes
from fastflow.head.rows import Encoded
from fastflow.model.model import Model


@dataclass(frozen=True)
class TorchEngine:
    model: Model
    half: bool = False

    @property
    def name(self) -> str:
        """A classifier that is a graph brings its own runtime."""
        return "torch" if self.model.trainable else "onnxruntime"

    def __call__(self, pixels: Tensor) -> Encoded:
        model = self.model
        # The caller's autocast is set aside, since the other engines would not follow it.
        with torch.no_grad(), torch.autocast(model.device.type, torch.float16, self.half):
            parts = pixels.split(model.batch_size(pixels.shape[1:]))
            found = Encoded.join(model.encode(model.prepare(part)) for part in parts)
        if self.half and not all(tensor.isfinite().all() for tensor in found):
            raise OverflowError("the classifier overflowed")
        return found


class _Peak(TorchFunctionMode):
    """The largest value that a convolution, a norm or a ReLU gives."""

    largest = 0.0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in ("conv2d", "batch_norm", "relu", "relu_"):
            self.largest = max(self.largest, output.abs().max().item())
        return output


def holds_in_half(model: Model, shape: Shape) -> bool:
    pixels = probes(model, shape)
    try:
        with _Peak() as peak:
            right = TorchEngine(model)(pixels)
        check(model, TorchEngine(model, half=True), pixels, right, NARROW)
    except (Unfit, OverflowError, RuntimeError):
        return False
    # cuDNN's fused ReLU may turn an overflow's NaN into 0, so there must be none to find.
    return peak.largest * HEADROOM < torch.finfo(torch.float16).max
