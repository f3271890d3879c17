"""Labelled data after one pass through the classifier, for calibrating and evaluating."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fastflow.common.labels import Attributes, listed
from fastflow.engines.runner import Runner
from fastflow.head.network import Head
from fastflow.head.rows import as_rows, check_values
from fastflow.inference.digests import row_digests
from fastflow.inference.encoded import encode_set
from fastflow.inference.job import Job
from fastflow.inputs.datasets import LabelledImages
from fastflow.inputs.exports import LabelledFiles
from fastflow.inputs.indices import index_labels
from fastflow.inputs.series import aligned, index_of
from fastflow.inputs.tables import read_table
from fastflow.model.model import Model

GroupColumns = str | Sequence[str] | Mapping[str, Sequence[object]]


@dataclass(frozen=True)
class Observed:
    features: Tensor
    logits: Tensor
    labels: Tensor  # [images, attributes]
    digests: Tensor
    images: LabelledImages | None
    runner: Runner | None  # that ran the classifier

    def check_groups(self, cells: Mapping[str, Sequence[str]]) -> None:
        count = len(self.labels)
        if wrong := [column for column, own in cells.items() if len(own) != count]:
            raise ValueError(f"{listed(wrong)} must have a value for each of {count} images")

    def among(self, model: Model, sets: Sequence[str]) -> np.ndarray:
        """Which images `fit` had in one of `sets`."""
        return torch.isin(self.digests, torch.cat([model.seen[name] for name in sets])).numpy()


def observe(
    job: Job, data: object, *, progress: bool, attributes: Attributes | None = None
) -> Observed:
    """`attributes` are the ones that the data has labels for: by default, all the model's."""
    model = job.model
    attributes = attributes or model.attributes
    if is_arrays(data):
        if job.precision.classifier == "int8":
            raise ValueError('"int8" is a precision of the classifier, so it needs images')
        features, logits, labels = labelled_rows(model.head, attributes, "data", data)
        observed = Observed(features, logits, labels, row_digests(features, logits), None, None)
    else:
        images = LabelledImages(data, attributes, model.preprocess)
        runner = job.runner(images.count or 0)
        found = encode_set(model, images, runner, progress=progress)
        observed = Observed(
            found.features[0], found.logits[0], found.labels, found.digests, images, runner
        )
    check_values(model.head, observed.features, observed.logits)
    return observed


def group_columns(groups: GroupColumns) -> list[str]:
    """Those to read from a table."""
    if hasattr(groups, "iloc"):
        raise TypeError('groups= names columns: pass values as a dict, such as {"site": values}')
    return [] if isinstance(groups, Mapping) else [groups] if isinstance(groups, str) else [*groups]


def group_cells(data: Any, groups: GroupColumns) -> dict[str, list[str]]:
    """The text of each group column, for what a `Reader` gave."""
    if isinstance(groups, Mapping):
        return {name: cells_beside(data, own, name) for name, own in groups.items()}
    if groups and not isinstance(data, LabelledFiles):
        raise ValueError("only a table has columns: pass groups as a dict of each image's values")
    return {name: data.columns[name] for name in group_columns(groups)}


def cells_beside(data: Any, values: Any, name: str) -> list[str]:
    """A value for each image, as text. A Series is matched to the data by its index."""
    values = pd.Series(values) if isinstance(values, Mapping) else values
    values = values.tolist() if isinstance(values, Tensor) else values
    if isinstance(data, LabelledFiles):
        values = data.beside(values, repr(name))
    else:
        values = aligned(values, index_of(*data) if is_arrays(data) else None, repr(name))
    return read_table(pd.DataFrame({"values": values}).reset_index(drop=True), []).column("values")


def is_arrays(data: object) -> bool:
    """Whether `data` is (features, logits, labels), and not three (image, label) pairs."""
    return isinstance(data, tuple | list) and len(data) == 3 and hasattr(data[0], "shape")


def labelled_rows(
    head: Head, attributes: Attributes, name: str, data: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Float32 features and logits, and class indices, on the CPU."""
    if not isinstance(data, tuple | list) or len(data) != 3:
        raise TypeError(f"{name} must be (features, logits, labels)")
    index = index_of(data[0], data[1])
    given = aligned(data[1], index, "the logits")
    features, logits = (t.detach().float().cpu() for t in as_rows(head, data[0], given))
    labels = index_labels(aligned(data[2], index, "the labels"), attributes)
    if len(labels) != len(features) or not len(labels):
        raise ValueError(f"{name} has {len(features)} rows of features and {len(labels)} labels")
    return features, logits, labels
