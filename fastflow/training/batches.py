"""Labelled images as batches of pixels, read here or by worker processes."""

import hashlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fastflow.inputs.datasets import LabelledImages
from fastflow.inputs.images import read_batch, slices
from fastflow.inputs.preprocess import Preprocess
from fastflow.model import Model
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


def digests(rows: Tensor) -> list[bytes]:
    rows = rows.detach().cpu().contiguous()
    return [hashlib.sha1(row.numpy()).digest() for row in rows.flatten(1).view(torch.uint8)]


def survey(model: Model, data: LabelledImages, settings: Settings) -> tuple[list[bytes], Tensor]:
    """A digest of each image, and the labels. A bad image stops a run here, before it starts."""
    seen, labels = [], []
    for pixels, batch_labels in in_order(model, data, settings):
        seen += digests(pixels)
        labels.append(batch_labels)
    if not seen:
        raise ValueError("train and val must both hold images")
    return seen, torch.cat(labels)


def survey_both(
    model: Model, train: LabelledImages, val: LabelledImages, settings: Settings
) -> str:
    """Check that val is held out, and return a digest of all images and labels."""
    surveys = [survey(model, data, settings) for data in (train, val)]
    check_held_out(surveys[0][0], surveys[1][0])
    parts = [b"".join(seen) + labels.numpy().tobytes() for seen, labels in surveys]
    return hashlib.sha1(b"/".join(parts)).hexdigest()


def check_held_out(train: Sequence[bytes], val: Sequence[bytes]) -> None:
    shared = len(set(val).intersection(train))
    message = f"{shared} of the {len(val)} images in val are also in train"
    if shared > MAX_SHARED * len(val):
        raise ValueError(f"{message}: val needs images that nothing was trained on")
    if shared:
        warnings.warn(message, stacklevel=2)
