"""Digests that tell whether `fit` has seen an image."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from fastflow.model.model import Model

# Real data sets hold a few duplicates. More than this share means that val came from train.
MAX_SHARED = 0.05


def row_digests(*parts: Tensor) -> Tensor:
    """An int64 for each row of the parts together."""
    arrays = [part.detach().float().cpu().flatten(1).numpy() for part in parts]
    rows = map(np.concatenate, zip(*arrays, strict=True))
    digests = b"".join(hashlib.sha1(row.data).digest()[:8] for row in rows)
    return torch.tensor(np.frombuffer(digests, "<i8"))


def image_digests(model: Model, pixels: Tensor) -> Tensor:
    """Of the classifier's input, so an image has one digest as a file and as a float tensor."""
    if model.preprocess and not pixels.is_floating_point():
        pixels = model.preprocess.normalise(pixels.cpu())
    return row_digests(pixels)
