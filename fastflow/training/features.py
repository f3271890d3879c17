"""The features and logits that a head is trained on, and checks on them."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastflow.classifier.features import stand_in
from fastflow.common.seeds import seeded
from fastflow.engines.runner import Runner
from fastflow.head.reader import Reader, Tap
from fastflow.head.rows import check_values
from fastflow.inference.encoded import EncodedSet, encode_set
from fastflow.inputs.datasets import LabelledImages
from fastflow.model.model import Model
from fastflow.training import parallel
from fastflow.training.augment import augment, rand_augment
from fastflow.training.settings import Settings


def encode(
    model: Model,
    data: LabelledImages,
    settings: Settings,
    *,
    taps: tuple[Tap, ...] = (),
    views: int = 1,
    mirrored: bool = False,
    progress: bool = False,
    runner: Callable[[Tensor], tuple[Tensor, ...]] | None = None,
) -> EncodedSet:
    """Run the classifier over each image, and over augmented ones for the other `views`."""
    width = model.head.feature_width
    if taps != model.head.taps:
        model = stand_in(model, None)  # type: ignore[assignment]
        model.head.reader = Reader(width, taps, model.space.width).to(model.device)
    run = runner or Runner(model, views * (data.count or 0))

    def stored(pixels: Tensor) -> tuple[Tensor, ...]:
        both, logits = run(pixels)
        return both[:, :width].float(), logits.float(), both[:, width:].to(torch.bfloat16)

    def views_of(index: int, pixels: Tensor) -> list[Tensor]:
        found = [pixels.flip(-1) if mirrored else pixels]
        if views > 1 and pixels.ndim == 4:
            with seeded(settings.seed, index):
                view = model.prepare(found[0])
                for _ in range(views - 1):
                    if settings.augment == "randaugment":
                        view = model.prepare(rand_augment(pixels))
                    found.append(augment(view, settings.augment, bool(settings.flip)))
        return found

    (features, logits, pooled), labels, digests = encode_set(
        model,
        data,
        stored,
        views=views_of,
        workers=settings.workers,
        seed=settings.seed,
        progress=progress and settings.progress and parallel.is_main(),
    )
    return EncodedSet(features, logits, labels, digests, None, pooled if taps else None, taps)


def check_encoded(model: Model, name: str, data: EncodedSet) -> None:
    try:
        for view, (features, logits) in enumerate(zip(data.features, data.logits, strict=True)):
            check_values(model.head, features, logits)
            if data.pooled is not None:
                check_values(model.head, data.pooled[view], logits)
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
