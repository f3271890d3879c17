"""Engine `cudnn`: the fused classifier, replayed as a CUDA graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastflow.common.cuda_graphs import BatchGraphs
from fastflow.engines.base import HEADROOM, NARROW, Shape, check, probes, require_rows
from fastflow.engines.cudnn import fusion
from fastflow.engines.torch import TorchEngine
from fastflow.head.rows import Encoded
from fastflow.model.model import Model


class CudnnEngine:
    name = "cudnn"

    def __init__(self, model: Model, shape: Shape, half: bool, stem: bool) -> None:
        pixels = probes(model, shape).to(model.device)
        right = TorchEngine(model)(pixels)
        dtype = torch.float16 if half else torch.float32
        with torch.inference_mode(False), torch.no_grad():
            self.module = fusion.fuse(model, model.prepare(pixels[:2]), dtype, stem)
        # Floats have no bounds of their own. Past this one, a batch counts as an overflow.
        self.bound = model.prepare(pixels).abs().max().item() * HEADROOM / 4 if half else None
        self.graphs = BatchGraphs(model.device)
        check(model, self, pixels, right, NARROW)
        check(model, self, model.prepare(pixels), right, NARROW)

    def __call__(self, pixels: Tensor) -> Encoded:
        return checked(self.graphs.replay(None, self.forward, pixels))

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What a graph holds: features, logits, and a sum that an image's overflow spoils."""
        features, logits = self.module(pixels)
        require_rows((features, logits), len(pixels))
        total = features.sum(dim=1) + logits.sum(dim=1)
        if self.bound and pixels.is_floating_point():
            peaks = torch.linalg.vector_norm(pixels.flatten(1), torch.inf, dim=1)
            total.masked_fill_(peaks > self.bound, torch.nan)
        return features, logits, total


def checked(outputs: Sequence[Tensor]) -> Encoded:
    """From what `forward` gave."""
    features, logits, total = outputs
    if not total.cpu().isfinite().all():
        raise OverflowError("the classifier overflowed")
    return Encoded(features, logits)
