"""`fit` and `fit_features`: a head for a classifier that stays as it is."""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastflow.checks import positive_integer
from fastflow.inputs.arrays import as_rows, check_values
from fastflow.inputs.datasets import LabelledImages, Location, index_labels
from fastflow.model import Model
from fastflow.training.augment import augment
from fastflow.training.head import Encoded, FitReport, train_head

VIEWS = 4
BATCH_SIZE = 256
LEARNING_RATE = 4e-4
# Real data sets hold a few duplicates. More than this share means that val came from train.
MAX_SHARED = 0.05


def fit(
    model: Model,
    train: Any,
    val: Any,
    *,
    label: str | Sequence[str] | None = None,
    file: str | None = None,
    root: Location | None = None,
    views: int = VIEWS,
    flip: bool = False,
    steps: int | None = None,
    batch_size: int = BATCH_SIZE,
    lr: float = LEARNING_RATE,
    seed: int = 0,
    progress: bool = True,
) -> FitReport:
    """Fit the temperature and train the head. The classifier is not changed.

    Args:
        train, val: Each a label table (a path or a DataFrame), a folder of class folders, or a
            Dataset or DataLoader of (image, label). The classifier must not have been trained
            on `val`, which sets the temperature and picks the weights to keep.
        label, file, root: A table's label column, its column of files, and where those start.
        views: How many versions of each training image to cache: itself, then augmented ones.
        flip: Whether a mirrored image keeps its label, so that augmentation may mirror it.
        steps: How many steps to train. By default, until the validation loss stops falling.
        batch_size, lr: For AdamW.
        seed: For the augmentation, the batches and the noise.
        progress: Whether to show progress bars.
    """
    _check_options(val, steps, batch_size, lr)
    sets = [LabelledImages(data, model.attributes, label, file, root) for data in (train, val)]
    encoded = encode_sets(model, *sets, views=views, flip=flip, seed=seed, progress=progress)
    return fit_encoded(model, *encoded, steps, batch_size, lr, seed, progress)


def fit_features(
    model: Model,
    train: Sequence[Any],
    val: Sequence[Any],
    *,
    steps: int | None = None,
    batch_size: int = BATCH_SIZE,
    lr: float = LEARNING_RATE,
    seed: int = 0,
    progress: bool = True,
) -> FitReport:
    """`fit` on arrays: `train` and `val` are each (features, logits, labels).

    Labels are class indices or class names.
    """
    _check_options(val, steps, batch_size, lr)
    encoded = [_from_arrays(model, name, data) for name, data in (("train", train), ("val", val))]
    rows = [torch.cat([data.features[0], data.logits[0]], dim=1) for data in encoded]
    check_held_out(*(list(digests(part)) for part in rows))
    return fit_encoded(model, encoded[0], encoded[1], steps, batch_size, lr, seed, progress)


def fit_encoded(
    model: Model,
    train: Encoded,
    val: Encoded,
    steps: int | None = None,
    batch_size: int = BATCH_SIZE,
    lr: float = LEARNING_RATE,
    seed: int = 0,
    progress: bool = True,
) -> FitReport:
    for name, data in (("train", train), ("val", val)):
        try:
            for features, logits in zip(data.features, data.logits, strict=True):
                check_values(model.head, features, logits)
        except ValueError as error:
            raise ValueError(f"in {name}, {error}") from None
    _check_not_probabilities(model, torch.cat([train.logits[0], val.logits[0]]))
    with torch.inference_mode(False), torch.enable_grad():
        return train_head(
            model.head,
            train,
            val,
            steps=steps,
            batch_size=batch_size,
            lr=lr,
            seed=seed,
            progress=progress,
        )


@torch.no_grad()
def encode_sets(
    model: Model,
    train: LabelledImages,
    val: LabelledImages,
    *,
    views: int,
    flip: bool,
    seed: int,
    progress: bool,
) -> tuple[Encoded, Encoded]:
    """Run the classifier once over every view of every image."""
    generator = torch.Generator().manual_seed(seed)

    def encode(data: LabelledImages, name: str, views: int) -> tuple[Encoded, list[bytes]]:
        features: list[Tensor] = []
        logits: list[Tensor] = []
        labels: list[Tensor] = []
        seen: list[bytes] = []
        with tqdm(
            desc=f"{name} features", total=data.count, unit="img", disable=not progress
        ) as bar:
            for images, batch_labels in data.batches(model.batch_size()):
                batch = model.load_batch(images)
                seen.extend(digests(batch))
                extra = views - 1 if batch.ndim == 4 else 0
                batches = [batch, *(augment(batch, generator, flip) for _ in range(extra))]
                encoded = zip(*map(model.encode, batches), strict=True)
                for cache, parts in zip((features, logits), encoded, strict=True):
                    cache.append(torch.stack(parts).float().cpu())
                labels.append(batch_labels)
                bar.update(len(batch))
        if not labels:
            raise ValueError(f"{name} holds no images")
        return Encoded(torch.cat(features, 1), torch.cat(logits, 1), torch.cat(labels)), seen

    positive_integer("views", views)
    # A data set's own shuffling and augmentation draw on torch's global generator.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        encoded_val, seen_val = encode(val, "val", 1)
        encoded_train, seen_train = encode(train, "train", views)
    check_held_out(seen_train, seen_val)
    return encoded_train, encoded_val


def digests(rows: Tensor) -> Iterator[bytes]:
    return (hashlib.sha1(row.tobytes()).digest() for row in rows.detach().float().cpu().numpy())


def check_held_out(train: Sequence[object], val: Sequence[object]) -> None:
    """Refuse a validation set that repeats the training set."""
    shared = len(set(val).intersection(train))
    message = f"{shared} of the {len(val)} images in val are also in train"
    if shared > MAX_SHARED * len(val):
        raise ValueError(f"{message}: val needs images that nothing was trained on")
    if shared:
        warnings.warn(message, stacklevel=2)


def _from_arrays(model: Model, name: str, data: Sequence[Any]) -> Encoded:
    if not isinstance(data, tuple | list) or len(data) != 3:
        raise TypeError(f"{name} must be (features, logits, labels)")
    features, logits = as_rows(model.measured_head(), data[0], data[1])
    labels = index_labels(data[2], model.attributes)
    if len(labels) != len(features) or not len(labels):
        raise ValueError(f"{name} has {len(features)} rows of features and {len(labels)} labels")
    return Encoded(
        features.detach().float().cpu()[None], logits.detach().float().cpu()[None], labels
    )


def _check_options(val: Any, steps: int | None, batch_size: int, lr: float) -> None:
    if val is None:
        raise ValueError("fit needs val: labelled images that the classifier was not trained on")
    if steps is not None:
        positive_integer("steps", steps)
    if positive_integer("batch_size", batch_size) < 2:
        raise ValueError("batch_size must be at least 2, for BatchNorm")
    if not lr > 0:
        raise ValueError(f"lr must be above zero, not {lr!r}")


def _check_not_probabilities(model: Model, logits: Tensor) -> None:
    """A softmax applied twice would give flat, wrong probabilities without any other sign."""
    if logits.min() < 0 or logits.max() > 1 or logits.max() - logits.min() < 0.6:
        return
    first = logits[:, : model.space.sizes[0]]
    if ((first.sum(dim=1) - 1).abs() < 0.01).all() or (
        first.shape[1] == 2 and not first[:, 0].any()
    ):
        raise ValueError(
            "the logits look like probabilities: leave out the classifier's last softmax or "
            "sigmoid, or pass the logarithm of each class's probability"
        )
