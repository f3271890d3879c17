"""`sample` and `sample_features`."""

from functools import partial
from typing import Any

import torch

from fastflow.head.noise import Noise
from fastflow.inference.job import Job
from fastflow.inference.pipeline import Pipeline
from fastflow.inference.reruns import Reruns
from fastflow.inputs.images import (
    Images,
    as_items,
    file_names,
    float_shape,
    has_streams,
    read_again,
    read_batches,
)
from fastflow.model.model import Model
from fastflow.sampler.result import Result


def sample(
    model: Model,
    images: Images,
    n: int | None = None,
    *,
    solver: str | None = None,
    steps: int | None = None,
    seed: int | None = None,
    noise: Noise = "shared",
    backend: str = "auto",
    precision: str = "auto",
    keep_draws: bool = True,
) -> Result:
    """Draw `n` labels for each image.

    `n`, `solver`, `steps` and `seed` default to those that the model was calibrated for, if any.

    Args:
        images: A folder, or one or many of: paths, bytes, file objects, PIL images, and uint8 RGB
            arrays or tensors (see `from_bgr`). Or a float tensor that is already preprocessed.
        n: 100 by default.
        solver: "single", "euler", "heun", "multirate" or the adaptive "dopri5". By default
            "single" for ccfm, and for diffusion "multirate", or "heun" without an anchor.
        steps: For "euler" and "heun", 18 by default. For "multirate" they are the UNet's
            evaluations, 6 by default.
        seed: For the noise, unless that is a tensor; 0 by default.
        noise: "shared" starts every image from one table, so that its answer does not depend on
            its batch. "independent" is for statistics across images. Or a tensor, [n, state] or
            [images, n, state].
        backend: "auto", "torch", "cpu", "triton" or "cuda". One asked for by name runs or raises.
        precision: "auto", "float32", "half" or "float64", where the backend has it, or "int8" for
            the classifier. In each, labels, `accepted`, `familiar` and `sets` are those of a
            float32 classifier.
        keep_draws: False keeps only the summaries, so memory does not grow with images × n.
    """
    job = Job(model, n, solver, steps, seed, noise, backend, precision, keep_draws)
    items = as_items(images)
    runner = job.runner(len(items), float_shape(items))
    pixels = read_batches(items, model.preprocess, runner.size, runner.on_gpu)
    kept = list(pixels) if has_streams(items) else None  # as not all can be read twice
    result = job.draw(map(Pipeline(job, runner), kept or pixels), len(items))
    reruns = Reruns(job, runner)
    reruns.settle(result, torch.cat(kept) if kept else partial(read_again, items, model.preprocess))
    result.provenance = reruns.sign(result.provenance)
    result.files = file_names(items)
    return result


def sample_features(
    model: Model,
    features: Any,
    logits: Any,
    n: int | None = None,
    *,
    solver: str | None = None,
    steps: int | None = None,
    seed: int | None = None,
    noise: Noise = "shared",
    backend: str = "auto",
    precision: str = "auto",
    keep_draws: bool = True,
) -> Result:
    """`sample` for [images, width] features and [images, classes] logits from any classifier."""
    if precision == "int8":
        raise ValueError('"int8" is a precision of the classifier, which sample_features skips')
    job = Job(model, n, solver, steps, seed, noise, backend, precision, keep_draws)
    return job(features, logits)
