"""Jobs and their float64 answers, for the emulator and for a GPU."""

from functools import cache

import torch

from fastflow.backends.reference import Reference
from fastflow.head.program import fold
from fastflow.head.solvers import schedule
from tests.heads import random_inputs, random_model

# The worst element. Each of five blocks is rounded to about 2**-11.
TOLERANCE = 2e-3

_model = cache(random_model)


def make_job(sizes, images, n, solver="heun", steps=1, *, width=37, own_noise=False, **options):
    """A program, features, logits and noise."""
    model = _model(sizes, width, **options)
    program = fold(model.head, schedule(model.method, solver, steps, max(sizes)))
    shape = (images, n, sum(sizes)) if own_noise else (n, sum(sizes))
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    return program, *random_inputs(model, images), noise


def assert_right(job, draws, mean):
    program, *inputs = job
    reference = Reference(program, torch.device("cpu"), "float64")
    exact_draws, exact_mean, _ = reference.run(*(tensor.double() for tensor in inputs))
    assert draws.shape == exact_draws.shape and mean.shape == exact_mean.shape
    size = max(1, exact_draws.abs().max())
    assert (draws.cpu() - exact_draws).abs().max() <= 2 * TOLERANCE * size
    assert (mean.cpu() - exact_mean).abs().max() <= TOLERANCE * (1 if program.anchored else size)
