"""Picks an engine for each batch of a job, and keeps those that it prepares."""

import logging
import os
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastflow import backends
from fastflow.common import weight_cache
from fastflow.engines import costs, onnxruntime, tracing
from fastflow.engines.base import Encoded, Engine, Shape, Unfit, first_line
from fastflow.engines.cudnn import CudnnEngine, Tail
from fastflow.engines.torch import TorchEngine, holds_in_half
from fastflow.inputs.images import Images, as_items, float_shape, read_batches
from fastflow.model.model import Model

GPU = "cuda"
MAX_SLOTS = 6  # for each classifier; a prepared one holds a copy of its weights
TASKS = 4  # for each thread in a batch, so that the wait for the last is a small part of it

log = logging.getLogger("fastflow")


class Variant(NamedTuple):
    """What an engine is built for, beside its classifier and the shape of an image."""

    precision: str  # "half" is only asked for: the classifier must also hold in it
    stem: bool = False
    threads: int = 0
    few: bool = False
    process: int = 0


@dataclass
class Slot:
    """One kind of input to one classifier."""

    half: bool = False
    engine: Engine | None = None
    refusal: str | None = None  # why there will be none
    work: costs.Work | None = None
    images: int = 0  # that eager torch has run so far
    batches: int = 0

    def refuse(self, error: Exception) -> None:
        self.refusal, self.engine = first_line(error), None
        log.info("the classifier runs in eager torch: %s", self.refusal)


class Runner:
    """Runs the classifier for one job of `count` images.

    Eager torch runs until a faster engine would have paid for its preparation, counting the
    images that came before and those that this job still has.
    """

    def __init__(
        self,
        model: Model,
        count: int,
        precision: str = "auto",
        backend: str = "auto",
        shape: Shape | None = None,
    ) -> None:
        """`shape` is that of an image, if it is not the one that preprocessing makes."""
        self.model, self.left, self.classifier = model, count, model.require_classifier()
        weight = next(self.classifier.parameters(), None)
        device = model.device if weight is None else weight.device
        self.on_gpu, on_cpu = device.type == GPU, device.type == "cpu"
        self.size = model.batch_size(shape) if count > 1 else 1
        self.variant: Variant | None = None  # for the classifier as its user set it up
        self.made: dict[str, Any] = {}  # how the last batch ran, as fields of a result's settings

        int8 = precision == "int8"
        plain = backend == "torch" or precision == "float64"
        plain = plain or weight is None or weight.dtype is not torch.float32
        if int8 and not on_cpu:
            raise ValueError(f'precision="int8" runs on the CPU, and the model is on {device}')
        if self.on_gpu and not plain:
            # The stem is a Triton kernel, which "auto" passes over as long as it does the head's.
            triton = backends.BACKENDS["triton"]
            stem = (backend != "auto" or triton.verified) and not triton.missing(device)
            self.variant = Variant("float32" if precision == "float32" else "half", stem)
        elif on_cpu and (int8 or not plain):
            threads = torch.get_num_threads()
            few = threads > 1 and count < 2 * threads
            # A forked child has none of the threads that a session for few images has.
            self.variant = Variant(
                "int8" if int8 else "float32", False, threads, few, few * os.getpid()
            )
            self.size = min(self.size * TASKS * threads // 2, 1024)

    def __call__(self, pixels: Tensor, tail: Tail | None = None) -> Encoded:
        """The features and logits of what `read_batch` gives, and maybe the output of `tail`."""
        model, shape = self.model, tuple(pixels.shape[1:])
        if self.variant is None:
            self.made = {"engine": TorchEngine.name}
            return TorchEngine(model)(pixels)
        # A graph starts at once. Whether its weights were current is found out while it runs.
        unchecked = weight_cache.latest.get(model) if self.on_gpu else None
        slot = unchecked and unchecked.kept.get(self._key(shape))
        if not (slot and slot.engine and unchecked and unchecked.module() is self.classifier):
            unchecked, slot = None, self._slot(shape, len(pixels))
        engine = slot.engine or TorchEngine(model, slot.half)
        try:
            if isinstance(engine, CudnnEngine):
                found = engine.launch(pixels, tail, unchecked)
            else:
                found = engine(pixels)
        except Exception as error:
            passing = isinstance(error, MemoryError | torch.OutOfMemoryError)
            if passing or isinstance(engine, TorchEngine) or self.variant.precision == "int8":
                raise
            # It passed its check, but not for this batch.
            slot.refuse(error)
            return self(pixels)
        if (
            not found
            and unchecked
            and weight_cache.snapshot(self.classifier, self.model) is not unchecked
        ):
            return self(pixels, tail)
        if (
            slot.half
            and isinstance(engine, TorchEngine)
            and not all(t.isfinite().all() for t in found or ())
        ):
            found = None
        self.left -= len(pixels)
        self.made = {"engine": engine.name}
        if slot.half or self.variant.precision == "int8":  # or else the head's is the one to tell
            self.made["precision"] = self.variant.precision
        return found or TorchEngine(model)(pixels)  # after an overflow

    def prepare(self, shape: Shape) -> Engine:
        """Get the engine ready now, whatever it costs."""
        if self.variant is None:
            raise Unfit(
                "only a float32 classifier on a CPU or a CUDA GPU has a faster engine, and not "
                'under backend="torch" or precision="float64"'
            )
        with tracing.LOCK:
            slot = self._slot(shape, None)
        if slot.engine is None:
            raise Unfit(f"the classifier runs in eager torch: {slot.refusal}")
        return slot.engine

    def _key(self, shape: Shape) -> Hashable:
        model = self.model
        int8 = self.variant and self.variant.precision == "int8" and model.quantised
        return shape, model.preprocess, model.last_layer, model.feature_layer, int8, self.variant

    def _slot(self, shape: Shape, images: int | None) -> Slot:
        assert self.variant is not None
        known, key = weight_cache.snapshot(self.classifier, self.model), self._key(shape)
        slot = known.kept.get(key)
        if slot is None:
            slot = Slot()
            if self.variant.precision == "int8":
                slot.engine = _int8(self.model, shape, self.variant)
            elif tracing.has_hooks(self.classifier):  # which must not see made-up images either
                slot.refusal = tracing.HOOKED
            elif self.variant.precision == "half":
                slot.half = holds_in_half(self.model, shape)
            known.keep(key, slot, MAX_SLOTS)
        if slot.engine or slot.refusal:
            return slot
        # A thread that finds another one preparing does not wait for it.
        if (images is None or self._pays(slot, shape)) and tracing.LOCK.acquire(blocking=False):
            try:
                slot.engine = slot.engine or self._build(shape, self.variant, slot.half)
            except Exception as error:  # tracers and runtimes have errors of every type
                slot.refuse(error)
            finally:
                tracing.LOCK.release()
        slot.images, slot.batches = slot.images + (images or 0), slot.batches + 1
        return slot

    def _pays(self, slot: Slot, shape: Shape) -> bool:
        left = max(self.left, 0)
        if slot.images + left <= costs.LEAST_IMAGES:
            return False
        slot.work = slot.work or costs.Work(self.model, shape)
        return slot.work.pays(
            slot.images + left, slot.batches + left // self.model.batch_size(shape)
        )

    def _build(self, shape: Shape, variant: Variant, half: bool) -> Engine:
        if self.on_gpu:
            return CudnnEngine(self.model, shape, half, variant.stem)
        return onnxruntime.trace(self.model, shape, variant.threads, variant.few)[1]


def _int8(model: Model, shape: Shape, variant: Variant) -> Engine:
    if model.quantised is None:
        raise ValueError(
            'precision="int8" needs calibrating on your images first: run fastflow.quantize '
            "(fastflow quantize)"
        )
    graph = model.quantised.graph_for(model, shape)
    return onnxruntime.OnnxRuntimeEngine(graph, model.preprocess, variant.threads, variant.few)


def encode_images(model: Model, images: Images) -> Iterator[Encoded]:
    """The features and logits of images in any form, a batch at a time."""
    items = as_items(images)
    runner = Runner(model, len(items), shape=float_shape(items))
    return map(runner, read_batches(items, model.preprocess, runner.size, runner.on_gpu))


def optimize(
    model: Model, shape: Shape | None = None, *, backend: str = "auto", precision: str = "auto"
) -> str:
    """Prepare the classifier's fastest engine now, and not in the middle of later calls.

    Returns the engine's name. If the classifier must stay in eager torch, the error says why.

    Args:
        shape: Of one image, such as (3, 224, 224). By default, the one that preprocessing makes.
        backend, precision: As they will be given to `sample`.
    """
    backends.check_names(backend, precision)
    if shape is None:
        if model.preprocess is None:
            raise ValueError("this model does not know its input's size: pass shape=")
        shape = (model.preprocess.channels, *model.preprocess.size)
    # A CPU has one engine for a few images, and one for many.
    engines = [
        Runner(model, count, precision, backend).prepare(tuple(shape)) for count in (1, 2**20)
    ]
    return engines[0].name
