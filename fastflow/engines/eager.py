"""Engine `torch`: the classifier as it is."""

import torch
from torch import Tensor

from fastflow.engines.base import NARROW, Encoded, Shape, Unfit, check, probes
from fastflow.model import Model


class Eager:
    name = "torch"

    def __init__(self, model: Model, half: bool = False) -> None:
        self.model, self.half = model, half

    def __call__(self, pixels: Tensor) -> Encoded:
        model = self.model
        # The caller's autocast is set aside, since the other engines would not follow it.
        with torch.no_grad(), torch.autocast(model.device.type, torch.float16, self.half):
            parts = [model.encode(model.prepare(part)) for part in pixels.split(model.batch_size())]
        return parts[0] if len(parts) == 1 else tuple(map(torch.cat, zip(*parts, strict=True)))


def holds_in_half(model: Model, shape: Shape) -> bool:
    pixels = probes(model, shape)
    try:
        check(model, Eager(model, half=True), pixels, Eager(model)(pixels), NARROW)
    except (Unfit, RuntimeError):
        return False
    return True
