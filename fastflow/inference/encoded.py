"""Labelled images as the classifier sees them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastflow.inference.batches import in_order
from fastflow.inference.digests import image_digests
from fastflow.inputs.datasets import LabelledImages
from fastflow.model.model import Model


@dataclass(frozen=True)
class EncodedSet:
    """Float32 on the CPU. View 0 is the image as it is."""

    features: Tensor  # [views, images, width]
    logits: Tensor  # [views, images, state]
    labels: Tensor  # [images, attributes]
    digests: Tensor  # [images]
    weights: Tensor | None = None  # [images], above zero, if some count for more than others

    def shares(self) -> Tensor:
        """Each image's weight, with a mean of 1."""
        return (
            torch.ones(len(self.labels), device="cpu")
            if self.weights is None
            else self.weights / self.weights.mean()
        )


@torch.no_grad()
def encode_set(
    model: Model,
    data: LabelledImages,
    runner: Callable[[Tensor], tuple[Tensor, ...]],
    *,
    views: Callable[[int, Tensor], list[Tensor]] = lambda _, pixels: [pixels],
    workers: int = 0,
    seed: int = 0,
    progress: bool = False,
) -> EncodedSet:
    """Run the classifier over the `views` that are made of each batch and its number."""
    features, logits, labels, digests = [], [], [], []
    with tqdm(desc="features", total=data.count, unit="img", disable=not progress) as bar:
        for index, (pixels, batch_labels) in enumerate(in_order(model, data, workers, seed)):
            encoded = list(map(runner, views(index, pixels)))
            features.append(torch.stack([pair[0] for pair in encoded]).float().cpu())
            logits.append(torch.stack([pair[1] for pair in encoded]).float().cpu())
            labels.append(batch_labels)
            digests.append(image_digests(model, pixels))
            bar.update(len(pixels))
    if not labels:
        raise ValueError(
            "the data gave no images: it must not be empty, and must allow many passes"
        )
    return EncodedSet(
        torch.cat(features, dim=1), torch.cat(logits, dim=1), torch.cat(labels), torch.cat(digests)
    )
