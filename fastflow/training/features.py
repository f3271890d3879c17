"""Labelled images as the classifier sees them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastflow.engines.runner import Runner
from fastflow.inputs.arrays import check_values
from fastflow.inputs.datasets import LabelledImages
from fastflow.model import Model
from fastflow.training import parallel
from fastflow.training.augment import augment, rand_augment
from fastflow.training.batches import image_digests, in_order
from fastflow.training.seeds import seeded
from fastflow.training.settings import Settings


@dataclass(frozen=True)
class Encoded:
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
def encode(
    model: Model,
    data: LabelledImages,
    settings: Settings,
    *,
    augmented: bool = False,
    mirrored: bool = False,
    shown: bool = False,
    runner: Callable[[Tensor], tuple[Tensor, ...]] | None = None,
) -> Encoded:
    """Run the classifier over each image, and over its augmented views if asked."""
    passes = settings.views if augmented and settings.augment != "none" else 1
    runner = runner or Runner(model, passes * (data.count or 0))
    features, logits, labels, digests = [], [], [], []
    shown = shown and settings.progress and parallel.is_main()
    with tqdm(desc="features", total=data.count, unit="img", disable=not shown) as bar:
        for index, (pixels, batch_labels) in enumerate(in_order(model, data, settings)):
            views = [pixels.flip(-1) if mirrored else pixels]
            if augmented and settings.augment != "none" and pixels.ndim == 4:
                with seeded(settings.seed, index):
                    view = model.prepare(views[0])
                    for _ in range(settings.views - 1):
                        if settings.augment == "randaugment":
                            view = model.prepare(rand_augment(pixels))
                        views.append(augment(view, settings.augment, bool(settings.flip)))
            encoded = list(map(runner, views))
            features.append(torch.stack([pair[0] for pair in encoded]).float().cpu())
            logits.append(torch.stack([pair[1] for pair in encoded]).float().cpu())
            labels.append(batch_labels)
            digests.append(image_digests(model, pixels))
            bar.update(len(pixels))
    if not labels:
        raise ValueError(
            "the data gave no images: it must not be empty, and must allow many passes"
        )
    return Encoded(
        torch.cat(features, dim=1), torch.cat(logits, dim=1), torch.cat(labels), torch.cat(digests)
    )


def check_encoded(model: Model, name: str, data: Encoded) -> None:
    try:
        for features, logits in zip(data.features, data.logits, strict=True):
            check_values(model.head, features, logits)
    except ValueError as error:
        raise ValueError(f"in {name}, {error}") from None
    for attribute, labels in zip(model.attributes, data.labels.T, strict=True):
        if (labels < 0).all():
            raise ValueError(f"{name} has no label for {attribute!r}")
        if name == "train" and len(labels[labels >= 0].unique()) == 1:
            raise ValueError(f"train has only one class of {attribute!r}")

    # A softmax applied twice would give flat, wrong probabilities and no other sign.
    low, high = data.logits.aminmax()
    first = data.logits[0, :, : model.space.sizes[0]]
    softmax = ((first.sum(dim=1) - 1).abs() < 0.01).all()
    sigmoid = first.shape[1] == 2 and not first[:, 0].any() and len(first) >= 20
    if low >= 0 and high <= 1 and high - low > 0.6 and (softmax or sigmoid):
        raise ValueError(
            "the logits look like probabilities: leave out the classifier's last softmax or "
            "sigmoid, or pass the logarithm of each class's probability"
        )
