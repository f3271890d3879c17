"""Labelled images, from a table, a folder of class folders, or a torch Dataset or DataLoader."""

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
)

from fastflow.common.labels import Attributes, match_labels
from fastflow.common.tensors import slices
from fastflow.inputs.exports import LabelledFiles, Reader, is_export
from fastflow.inputs.indices import index_labels, label_array, shifted_numbers
from fastflow.inputs.preprocess import Preprocess

SAMPLER_DRAWS = 20  # epochs of a random sampler, which by then has drawn nearly all that it can


class LabelledImages:
    """Any labelled data, as batches of (images, [images, attributes] class indices)."""

    def __init__(
        self, data: Any, attributes: Attributes, preprocess: Preprocess | None = None
    ) -> None:
        """Images that are floats must have the size that `preprocess` makes."""
        self.attributes, self._size = attributes, preprocess and preprocess.size
        if is_export(data):
            data = Reader(attributes).read(data)
        self._indexed = isinstance(data, LabelledFiles)
        if self._indexed:
            data = list(zip(data.paths, data.labels(attributes), strict=True))
        elif not isinstance(data, Dataset | DataLoader | Sequence):
            raise TypeError(
                "labelled images must be a table, a folder of class folders, a Dataset or a "
                f"DataLoader, not {type(data).__name__}"
            )
        self.source: Any = data
        self._names = _own_classes(data, attributes)
        self._streams = isinstance(getattr(data, "dataset", data), IterableDataset)
        self._weighted = False
        self._numbers = None if self._indexed or self._names else self._telling_numbers()

    def _telling_numbers(self) -> np.ndarray | None:
        """Labels enough to tell whether numbers are names or indices, which a batch may not."""
        doubtful = [shifted_numbers(classes) for classes in self.attributes.values()]
        if not any(doubtful) or self._streams:  # a stream may give its rows only once
            return None
        found, batched = [], isinstance(self.source, DataLoader)
        for item in self.source:
            labels = label_array(_pair(item)[1])
            if labels.dtype.kind not in "iuf" or labels.size % len(doubtful):
                return None
            found.append(rows := labels.reshape(-1 if batched else 1, len(doubtful)))
            pairs = zip(doubtful, rows.T.tolist(), strict=True)
            doubtful = [own if own >= {n for n in new if n >= 0} else set() for own, new in pairs]
            if not any(doubtful):
                break
        return np.unique(np.concatenate(found), axis=0) if found else None

    def subset(self, rows: Sequence[int]) -> "LabelledImages":
        part = copy.copy(self)
        part.source = Subset(self.source, rows)
        vars(part).pop("rows", None)
        return part

    @cached_property
    def rows(self) -> Sequence[int] | None:
        """The indices of the images, if the data has any."""
        source = self.source
        if self._streams:
            return None
        if not isinstance(source, DataLoader):
            return range(len(source))
        if source.batch_sampler is None:
            return None
        if isinstance(source.sampler, DistributedSampler):
            return range(len(source.dataset))  # type: ignore[arg-type]
        # A loader's sampler may be what keeps val out of train, so only what it draws counts.
        found: set[int] = set()
        for attempt in range(SAMPLER_DRAWS):
            drawn = self._draw(attempt)
            if found.issuperset(drawn) and not self._weighted:
                break
            found.update(drawn)
            self._weighted |= attempt > 0 or len(drawn) > len(found)
        return sorted(found)

    @property
    def count(self) -> int | None:
        return None if self.rows is None else len(self.rows)

    def epoch(self, seed: int, index: int) -> np.ndarray:
        """`count` rows in a random order: each once, or as a loader's sampler favours them."""
        assert self.rows is not None
        generator, rows = np.random.default_rng([seed, index]), self.rows
        if self._weighted:
            rows = self._draw(int(generator.integers(2**62)))
        return np.resize(generator.permutation(rows), len(self.rows))

    def _draw(self, seed: int) -> list[int]:
        loader = self.source
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            rows = loader.sampler if loader.batch_size else chain(*loader.batch_sampler)
            return list(map(int, rows))

    def take(self, rows: Sequence[int]) -> tuple[Any, Tensor]:
        if not isinstance(self.source, DataLoader):
            return self._collate([self.source[row] for row in rows])
        images, labels = _pair(self.source.collate_fn([self.source.dataset[row] for row in rows]))
        return self._checked(images), self.indices(labels)

    def batches(self, size: int) -> Iterator[tuple[Any, Tensor]]:
        if isinstance(self.source, DataLoader):
            for batch in self.source:
                images, labels = _pair(batch)
                images, labels = self._checked(images), self.indices(labels)
                for part in slices(len(labels), size):
                    yield images[part], labels[part]
        else:
            yield from DataLoader(self.source, size, collate_fn=self._collate)

    def _collate(self, rows: Sequence[Any]) -> tuple[list[Any], Tensor]:
        images, labels = zip(*map(_pair, rows), strict=True)
        return self._checked(list(images)), self.indices(labels)

    def _checked(self, images: Any) -> Any:
        """What is learnt or measured at one size does not hold at the size that files get."""
        for image in images if self._size else ():
            if getattr(image, "ndim", 0) == 3 and "float" in str(image.dtype):
                channels, height, width = image.shape
                if channels in (1, 3) and self._size and (height, width) != self._size:
                    raise ValueError(
                        f"these float images are {height} × {width}, and the model reads files "
                        f"and pixels at {self._size[0]} × {self._size[1]}: make them that size, "
                        "or give the model a preprocess= of theirs"
                    )
        return images

    def indices(self, labels: Any) -> Tensor:
        if self._indexed:
            return torch.stack(labels)
        if self._names is not None and (array := label_array(labels)).dtype.kind in "iu":
            labels = np.array(self._names)[array]
        return index_labels(labels, self.attributes, self._numbers)


def _pair(item: Any) -> tuple[Any, Any]:
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise TypeError(f"a data set must give (image, label) pairs, not {type(item).__name__}")
    return item[0], item[1]


def _own_classes(data: Any, attributes: Attributes) -> list[str] | None:
    """What a data set's numbers stand for, if it says. An ImageFolder numbers what it finds."""
    classes = next(iter(attributes.values()))
    if len(attributes) > 1 or getattr(data, "target_transform", None):
        return None
    if isinstance(data, ConcatDataset):
        first, *others = (_own_classes(member, attributes) for member in data.datasets)
        if any(other != first for other in others):
            raise ValueError("the data sets in a ConcatDataset must number their classes alike")
        return first
    if not hasattr(data, "classes"):
        return _own_classes(data.dataset, attributes) if hasattr(data, "dataset") else None
    names = [str(name) for name in data.classes]
    try:
        match_labels(names, classes)
    except ValueError as error:
        if list(classes) == [str(i) for i in range(len(names))]:
            return None  # the model's classes are the numbers themselves
        advice = "Name them alike, or give the data set a target_transform to the model's indices"
        raise ValueError(f"{error}. {advice}") from None
    return names
