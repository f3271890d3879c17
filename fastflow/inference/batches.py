"""Labelled images as batches of pixels, read here or by worker processes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fastflow.common.seeds import seeded
from fastflow.common.tensors import slices
from fastflow.inputs.datasets import LabelledImages
from fastflow.inputs.images import read_batch
from fastflow.inputs.preprocess import Preprocess
from fastflow.model.model import Model

Batch = tuple[Tensor, Tensor]  # what `read_batch` gives, and the labels


@dataclass(frozen=True)
class Batches(Dataset[Batch]):
    """Chosen rows of the data. Each batch has its own seed, so any process reads it the same."""

    data: LabelledImages
    preprocess: Preprocess | None
    plan: Sequence[tuple[Sequence[int], tuple[int, ...]]]
    transform: Callable[[Tensor], Tensor] | None = None

    def __len__(self) -> int:
        return len(self.plan)

    def __getitem__(self, index: int) -> Batch:
        rows, keys = self.plan[index]
        with seeded(*keys):
            images, labels = self.data.take(rows)
            pixels = read_batch(images, self.preprocess)
            return self.transform(pixels) if self.transform else pixels, labels

    def load(self, workers: int, device: torch.device) -> Iterable[Batch]:
        workers = workers or getattr(self.data.source, "num_workers", 0)
        return DataLoader(
            self,
            batch_size=None,
            num_workers=workers,
            pin_memory=device.type == "cuda" and workers > 0,
            generator=torch.Generator(),
        )


def in_order(
    model: Model, data: LabelledImages, workers: int = 0, seed: int = 0
) -> Iterable[Batch]:
    """Every image once, as it is."""
    model.require_classifier()
    size = model.batch_size()
    if (rows := data.rows) is None:
        return _stream(data, model.preprocess, size, seed)
    plan = [(rows[part], (seed, part.start)) for part in slices(len(rows), size)]
    return Batches(data, model.preprocess, plan).load(workers, model.device)


def _stream(
    data: LabelledImages, preprocess: Preprocess | None, size: int, seed: int
) -> Iterator[Batch]:
    with seeded(seed):
        for images, labels in data.batches(size):
            yield read_batch(images, preprocess), labels
