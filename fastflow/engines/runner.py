"""Picks an engine for each batch of a job, and keeps those that it prepares."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fastflow import backends, snapshots
from fastflow.engines import costs, runtime, tracing
from fastflow.engines.base import Encoded, Engine, Shape, Unfit
from fastflow.engines.eager import Eager, holds_in_half
from fastflow.engines.replay import Replay, Tail
from fastflow.inputs.images import Images, as_items, read_batches
from fastflow.model import Model

GPU = "cuda"
MAX_SLOTS = 6  # for each classifier; a prepared one holds a copy of its weights
TASKS = 4  # for each thread in a batch, so that the wait for the last is a small part of it

log = logging.getLogger("fastflow")


@dataclass
class Slot:
    """One kind of input to one classifier."""

    half: bool
    engine: Engine | None = None
    refusal: str | None = None  # why there will be none
    work: costs.Work | None = None
    images: int = 0  # that eager torch has run so far
    batches: int = 0


class Runner:
    """Runs the classifier for one job of `count` images.

    Eager torch runs until a faster engine would have paid for its preparation, counting the
    images that came before and those that this job still has.
    """

    def __init__(self, model: Model, count: int, precision: str = "auto", backend: str = "auto"):
        self.model, self.left, self.classifier = model, count, model.require_classifier()
        weight = next(self.classifier.parameters(), None)
        device = model.device if weight is None else weight.device
        self.on_gpu, self.int8 = device.type == GPU, precision == "int8"
        if self.int8 and device.type != "cpu":
            raise ValueError(f'precision="int8" runs on the CPU, and the model is on {device}')
        # A classifier in another precision than float32 runs as its user set it up.
        ordinary = weight is not None and weight.dtype is torch.float32
        self.fast = self.int8 or (
            ordinary
            and (self.on_gpu or device.type == "cpu")
            and backend != "torch"
            and precision != "float64"
        )
        self.size = model.batch_size()
        self.variant: tuple[object, ...]
        if self.on_gpu:
            # The stem is a Triton kernel, which "auto" passes over as long as it does the head's.
            triton = backends.BACKENDS["triton"]
            wanted = backend != "auto" or triton.verified
            self.variant = (precision in ("auto", "half"), wanted and not triton.missing(device))
        else:
            threads = torch.get_num_threads()
            few = threads > 1 and count < 2 * threads
            # A forked child has none of a session's threads.
            self.variant = (self.int8, threads, few and os.getpid())
            self.size = max(self.size, min(self.size * TASKS * threads // 2, 1024))
        # How the last batch ran.
        self.engine, self.precision = Eager.name, None if not self.int8 else "int8"

    def __call__(self, pixels: Tensor, tail: Tail | None = None) -> Encoded:
        """The features and logits of what `read_batch` gives, and maybe the output of `tail`."""
        model, shape = self.model, tuple(pixels.shape[1:])
        if not self.fast:
            return Eager(model)(pixels)
        key = (shape, model.preprocess, model.last_layer, model.feature_layer, *self.variant)
        # A graph starts at once. Whether its weights were current is found out while it runs.
        known = snapshots.latest.get(self.classifier) if self.on_gpu else None
        slot = known and known.kept.get(key)
        if not (known and slot and slot.engine):
            known, slot = None, self._slot(key, shape, len(pixels))
        self.left -= len(pixels)
        engine, found = slot.engine or Eager(model, slot.half), None
        if isinstance(engine, Replay):
            found = engine.launch(pixels, tail, known.is_current if known else lambda: True)
            if known and found is None and snapshots.snapshot(self.classifier) is not known:
                self.left += len(pixels)
                return self(pixels, tail)
        else:
            found = engine(pixels)
            if slot.half and not all(output.isfinite().all() for output in found):
                found = None
        self.engine, self.precision = engine.name, "half" if slot.half else self.precision
        return found or Eager(model)(pixels)  # after an overflow

    def prepare(self, shape: Shape) -> Slot:
        """Get the engine ready now, whatever it costs."""
        model = self.model
        key = (shape, model.preprocess, model.last_layer, model.feature_layer, *self.variant)
        with tracing.LOCK:
            return self._slot(key, shape, None)

    def _slot(self, key: object, shape: Shape, images: int | None) -> Slot:
        known = snapshots.snapshot(self.classifier)
        slot = known.kept.get(key)
        if slot is None:
            slot = Slot(self.on_gpu and bool(self.variant[0]) and holds_in_half(self.model, shape))
            if self.int8:
                slot.engine = self._build(shape, False)
            known.keep(key, slot, MAX_SLOTS)
        if slot.engine or slot.refusal:
            return slot
        # A thread that finds another one preparing does not wait for it.
        if (images is None or self._pays(slot, shape)) and tracing.LOCK.acquire(blocking=False):
            try:
                slot.engine = slot.engine or self._build(shape, slot.half)
            except Exception as error:  # tracers and runtimes have errors of every type
                slot.refusal = str(error).strip().partition("\n")[0] or repr(error)
                log.info("the classifier runs in eager torch: %s", slot.refusal)
            finally:
                tracing.LOCK.release()
        slot.images, slot.batches = slot.images + (images or 0), slot.batches + 1
        return slot

    def _pays(self, slot: Slot, shape: Shape) -> bool:
        images = slot.images + max(self.left, 0)
        if images <= costs.LEAST_IMAGES:
            return False
        slot.work = slot.work or costs.Work(self.model, shape)
        return slot.work.pays(images, slot.batches + self.left // self.model.batch_size())

    def _build(self, shape: Shape, half: bool) -> Engine:
        model = self.model
        if self.on_gpu:
            return Replay(model, shape, half, stem=bool(self.variant[1]))
        threads, few = torch.get_num_threads(), bool(self.variant[2])
        if not self.int8:
            return runtime.trace(model, shape, threads, few)[1]
        if model.quantised is None:
            raise ValueError(
                'precision="int8" needs calibrating on your images first: run fastflow.quantize '
                "(fastflow quantize)"
            )
        graph = model.quantised.graph_for(self.classifier, shape)
        return runtime.Runtime(graph, model.preprocess, threads, few)


def encode_images(model: Model, images: Images) -> Iterator[Encoded]:
    """The features and logits of images in any form, a batch at a time."""
    items = as_items(images)
    runner = Runner(model, len(items))
    return map(runner, read_batches(items, model.preprocess, runner.size, runner.on_gpu))


def optimize(
    model: Model, shape: Shape | None = None, *, backend: str = "auto", precision: str = "auto"
) -> str:
    """Prepare the classifier's fastest engine now, so that no later call waits for it.

    Returns the engine's name. If the classifier must stay in eager torch, the error says why.

    Args:
        shape: Of one image, such as (3, 224, 224). By default, the one that preprocessing makes.
        backend, precision: As they will be given to `sample`.
    """
    if shape is None:
        if model.preprocess is None:
            raise ValueError("this model does not know its input's size: pass shape=")
        shape = (model.preprocess.channels, *model.preprocess.size)
    for count in (1, 2**20):
        runner = Runner(model, count, precision, backend)
        if not runner.fast:
            raise Unfit(
                "only a float32 classifier on a CPU or a CUDA GPU has a faster engine, and not "
                'under backend="torch" or precision="float64"'
            )
        slot = runner.prepare(tuple(shape))
        if slot.engine is None:
            raise Unfit(f"the classifier runs in eager torch: {slot.refusal}")
    assert slot.engine is not None
    return slot.engine.name
