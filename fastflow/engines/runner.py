"""Picks an engine for each batch of a job, and keeps those that it prepares."""

import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastflow.backends.triton import Triton
from fastflow.common import qualification
from fastflow.common.weight_cache import WeightCache
from fastflow.engines import costs, processor, tracing
from fastflow.engines.base import Beyond, Engine, Shape, Unfit, first_line, probes, require_rows
from fastflow.engines.cudnn import CudnnEngine, qualify
from fastflow.engines.measured import Measured, measure, more_probes
from fastflow.engines.torch import TorchEngine, holds_in_half
from fastflow.head.rows import Encoded
from fastflow.inputs.images import Images, as_items, float_shape, read_batches
from fastflow.model.model import Model

GPU = "cuda"
WIDER: dict[str | None, str] = {"int8": "half", "half": "float32"}
TASKS = 4  # for each thread in a batch, so that the wait for the last is a small part of it

log = logging.getLogger("fastflow")


@dataclass
class Slot:
    """One kind of input to one classifier."""

    precision: str
    engine: Engine | None = None
    rounding: Measured | None = None  # of a precision that is narrower than float32
    refusal: str | None = None  # why there will be none
    work: costs.Work | None = None
    done: costs.Load = field(default_factory=costs.Load)  # by eager torch, so far


class Runner:
    """Runs the classifier for one job of `count` images.

    Eager torch runs until a faster engine would have paid for its preparation, counting the
    images that came before and those that this job still has.

    Args:
        precision: The classifier's, from `Precision.resolve`.
        shape: Of an image, if it is not the one that preprocessing makes.
        weights: The classifier's cache, if this job has already looked it up.
    """

    def __init__(
        self,
        model: Model,
        count: int,
        precision: str | None = "half",
        shape: Shape | None = None,
        weights: WeightCache | None = None,
    ) -> None:
        self.model, self.left, self.calls = model, count, 1
        weight = next(model.require_classifier().parameters(), None)
        self.device = model.device if weight is None else weight.device
        self.dtype = torch.get_default_dtype() if weight is None else weight.dtype
        self.on_gpu, on_cpu = self.device.type == GPU, self.device.type == "cpu"
        self.size = model.batch_size(shape) if count > 1 else 1
        self.fitting: int | None = None  # images at once, after memory has run out
        # "half" is only asked for, and must pass its check. None is the classifier as it is.
        self.asked: str | None = None
        self.slot: Slot | None = None  # of the last batch, which `engine` ran in `precision`
        self.engine: str | None = None
        self.precision: str | None = None
        self.rounding: Measured | None = None  # once a batch has run in a narrow one
        self.checked = weights

        if precision == "int8" and not on_cpu:
            raise ValueError(f'precision="int8" runs on the CPU, and the model is on {self.device}')
        if not model.trainable and precision != "int8":
            return
        if precision is None or not (precision == "int8" or self.dtype is torch.float32):
            return
        if self.on_gpu or on_cpu:
            self.asked = precision
        if on_cpu:
            self.size = min(self.size * TASKS * torch.get_num_threads() // 2, 1024)

    @property
    def weights(self) -> WeightCache:
        self.checked = self.checked or self.model.classifier_cache()
        return self.checked

    def __call__(self, pixels: Tensor) -> Encoded:
        """The features and logits of what `read_batch` gives."""
        return self.run(self.pick(pixels), pixels)

    def pick(self, pixels: Tensor) -> Engine:
        """The engine for the job's next batch."""
        if self.asked is None:
            plain = TorchEngine(self.model)
            self.engine, self.precision = plain.name, str(self.dtype).removeprefix("torch.")
            return plain
        shape = tuple(pixels.shape[1:])
        slot = self.slot = self._slot(shape)
        if not (slot.engine or slot.refusal):
            slot.done += costs.Load(len(pixels), 1, self.calls)
            # A thread that finds another one preparing does not wait for it.
            if self._pays(slot, shape, self.left - len(pixels)) and self._qualified(slot, False):
                self.weights.seal()  # which may find that they have changed, and the slot with them
                slot = self.slot = self._slot(shape)
                self._prepare(slot, shape, wait=False)
                if slot.refusal:
                    _warn(f"the classifier runs in eager torch: {slot.refusal}")
        self.left, self.calls = self.left - len(pixels), 0
        engine = slot.engine or TorchEngine(self.model, slot.precision == "half")
        self.engine, self.precision = engine.name, slot.precision
        self.rounding = slot.rounding or self.rounding
        return engine

    def run(self, engine: Engine, pixels: Tensor) -> Encoded:
        """`engine(pixels)`, or what must take its place if that fails."""
        if self.fitting and len(pixels) > self.fitting:
            return Encoded.join(self.run(engine, part) for part in pixels.split(self.fitting))
        slot, fallback = self.slot, engine
        try:
            found = engine(pixels)
            require_rows(found, len(pixels))
            return found
        except Beyond as beyond:
            exact = Runner(self.model, len(beyond.rows), "float32", weights=self.checked)
            return beyond.found.with_rows(beyond.rows, exact(pixels[beyond.rows]))
        except OverflowError:
            fallback = TorchEngine(self.model)
            if engine == fallback:
                raise
        except (torch.OutOfMemoryError, MemoryError):
            if len(pixels) == 1:
                raise
            self.fitting = len(pixels) // 2
        except Exception as error:  # it passed its check, but not for this batch
            if slot is None or isinstance(engine, TorchEngine) or slot.precision == "int8":
                raise
            slot.engine, slot.refusal = None, first_line(error)
            if not self.on_gpu:
                slot.precision, slot.rounding, self.precision = "float32", None, "float32"
            _warn(f"the engine {engine.name} failed, so eager torch takes over: {slot.refusal}")
            fallback, self.engine = TorchEngine(self.model, slot.precision == "half"), "torch"
        # Outside the handlers, whose traceback holds the failed batch's memory.
        return self.run(fallback, pixels)

    def wider(self, count: int) -> "Runner":
        """For `count` images that must run again, in the next wider type."""
        return Runner(self.model, count, WIDER[self.asked], weights=self.checked)

    def prepare(self, shape: Shape) -> Engine:
        """Get the engine ready now, whatever it costs."""
        if not self.model.trainable:
            self(probes(self.model, shape, 1))
            return TorchEngine(self.model)
        if self.asked is None:
            raise Unfit(
                "only a float32 classifier on a CPU or a CUDA GPU has a faster engine, and not "
                'under backend="torch" or precision="float64"'
            )
        self.weights.seal()
        slot = self._slot(shape)
        hooked = tracing.has_hooks(self.model.require_classifier())
        if not (slot.engine or hooked) and self._qualified(slot, True):
            self._prepare(slot, shape, wait=True)
        if slot.engine is None:
            verdict = None if slot.refusal else qualification.verdict(qualify.ENGINE, self.device)
            why = verdict.reason if verdict else slot.refusal
            raise Unfit(f"the classifier runs in eager torch: {why}")
        return slot.engine

    def _slot(self, shape: Shape) -> Slot:
        model, int8 = self.model, self.asked == "int8"

        def make() -> Slot:
            slot = Slot("int8" if int8 else "float32")
            if int8:
                self.weights.seal()
                slot.engine, _, slot.rounding = processor.prepare_int8(model, shape)
            elif tracing.has_hooks(model.require_classifier()):
                # They must not see made-up images either. Whoever set them expects eager torch.
                slot.refusal = tracing.HOOKED
                log.info("the classifier runs in eager torch: %s", slot.refusal)
            elif self.on_gpu and self.asked == "half":
                self.weights.seal()
                if holds_in_half(model, shape):
                    slot.precision = "half"
                    slot.rounding = measure(
                        model, TorchEngine(model, half=True), more_probes(model, shape)
                    )
            return slot

        key = (
            shape,
            model.preprocess,
            model.readout,
            model.head.taps,
            int8 and model.quantised,
            self.asked,
        )
        if self.checked is None and not (int8 or (self.on_gpu and self.asked == "half")):
            # Eager torch runs the weights themselves, so a call that stays there reads none.
            unread = self.model.classifier_cache(read=False)
            slot = unread.get(key, make)
            if slot.engine is None or unread.frozen:
                return slot
        return self.weights.get(key, make)

    def _pays(self, slot: Slot, shape: Shape, left: int) -> bool:
        left = max(left, 0)
        if slot.done.images + left <= costs.LEAST_IMAGES:
            return False
        slot.work = slot.work or costs.Work(self.model, shape)
        return slot.work.pays(slot.done + costs.Load(left, left // self.model.batch_size(shape)))

    def _qualified(self, slot: Slot, wait: bool) -> bool:
        """Whether this card may run the engine. Asking starts the checks that have not run."""
        if not self.on_gpu:
            return True
        verdict = qualification.verdict(qualify.ENGINE, self.device, wait)
        if not Triton.missing(self.device):
            qualification.passed(qualify.STEM, self.device)
        if verdict and not verdict.passed and verdict.expires is None:
            slot.refusal = f"cudnn failed its check on this card: {verdict.reason}"
        return bool(verdict and verdict.passed)

    def _prepare(self, slot: Slot, shape: Shape, wait: bool) -> None:
        if not tracing.LOCK.acquire(blocking=wait):
            return
        try:
            if slot.engine is None and self.on_gpu:
                engine = self._cudnn(shape, slot.precision == "half", wait)
                slot.rounding = slot.rounding and measure(
                    self.model, engine, more_probes(self.model, shape)
                )
                slot.engine = engine
            elif slot.engine is None:
                made = processor.prepare(self.model, shape, self.asked or "float32", general=wait)
                slot.rounding, slot.engine, slot.precision = made.rounding, *made[:2]
            slot.refusal = None
        except Exception as error:  # tracers and runtimes have errors of every type
            slot.refusal = first_line(error)
        finally:
            tracing.LOCK.release()

    def _cudnn(self, shape: Shape, half: bool, wait: bool) -> Engine:
        device = self.device
        if Triton.missing(device) or not qualification.passed(qualify.STEM, device, wait=wait):
            return CudnnEngine(self.model, shape, half, stem=False)
        try:
            return CudnnEngine(self.model, shape, half, stem=True)
        except Exception as error:  # the check was of the usual stem, and this may be another
            engine = CudnnEngine(self.model, shape, half, stem=False)
            _warn(f"the classifier's stem runs in cuDNN, as its kernel failed: {first_line(error)}")
            return engine


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def encode_images(model: Model, images: Images) -> Iterator[Encoded]:
    """The float32 features and logits of images in any form, a batch at a time."""
    items = as_items(images)
    runner = Runner(model, len(items), "float32", float_shape(items))
    return map(runner, read_batches(items, model.preprocess, runner.size, runner.on_gpu))
