"""Labelled images, from a table, a folder of class folders, or a torch Dataset or DataLoader."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, DistributedSampler, IterableDataset

from fastflow.common.arrays import as_array
from fastflow.common.files import Location
from fastflow.common.labels import listed, match_labels, spelling
from fastflow.common.tensors import slices
from fastflow.inputs.folders import read_folder
from fastflow.inputs.tables import read_table

Attributes = Mapping[str, Sequence[str]]

SAMPLER_DRAWS = 20  # epochs of a random sampler, which by then has drawn nearly all that it can


@dataclass(frozen=True)
class LabelledFiles:
    """Image files with some columns of text."""

    paths: list[Path]
    columns: dict[str, list[str]]

    def select(self, rows: Sequence[int]) -> "LabelledFiles":
        columns = {name: [cells[i] for i in rows] for name, cells in self.columns.items()}
        return LabelledFiles([self.paths[i] for i in rows], columns)

    def labels(self, attributes: Attributes, names: Sequence[str]) -> Tensor:
        """[images, attributes] indices, from one column per attribute."""
        pairs = zip(names, attributes.values(), strict=True)
        labels = torch.tensor([match_labels(self.columns[name], known) for name, known in pairs]).T
        if unlabelled := (labels < 0).all(dim=1).nonzero().flatten().tolist():
            raise ValueError(f"no label for {listed([self.paths[i] for i in unlabelled], 3)}")
        return labels


def read_labelled_files(
    data: Any, columns: Sequence[str], file: str | None = None, root: Location | None = None
) -> LabelledFiles:
    """The files and `columns` of a label table or a folder."""
    if isinstance(data, str | os.PathLike) and Path(data).is_dir():
        return LabelledFiles(*read_folder(Path(data), columns))
    table = read_table(data, [*columns, *filter(None, [file])])
    files = LabelledFiles(table.paths(file, root), {name: table.column(name) for name in columns})
    if missing := [path for path in files.paths if not path.is_file()]:
        raise FileNotFoundError(
            f"{table.source} lists {len(missing)} files that do not exist: {listed(missing, 3)}. "
            "Paths start at the table's folder, or at root= (--root)"
        )
    return files


def label_columns(label: str | Sequence[str] | None, attributes: Attributes) -> list[str]:
    """The column of each attribute, in the model's order."""
    names = [label] if isinstance(label, str) else list(attributes if label is None else label)
    if len(names) != len(attributes):
        raise ValueError(f"label= needs one column for each of {listed(list(attributes))}")
    if set(names) == set(attributes):
        return list(attributes)
    # A column that is named after an attribute is that attribute's, wherever it stands.
    own = [next((n for n in names if spelling(n) == spelling(key)), None) for key in attributes]
    others = iter(name for name in names if name not in own)
    return [name or next(others, names[i]) for i, name in enumerate(own)]


def _label_array(labels: Any) -> np.ndarray:
    """Any of the labels, or of their parts, may be a tensor on a GPU."""
    if isinstance(labels, list | tuple):
        nested = (Tensor, list, tuple)
        labels = [_label_array(part) if isinstance(part, nested) else part for part in labels]
    return as_array(labels)


def index_labels(labels: Any, attributes: Attributes) -> Tensor:
    """Class indices or names, one column per attribute, as [images, attributes] indices."""
    if set(map(str, getattr(labels, "columns", ()))) == set(attributes):
        labels = labels.rename(columns=str)[list(attributes)]
    array = _label_array(labels)
    if array.ndim == 1:
        array = array[:, None]
    if array.ndim != 2 or array.shape[1] != len(attributes):
        raise ValueError(
            f"the labels have shape {list(array.shape)}: each image needs {len(attributes)} class "
            "index or name, not a one-hot row"
        )
    columns = []
    for column, classes in zip(array.T, attributes.values(), strict=True):
        if column.dtype.kind in "OU":
            texts = ["" if cell is None or cell != cell else str(cell).strip() for cell in column]
            column = np.array(match_labels(texts, classes))
        elif "-1" in classes and (column == -1).any():
            raise ValueError(
                "the number -1 marks a missing label, but '-1' is also a class: pass the labels as "
                "text, with astype(str)"
            )
        elif column.dtype.kind == "f":
            column = np.nan_to_num(column, nan=-1)
        lowest = -1 if len(attributes) > 1 else 0
        if (wrong := ~np.isin(column, np.arange(lowest, len(classes)))).any():
            raise ValueError(
                f"the label {column[wrong][0]} is not a class index from 0 to {len(classes) - 1}: "
                "numbers count as indices, and text as class names"
            )
        columns.append(column.astype(np.int64))
    return torch.from_numpy(np.stack(columns, axis=1))


class LabelledImages:
    """Any labelled data, as batches of (images, [images, attributes] class indices)."""

    def __init__(
        self,
        data: Any,
        attributes: Attributes,
        label: str | Sequence[str] | None = None,
        file: str | None = None,
        root: Location | None = None,
    ) -> None:
        self.attributes = attributes
        if isinstance(data, LabelledFiles | str | os.PathLike) or hasattr(data, "columns"):
            names = label_columns(label, attributes)
            if not isinstance(data, LabelledFiles):
                data = read_labelled_files(data, names, file, root)
            data = list(zip(data.paths, data.labels(attributes, names), strict=True))
        elif not isinstance(data, Dataset | DataLoader | Sequence):
            raise TypeError(
                "labelled images must be a table, a folder of class folders, a Dataset or a "
                f"DataLoader, not {type(data).__name__}"
            )
        self.source: Any = data
        self._names = _own_classes(data, attributes)
        self._weighted = False

    @cached_property
    def rows(self) -> Sequence[int] | None:
        """The indices of the images, if the data has any."""
        source = self.source
        if isinstance(getattr(source, "dataset", source), IterableDataset):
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
        return images, self.indices(labels)

    def batches(self, size: int) -> Iterator[tuple[Any, Tensor]]:
        if isinstance(self.source, DataLoader):
            for batch in self.source:
                images, labels = _pair(batch)
                labels = self.indices(labels)
                for part in slices(len(labels), size):
                    yield images[part], labels[part]
        else:
            yield from DataLoader(self.source, size, collate_fn=self._collate)

    def _collate(self, rows: Sequence[Any]) -> tuple[list[Any], Tensor]:
        images, labels = zip(*map(_pair, rows), strict=True)
        return list(images), self.indices(labels)

    def indices(self, labels: Any) -> Tensor:
        if self._names is not None and (array := _label_array(labels)).dtype.kind in "iu":
            labels = np.array(self._names)[array]
        return index_labels(labels, self.attributes)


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
