"""Engine `torch`: the classifier as it is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastflow.engines.base import HEADROOM, NARROW, Encoded, Shape, Unfit, check, probes
from fastflow.model.model import Model


class TorchEngine:
    name = "torch"

    def __init__(self, model: Model, half: bool = False) -> None:
        self.model, self.half = model, half

    def __call__(self, pixels: Tensor) -> Encoded:
        model = self.model
        # The caller's autocast is set aside, since the other engines would not follow it.
        with torch.no_grad(), torch.autocast(model.device.type, torch.float16, self.half):
            parts = [
                model.encode(model.prepare(part))
                for part in pixels.split(model.batch_size(pixels.shape[1:]))
            ]
        return parts[0] if len(parts) == 1 else tuple(map(torch.cat, zip(*parts, strict=True)))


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
    except (Unfit, RuntimeError):
        return False
    # cuDNN's fused ReLU may turn an overflow's NaN into 0, so there must be none to find.
    return peak.largest * HEADROOM < torch.finfo(torch.float16).max
