"""A few outputs of the classifier, which tell a resumed job whether it has the same one.

Equal weights say nothing of hooks, of code, or of how files become pixels. The answers themselves
are too coarse to compare, as each engine rounds in its own way.
"""

from collections.abc import Sequence

import numpy as np
import torch

from fastflow.inputs.images import decode_files
from fastflow.model.model import Model

IMAGES_EACH = 64  # of the job, for each witness, so that they cost a small share of it
MOST = 16
TOLERANCE = 1e-5  # of an output's length: another processor sums float32 in another order

# For the features and for the logits: their length, and their product with a random vector.
Witness = list[list[float]]


def witnesses(model: Model, paths: Sequence[str | bytes]) -> dict[int, Witness]:
    """By row, for files from all over the job that can be read. Row -1 is a made-up image."""
    preprocess, generator = model.preprocess, torch.Generator().manual_seed(0)
    assert preprocess is not None
    shape = (1, preprocess.channels, *preprocess.size)
    noise = torch.randint(256, shape, generator=generator, dtype=torch.uint8, device="cpu")
    found = {-1: _witness(model, noise)}
    count = min(MOST, len(paths), 2 + len(paths) // IMAGES_EACH)
    rows = [i * len(paths) // count for i in range(count)]
    pixels, errors = decode_files([paths[row] for row in rows], preprocess)
    read = (row for row, error in zip(rows, errors, strict=True) if error is None)
    for row, image in zip(read, pixels, strict=True):
        found[row] = _witness(model, image[None])
    return found


def agree(first: Witness, second: Witness) -> bool:
    own, other = np.array(first), np.array(second)
    scale = np.nan_to_num(own[:, :1], posinf=0)
    return np.allclose(own, other, rtol=0, atol=TOLERANCE * scale, equal_nan=True)


def _witness(model: Model, pixels: torch.Tensor) -> Witness:
    with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
        parts = [part[0].cpu().double().numpy() for part in model.encode(model.prepare(pixels))]
    sums = [(np.linalg.norm(p), p @ np.random.default_rng(0).normal(size=len(p))) for p in parts]
    return [[float(f"{value:.8g}") for value in pair] for pair in sums]
