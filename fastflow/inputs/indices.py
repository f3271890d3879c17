"""Labels in arrays, as class indices."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastflow.common.arrays import as_array
from fastflow.common.labels import Attributes, listed, match_labels, spelling


def label_array(labels: Any) -> np.ndarray:
    """Any of the labels, or of their parts, may be a tensor on a GPU."""
    if isinstance(labels, list | tuple):
        nested = (Tensor, list, tuple)
        labels = [label_array(part) if isinstance(part, nested) else part for part in labels]
    return as_array(labels)


def _numbered(classes: Sequence[str]) -> dict[float, int]:
    """The index of each class whose name is a number."""
    numbers = enumerate(map(spelling, classes))
    return {float(number): i for i, number in numbers if isinstance(number, Decimal)}


def shifted_numbers(classes: Sequence[str]) -> set[float]:
    """The numbers that are both a name and an index, unless each is the same class either way."""
    both = {n: i for n, i in _numbered(classes).items() if n % 1 == 0 and 0 <= n < len(classes)}
    return set(both) if any(number != i for number, i in both.items()) else set()


def index_labels(labels: Any, attributes: Attributes, among: np.ndarray | None = None) -> Tensor:
    """Class indices or names, one column per attribute, as [images, attributes] indices.

    `among` are more labels of the same data, which may show whether its numbers are names.
    """
    if set(map(str, getattr(labels, "columns", ()))) == set(attributes):
        labels = labels.rename(columns=str)[list(attributes)]
    array = label_array(labels)
    if array.ndim == 1:
        array = array[:, None]
    if array.ndim != 2 or array.shape[1] != len(attributes):
        raise ValueError(
            f"the labels have shape {list(array.shape)}: each image needs {len(attributes)} class "
            "index or name, not a one-hot row"
        )
    columns = []
    for i, (column, classes) in enumerate(zip(array.T, attributes.values(), strict=True)):
        kind = column.dtype.kind
        if kind in "OU" or (kind == "b" and set(map(spelling, classes)) == {"true", "false"}):
            texts = ["" if cell is None or cell != cell else str(cell).strip() for cell in column]
            column = np.array(match_labels(texts, classes))
        else:
            column = _from_numbers(column, classes, column if among is None else among[:, i])
        lowest = -1 if len(attributes) > 1 else 0
        if (wrong := ~np.isin(column, np.arange(lowest, len(classes)))).any():
            raise ValueError(
                f"the label {column[wrong][0]} is not a class index from 0 to {len(classes) - 1}: "
                "numbers count as indices, and text as class names"
            )
        columns.append(column.astype(np.int64))
    return torch.from_numpy(np.stack(columns, axis=1))


def _from_numbers(column: np.ndarray, classes: Sequence[str], among: np.ndarray) -> np.ndarray:
    """Numbers are indices, unless they can only be the classes' names."""
    names = _numbered(classes)
    if -1 in names and (column == -1).any():
        raise ValueError(
            "the number -1 marks a missing label, but '-1' is also a class: pass the labels as "
            "text, with astype(str)"
        )
    column, among = (np.nan_to_num(own.astype(float), nan=-1) for own in (column, among))
    seen = set(np.union1d(column, among).tolist()) - {-1}
    if not seen <= names.keys() or all(names[number] == number for number in seen):
        return column if (column % 1).any() else column.astype(np.int64)
    if seen <= set(range(len(classes))):
        raise ValueError(
            f"the labels are numbers, and the classes are called {listed(classes)}, so they could "
            "be names or indices. Pass them as text: labels.astype(str) if they are names, or "
            "numpy.array(model.classes)[labels] if they are indices"
        )
    return np.array([names.get(number, -1) for number in column.tolist()])
