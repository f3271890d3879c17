"""Engine `onnxruntime`: the classifier's ONNX graph, on the CPU."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastflow.common import openmp
from fastflow.common.onnx import onnxruntime, open_session
from fastflow.engines import tracing
from fastflow.engines.base import EXACT, Shape, Unfit, check, probes
from fastflow.engines.onnxruntime.graph import export, to_onnx
from fastflow.engines.onnxruntime.operators import RULES
from fastflow.engines.torch import TorchEngine
from fastflow.head.rows import Encoded
from fastflow.inputs.preprocess import Preprocess
from fastflow.model.model import Model

# One thread takes about four images of 224 px at a time. With fewer it waits for the weights, and
# with more the activations leave its caches.
TASK_VALUES = 4 * 3 * 224 * 224


class OnnxRuntimeEngine:
    """A few images share all threads. More are dealt out, so that no thread waits for another."""

    name = "onnxruntime"

    def __init__(self, graph: bytes, preprocess: Preprocess | None) -> None:
        self.graph = graph
        self.sessions: dict[tuple[int, int], Any] = {}
        self.affine: Any = preprocess and preprocess.affine().numpy()[..., None, None]

    def session(self, threads: int) -> Any:
        key = threads, (threads > 1) * os.getpid()  # a forked child has none of its threads
        if (found := self.sessions.get(key)) is None:
            found = self.sessions[key] = open_session(self.graph, threads)
        return found

    def __call__(self, pixels: Tensor) -> Encoded:
        images = (pixels.float() if pixels.is_floating_point() else pixels).numpy(force=True)
        openmp.stop()
        threads = torch.get_num_threads()
        workers = 1 if len(images) < 2 * threads else threads
        run = partial(self._run, self.session(threads // workers))
        rounds = math.ceil(images.size / (TASK_VALUES * workers))
        if workers * rounds == 1:
            return Encoded(*map(torch.from_numpy, run(images)))
        tasks = np.array_split(images, min(workers * rounds, len(images)))
        options, pool = onnxruntime().RunOptions(), ThreadPoolExecutor(workers)
        try:
            parts = list(pool.map(lambda task: run(task, options), tasks))
        finally:
            options.terminate = True  # after Ctrl-C
            pool.shutdown(cancel_futures=True)
        return Encoded(*(torch.from_numpy(np.concatenate(p)) for p in zip(*parts, strict=True)))

    def _run(self, session: Any, images: np.ndarray, options: Any = None) -> list[np.ndarray]:
        # In NumPy, since torch would wake its own threads.
        if images.dtype == np.uint8:
            images = images.astype(np.float32, order="C")
            images *= self.affine[0]
            images += self.affine[1]
        return session.run(None, {"images": images}, options)


def trace_classifier(model: Model, shape: Shape) -> tracing.Trace:
    """In the operators that have an ONNX form, which the `native` engine starts from too."""
    if tracing.has_hooks(model.require_classifier()):
        raise Unfit(tracing.HOOKED)
    return tracing.trace(tracing.Encoder(model), [model.prepare(probes(model, shape))], RULES)


def trace(
    model: Model, shape: Shape, *, general: bool = False, traced: tracing.Trace | None = None
) -> tuple[bytes, OnnxRuntimeEngine]:
    """The float32 graph, and its engine, which has passed its check.

    `general` allows torch's exporter, for a classifier with a rare operator: see `graph.export`.
    """
    pixels = probes(model, shape)
    if general:
        tracing.refuse_untraceable(model, pixels)
        graph = export(tracing.Encoder(model), {"images": model.prepare(pixels)}, Encoded._fields)
    else:
        graph = to_onnx(traced or trace_classifier(model, shape), ["images"], Encoded._fields)
    engine = OnnxRuntimeEngine(graph, model.preprocess)
    check(model, engine, pixels, TorchEngine(model)(pixels), EXACT)
    return graph, engine
