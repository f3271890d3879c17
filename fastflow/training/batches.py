"""Labelled images as batches of pixels, read here or by worker processes."""

import hashlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fastflow.inputs.datasets import LabelledImages
from fastflow.inputs.images import read_batch
from fastflow.inputs.preprocess import Preprocess
from fastflow.model import Model
from fastflow.tensors import slices
from fastflow.training.augment import rand_augment
from fastflow.training.seeds import seeded
from fastflow.training.settings import Settings

# Real data sets hold a few duplicates. More than this share means that val came from train.
MAX_SHARED = 0.05

Batch = tuple[Tensor, Tensor]  # what `read_batch` gives, and the labels


@dataclass(frozen=True)
class Batches(Dataset[Batch]):
    """Chosen rows of the data. Each batch has its own seed, so any process reads it the same."""

    data: LabelledImages
    preprocess: Preprocess | None
    plan: Sequence[tuple[Sequence[int], tuple[int, ...]]]
    randaugment: bool = False

    def __len__(self) -> int:
        return len(self.plan)

    def __getitem__(self, index: int) -> Batch:
        rows, keys = self.plan[index]
        with seeded(*keys):
            images, labels = self.data.take(rows)
            pixels = read_batch(images, self.preprocess)
            return rand_augment(pixels) if self.randaugment else pixels, labels

    def load(self, settings: Settings, device: torch.device) -> Iterable[Batch]:
        workers = settings.workers or getattr(self.data.source, "num_workers", 0)
        return DataLoader(
            self,
            batch_size=None,
            num_workers=workers,
            pin_memory=device.type == "cuda" and workers > 0,
            generator=torch.Generator(),
        )


def in_order(model: Model, data: LabelledImages, settings: Settings) -> Iterable[Batch]:
    """Every image once, as it is."""
    model.require_classifier()
    size = model.batch_size()
    if (rows := data.rows) is None:
        return _stream(data, model.preprocess, size, settings.seed)
    plan = [(rows[part], (settings.seed, part.start)) for part in slices(len(rows), size)]
    return Batches(data, model.preprocess, plan).load(settings, model.device)


def _stream(
    data: LabelledImages, preprocess: Preprocess | None, size: int, seed: int
) -> Iterator[Batch]:
    with seeded(seed):
        for images, labels in data.batches(size):
            yield read_batch(images, preprocess), labels


def row_digests(*parts: Tensor) -> Tensor:
    """An int64 for each row of the parts together."""
    rows = torch.cat([part.detach().float().cpu().flatten(1) for part in parts], dim=1).numpy()
    digests = b"".join(hashlib.sha1(row).digest()[:8] for row in rows)
    return torch.tensor(np.frombuffer(digests, "<i8"))


def image_digests(model: Model, pixels: Tensor) -> Tensor:
    """Of the classifier's input, so an image has one digest as a file and as a float tensor."""
    if model.preprocess and not pixels.is_floating_point():
        pixels = model.preprocess.normalise(pixels.cpu())
    return row_digests(pixels)


def survey(model: Model, data: LabelledImages, settings: Settings) -> tuple[Tensor, Tensor]:
    """A digest of each image, and the labels. A bad image stops a run here, before it starts."""
    batches = [(image_digests(model, x), labels) for x, labels in in_order(model, data, settings)]
    if not batches:
        raise ValueError("train and val must both hold images")
    seen, labels = map(torch.cat, zip(*batches, strict=True))
    return seen, labels


def survey_both(
    model: Model, train: LabelledImages, val: LabelledImages, settings: Settings
) -> str:
    """Admit both sets, and return a digest of all their images and labels."""
    surveys = [survey(model, data, settings) for data in (train, val)]
    admit(model, surveys[0][0], surveys[1][0])
    parts = [tensor.numpy().tobytes() for pair in surveys for tensor in pair]
    return hashlib.sha1(b"/".join(parts)).hexdigest()


def admit(model: Model, train: Tensor, val: Tensor) -> None:
    """Check that val is held out, and have the model remember both."""
    shared = int(torch.isin(val.unique(), train).sum())
    message = f"{shared} of the {len(val)} images in val are also in train"
    if shared > MAX_SHARED * len(val):
        raise ValueError(f"{message}: val needs images that nothing was trained on")
    if shared:
        warnings.warn(message, stacklevel=2)
    model.remember(train, val)
