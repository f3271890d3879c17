"""Reads every image before training starts, and checks that val is held out."""

import hashlib
import warnings

import torch
from torch import Tensor

from fastflow.inference.batches import in_order
from fastflow.inference.digests import MAX_SHARED, image_digests
from fastflow.inputs.datasets import LabelledImages
from fastflow.model.model import Model
from fastflow.training.settings import Settings


def scan(model: Model, data: LabelledImages, settings: Settings) -> tuple[Tensor, Tensor]:
    """A digest of each image, and the labels. A bad image stops a run here, before it starts."""
    read = in_order(model, data, settings.workers, settings.seed)
    batches = [(image_digests(model, pixels), labels) for pixels, labels in read]
    if not batches:
        raise ValueError("train and val must both hold images")
    digests, labels = map(torch.cat, zip(*batches, strict=True))
    return digests, labels


def scan_both(
    model: Model, train: LabelledImages, val: LabelledImages, settings: Settings
) -> tuple[str, list[int]]:
    """Check both sets. Returns a digest of all their images and labels, and their sizes."""
    scans = [scan(model, data, settings) for data in (train, val)]
    check_held_out(model, scans[0][0], scans[1][0])
    parts = [tensor.numpy().tobytes() for pair in scans for tensor in pair]
    return hashlib.sha1(b"/".join(parts)).hexdigest(), [len(labels) for _, labels in scans]


def check_held_out(model: Model, train: Tensor, val: Tensor) -> None:
    """Check that val is held out, and have the model remember both."""
    shared = int(torch.isin(val.unique(), train).sum())
    message = f"{shared} of the {len(val)} images in val are also in train"
    if shared > MAX_SHARED * len(val):
        raise ValueError(f"{message}: val needs images that nothing was trained on")
    if shared:
        warnings.warn(message, stacklevel=2)
    model.remember(train, val)
