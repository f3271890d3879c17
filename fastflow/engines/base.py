"""What every engine provides, and the check that it must pass."""

from collections.abc import Callable, Iterable
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from fastflow.head.rows import Encoded, read_rows
from fastflow.model.model import Model

Shape = tuple[int, ...]  # of one image

# How far an engine may be from the classifier, as a share of the size of its output. Both are
# about five times what ordinary networks show. A GPU's float32 is TF32, so it counts as narrow.
EXACT, NARROW = 1e-4, 1e-2
MAX_PROBABILITY_ERROR = 0.01
# How many times larger than on the probes float16 must let activations be.
HEADROOM = 32


class Engine(Protocol):
    """One way to run a classifier, on what `read_batch` gives. Several threads may call it.

    It raises OverflowError for a batch that its precision cannot hold.
    """

    @property
    def name(self) -> str: ...

    def __call__(self, pixels: Tensor) -> Encoded: ...


class Unfit(ValueError):
    """An engine would not compute what the classifier does."""


class Beyond(OverflowError):
    """Some images of a batch lie outside the range that an engine's precision was checked for."""

    def __init__(self, found: Encoded, rows: list[int]) -> None:
        super().__init__("the classifier's activations are out of range")
        self.found, self.rows = found, rows


def first_line(error: Exception) -> str:
    """A tracer's message goes on for pages."""
    return str(error).strip().partition("\n")[0] or repr(error)


def probes(model: Model, shape: Shape, count: int = 3) -> Tensor:
    """Images, from smooth to sharp. They are not the job's, so no job decides for another."""
    generator = torch.Generator().manual_seed(0)
    if len(shape) != 3:
        return torch.rand(count, *shape, generator=generator, device="cpu")
    sides = (3 ** (1 + i % 3) for i in range(count))
    grids = [torch.rand(1, shape[0], k, k, generator=generator, device="cpu") for k in sides]
    images = torch.cat([interpolate(grid, shape[1:], mode="bilinear") for grid in grids])
    return (255 * images).to(torch.uint8) if model.preprocess else images


def require_rows(outputs: Iterable[Tensor], count: int) -> None:
    """A trace of two and three images knows nothing of a module that splits a larger batch."""
    if any(len(output) != count for output in outputs):
        raise Unfit("its trace holds for small batches alone")


def check(
    model: Model, run: Callable[[Tensor], Encoded], pixels: Tensor, right: Encoded, tolerance: float
) -> None:
    """On one image and on three, as engines are traced on two."""
    for count in (1, 3):
        compare(model, run(pixels[:count]), Encoded(*(t[:count] for t in right)), tolerance)


def compare(model: Model, found: Encoded, right: Encoded, tolerance: float) -> None:
    for ours, theirs in zip(found, right, strict=True):
        if ours.shape != theirs.shape:
            raise Unfit("its trace holds for one batch size alone")
        # Logits may all be near zero, where only their absolute error matters.
        size = theirs.float().norm().clamp(min=theirs is right.logits)
        if not (ours - theirs).norm() <= tolerance * size:
            raise Unfit("the faster form gave other features or logits")
    if (_probs(model, found) - _probs(model, right)).abs().max() > MAX_PROBABILITY_ERROR:
        raise Unfit("the faster form gave other probabilities")


@torch.no_grad()
def _probs(model: Model, encoded: Encoded) -> Tensor:
    """The classifier's, and the reader's, which may magnify an error in the taps."""
    head, found = model.head, [model.space.softmax(encoded.logits.float())]
    if head.reader is not None:
        found.append(head.log_prior(read_rows(head, *encoded).logits).exp().float())
    return torch.stack(found)
