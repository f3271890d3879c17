"""Jobs and their float64 answers, for the emulator and for a GPU."""

import copy
from functools import cache

import torch

from fastflow.backends.qualify import silence
from fastflow.backends.reference import Reference
from fastflow.head.program import exact_copy, fold, fold_weights
from fastflow.head.solvers import schedule
from tests.heads import random_inputs, random_model

# The worst element. Each of five blocks is rounded to about 2**-11.
TOLERANCE = 2e-3
SKIPPING_TOLERANCE = 2e-5  # which is all float32

_model = cache(random_model)


def make_job(sizes, images, n, solver="heun", steps=1, *, width=37, own_noise=False, **options):
    """A program, features, logits and noise."""
    model = _model(sizes, width, **options)
    program = fold(model.head, schedule(model.method, solver, steps, sizes))
    shape = (images, n, sum(sizes)) if own_noise else (n, sum(sizes))
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    return program, *random_inputs(model, images), noise


def make_skipping_job(sizes, images, n, solver="heun", steps=2, *, own_noise=False, **options):
    """A job without a UNet, and the same one with a UNet that outputs 0."""
    _, *inputs = make_job(sizes, images, n, solver, steps, own_noise=own_noise, **options)
    head = silence(copy.deepcopy(_model(sizes, 37, **options).head))
    table = schedule(head.method, solver, steps, sizes)
    return (fold(head, table), *inputs), (fold_weights(exact_copy(head), table), *inputs)


def assert_right(job, draws, mean, tolerance=TOLERANCE):
    program, *inputs = job
    reference = Reference(program, torch.device("cpu"), "float64")
    exact_draws, exact_mean, _ = reference.run(*(tensor.double() for tensor in inputs))
    assert draws.shape == exact_draws.shape and mean.shape == exact_mean.shape
    size = max(1, exact_draws.abs().max())
    assert (draws.cpu() - exact_draws).abs().max() <= 2 * tolerance * size
    assert (mean.cpu() - exact_mean).abs().max() <= tolerance * (1 if program.anchored else size)
