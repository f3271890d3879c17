"""The checks of the GPU backends, each against the `torch` backend that it replaces."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastflow.backends.base import Backend
from fastflow.backends.cuda import Cuda
from fastflow.backends.reference import Reference
from fastflow.backends.triton import Triton
from fastflow.common.qualification import Check
from fastflow.common.qualification.trials import Trial
from fastflow.head.methods import METHODS
from fastflow.head.network import Head
from fastflow.head.program import exact_copy, fold, fold_weights
from fastflow.head.solvers import Schedule, tabulate
from fastflow.head.space import Space

_SHARED = ("fastflow.backends.reference", "fastflow.backends.scaling", "fastflow.head")
_SOURCES: dict[type[Backend], tuple[str, ...]] = {
    Cuda: ("fastflow.backends.cuda", "fastflow.cuda_sources", *_SHARED),
    Triton: ("fastflow.backends.triton", "fastflow.kernels", "triton", *_SHARED),
}
# By backend, and then by precision.
CHECKS: dict[type[Backend], dict[str, Check]] = {
    b: {
        p: Check(f"backend {b.name} in {p}", f"{__name__}:trials", sources, (b.name, p))
        for p in b.precisions
    }
    for b, sources in _SOURCES.items()
}
# Several times the worst that the Triton kernel shows in its interpreter, on an H100's jobs.
TOLERANCE = {"float32": 2e-4, "half": 1e-2}


class Job(NamedTuple):
    sizes: tuple[int, ...]
    method: str
    anchored: bool
    solver: str
    steps: tuple[int, int]  # how many it takes, of a path of how many
    n: int
    load: int  # draws for each of the card's multiprocessors, beside those of one more image
    shared_noise: bool = True
    features: int = 512
    timed: bool = False
    unet: bool = True  # or else its output layer is all zeros, and the anchor runs alone


# The loads reach each size of tile, and the counts of draws end them raggedly, within an image
# and across images. An anchored path stops early: later on, a draw between two classes multiplies
# any rounding by thousands, so that no kernel would pass.
JOBS = (
    Job((2,), "ccfm", True, "single", (1, 1), n=100, load=0, timed=True),
    Job((2,), "ccfm", True, "single", (1, 1), n=100, load=600, timed=True),
    Job((2,), "ccfm", True, "heun", (2, 6), n=100, load=300, timed=True),
    Job((2, 3, 4), "vp", False, "euler", (3, 3), n=13, load=48, shared_noise=False, features=37),
    Job((17,), "ccfm", True, "euler", (2, 9), n=7, load=300, shared_noise=False, features=1280),
    Job((4, 4, 4), "edm", True, "euler", (1, 1), n=1, load=3, features=33),
    Job((128,), "ve", False, "heun", (2, 18), n=101, load=101, features=1),
    Job((2,) * 13, "ccfm", True, "multirate", (3, 9), n=100, load=300, timed=True),
    Job((2, 3), "edm", True, "multirate", (4, 18), n=13, load=48, shared_noise=False, features=37),
    Job((2,), "ccfm", True, "single", (1, 1), n=100, load=0, unet=False),
    Job((2,), "ccfm", True, "heun", (4, 12), n=100, load=600, timed=True, unet=False),
    Job((2, 3, 4), "vp", True, "heun", (2, 18), n=13, load=300, shared_noise=False, unet=False),
    Job((4, 4, 4), "edm", True, "euler", (1, 1), n=1, load=3, features=33, unet=False),
    Job((128,), "ve", True, "euler", (3, 18), n=101, load=101, features=1, unet=False),
)


def trials(device: torch.device, name: str, precision: str) -> Iterator[Trial]:
    backend = next(b for b in CHECKS if b.name == name)
    for job in JOBS:
        space, method = Space(job.sizes), METHODS[job.method](job.anchored)
        head = randomise(Head(job.features, space, method, "both"))
        levels = method.levels(job.steps[1], max(job.sizes))[: job.steps[0] + 1]
        if not job.unet:
            silence(head)
        steps = _schedule(job.solver, levels)
        # The exact answer always comes through the UNet.
        program, whole = fold(head, steps), fold_weights(exact_copy(head), steps)
        images = job.load * _processors(device) // job.n + 1
        features = torch.randn(images, job.features).relu().to(device)
        logits = 2 * torch.randn(images, space.width).to(device)
        logits[1::7] *= 30  # beyond what exp() takes
        noise = torch.randn(images, job.n, space.width).to(device)
        inputs = features, logits, noise[0] if job.shared_noise else noise
        yield Trial(
            f"{images} × {job.n} draws, {'+'.join(map(str, job.sizes))} classes, "
            f"{job.method}, {job.solver}{', no UNet' * (not job.unet)}",
            partial(_run, backend(program, device, precision), *inputs),
            _run(Reference(whole, device, "float64"), *(t.double() for t in inputs)),
            TOLERANCE[precision if job.unet else "float32"],
            partial(_run, Reference(program, device, "float32"), *inputs) if job.timed else None,
        )


def _schedule(solver: str, levels: Tensor) -> Schedule:
    if solver != "multirate":
        return tabulate(solver, levels)
    # These paths stop early, so the UNet runs early too. Its net serves one row, or two, or more.
    heun = tabulate("heun", levels)
    fresh = torch.zeros_like(heun.fresh)
    fresh[[0, 2, 3]] = 1
    return replace(heun, fresh=fresh)


def _processors(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    return torch.cuda.get_device_properties(device).multi_processor_count


def _run(backend: Backend, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    return backend.run(*inputs)[:2]


def silence(head: Head) -> Head:
    """Leave the UNet with nothing to add."""
    nn.init.zeros_(head.out.weight)
    nn.init.zeros_(head.out.bias)
    return head


@torch.no_grad()
def randomise(head: Head, seed: int = 0) -> Head:
    """Give every weight a value, and BatchNorm the statistics of the head's own activations.

    A new head outputs 0, and an anchored one does not even run its UNet.
    """
    generator = torch.Generator().manual_seed(seed)
    normal = partial(torch.randn, generator=generator)
    norms: list[Any] = [module for module in head.modules() if isinstance(module, nn.BatchNorm1d)]
    for layer in (head.feature_gates, head.time_gates, head.out):
        layer.weight.copy_(normal(layer.weight.shape) * 0.5 / layer.in_features**0.5)
        layer.bias.copy_(0.1 * normal(layer.out_features))
    for norm in (head.feature_norm, *norms):
        norm.weight.copy_(1 + 0.1 * normal(norm.weight.shape))
        norm.bias.copy_(0.1 * normal(norm.bias.shape))
    head.temperature.copy_(1.3 + 0.1 * torch.arange(len(head.temperature)))

    rows, space = 256, head.space
    level = head.method.training_levels(torch.rand(rows, 1, generator=generator))
    prior = space.softmax(2 * normal(rows, space.width))
    x, _ = head.method.corrupt(space.to_state(prior), level, normal(2, rows, space.width))
    for norm in norms:
        norm.momentum = 1.0
    head.train()(x, level, normal(rows, head.feature_width), prior)
    for norm in norms:
        norm.momentum = 0.1
    return head.eval()
