"""Engine `cudnn`: the fused classifier, and the head after it, replayed as one CUDA graph."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastflow.common import cuda_graphs
from fastflow.common.weight_cache import Snapshot
from fastflow.engines import tracing
from fastflow.engines.base import HEADROOM, NARROW, Encoded, Shape, check, probes
from fastflow.engines.cudnn import fusion
from fastflow.model.model import Model

# Batches are padded to a size of four significant bits: 48 sizes up to 256, with 4% to spare on
# average. The graphs share one pool of memory, and the oldest goes when there are too many.
SIZE_BITS = 4
MAX_GRAPHS = 128


class Tail(NamedTuple):
    """What to run on the features and logits within the graph."""

    key: Hashable
    noise: Tensor
    run: Callable[[Tensor, Tensor, Tensor], Encoded]


def padded_size(images: int) -> int:
    step = 1 << max(0, images.bit_length() - SIZE_BITS)
    return -(-images // step) * step


class CudnnEngine:
    name = "cudnn"

    def __init__(self, model: Model, shape: Shape, half: bool, stem: bool) -> None:
        pixels = probes(model, shape).to(model.device)
        right = tracing.reference(model, pixels)
        dtype = torch.float16 if half else torch.float32
        with torch.inference_mode(False), torch.no_grad():
            self.module = fusion.fuse(model, model.prepare(pixels[:2]), dtype, stem)
        self.shape, self.device = shape, model.device
        # Floats have no bounds of their own. Past this one, a batch counts as an overflow.
        self.bound = model.prepare(pixels).abs().max().item() * HEADROOM / 4 if half else None
        self.inputs: dict[tuple[int, torch.dtype], Tensor] = {}
        self.graphs: dict[Hashable, Any] = {}
        self.recorder = cuda_graphs.Recorder(self.device)
        self.lock = threading.Lock()
        check(model, self, pixels, right, NARROW)
        check(model, self, model.prepare(pixels), right, NARROW)

    def __call__(self, pixels: Tensor) -> Encoded:
        return self.launch(pixels, None, None) or ()

    def launch(
        self, pixels: Tensor, tail: Tail | None, made_from: Snapshot | None
    ) -> Encoded | None:
        """None if a number overflowed or `made_from`, which is checked meanwhile, is stale."""
        count = len(pixels)
        dtype = torch.float32 if pixels.is_floating_point() else pixels.dtype
        key = (padded_size(count), dtype, tail and tail.key)
        with self.lock, torch.inference_mode():
            replay, inputs, outputs, own = self.graphs.get(key) or self._record(key, tail)
            inputs[:count].copy_(pixels, non_blocking=True)
            if tail:
                own.noise.copy_(tail.noise)
            replay()
            with torch.inference_mode(False):
                *found, total = (output[:count].clone() for output in outputs)
            current = made_from is None or made_from.is_current()
            # Reading the total waits for the device, after which the buffers are free again.
            return tuple(found) if total.cpu().isfinite().all() and current else None

    def _record(self, key: tuple[int, torch.dtype, Hashable], tail: Tail | None) -> Any:
        size, dtype, _ = key
        room = 1 << (size - 1).bit_length()
        if (room, dtype) not in self.inputs:
            self.inputs[room, dtype] = torch.zeros(
                room, *self.shape, dtype=dtype, device=self.device
            )
        inputs = self.inputs[room, dtype][:size]
        tail = tail and tail._replace(noise=tail.noise.clone())

        def run() -> Encoded:
            with torch.autocast(self.device.type, enabled=False):
                features, logits = self.module(inputs)
                rest = tail.run(features, logits, tail.noise) if tail else ()
                total = features.sum(dim=1) + logits.sum(dim=1)
                if self.bound and dtype.is_floating_point:
                    peaks = torch.linalg.vector_norm(inputs.flatten(1), torch.inf, dim=1)
                    total.masked_fill_(peaks > self.bound, torch.nan)
                return features, logits, *rest, total

        replay, outputs = self.recorder.record(run)
        if len(self.graphs) == MAX_GRAPHS:
            del self.graphs[next(iter(self.graphs))]
        # The tail is kept because the graph points into its weights.
        self.graphs[key] = replay, inputs, outputs, tail
        return self.graphs[key]
