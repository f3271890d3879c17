"""Labelled data after one pass through the classifier, for calibrating and evaluating."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fastflow.common.labels import Attributes, listed
from fastflow.head.network import Head
from fastflow.head.rows import as_rows, check_values
from fastflow.inference.digests import MAX_SHARED, row_digests
from fastflow.inference.encoded import encode_set
from fastflow.inference.job import Job
from fastflow.inference.reruns import Reruns
from fastflow.inputs.datasets import LabelledImages
from fastflow.inputs.exports import LabelledFiles
from fastflow.inputs.indices import index_labels
from fastflow.inputs.series import aligned, index_of
from fastflow.inputs.tables import read_table
from fastflow.model.model import Model
from fastflow.sampler.draw import Batch
from fastflow.sampler.result import Result

GroupColumns = str | Sequence[str] | Mapping[str, Sequence[object]]


@dataclass(frozen=True)
class Observed:
    features: Tensor  # without the taps, which would be most of the memory
    logits: Tensor  # the classifier's
    anchor: Tensor  # the reader's, or else the classifier's
    means: Tensor | None  # the taps that tell what is familiar, unless the data lacks them
    labels: Tensor  # [images, attributes]
    digests: Tensor
    images: LabelledImages | None
    runner: Reruns | None  # that ran the classifier

    def result(self, job: Job, score: str | None = None) -> Result:
        novelty = None if self.means is None else job.novelty(self.rows())
        return job.draw(Batch(self.features, self.anchor, None, novelty), len(self.labels), score)

    def rows(self) -> Tensor:
        """What the test of familiarity reads."""
        return self.features if self.means is None else torch.cat([self.features, self.means], 1)

    def check_groups(self, cells: Mapping[str, Sequence[str]]) -> None:
        count = len(self.labels)
        if wrong := [column for column, own in cells.items() if len(own) != count]:
            raise ValueError(f"{listed(wrong)} must have a value for each of {count} images")

    def among(self, model: Model, sets: Sequence[str]) -> np.ndarray:
        """Which images `fit` had in one of `sets`."""
        return torch.isin(self.digests, torch.cat([model.seen[name] for name in sets])).numpy()

    def used(self, model: Model, sets: Sequence[str], needs: str, stacklevel: int) -> np.ndarray:
        """`among`, for images that must be new: a few are left out, and many are an error."""
        used = self.among(model, sets)
        message = f"{used.sum()} of these {len(used)} images were used by fit"
        if used.mean() > MAX_SHARED:
            raise ValueError(f"{message}: {needs} images that were not in {' or '.join(sets)}")
        if used.any():
            warnings.warn(f"{message}, and are left out", stacklevel=stacklevel + 1)
        return used


def observe(
    job: Job, data: object, *, progress: bool, attributes: Attributes | None = None
) -> Observed:
    """`attributes` are the ones that the data has labels for: by default, all the model's."""
    model = job.model
    attributes = attributes or model.attributes

    @torch.no_grad()
    def read(features: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
        own, anchor, *_ = job.read(as_rows(model.head, features, logits))
        means = features[:, model.head.reader_width :]
        return tuple(part.float().cpu() for part in (own, logits, anchor, means))

    if is_arrays(data):
        if job.precision.classifier == "int8":
            raise ValueError('"int8" is a precision of the classifier, so it needs images')
        *given, labels = labelled_rows(model.head, attributes, "data", data)
        features, logits, anchor, means = read(*given)
        known = means if given[0].shape[1] == model.head.input_width else None
        digests = row_digests(given[0][:, : model.head.reader_width], given[1])
        observed = Observed(features, logits, anchor, known, labels, digests, None, None)
    else:
        images = LabelledImages(data, attributes, model.preprocess)
        runner = Reruns(job, job.runner(images.count or 0))
        parts, *rest = encode_set(model, images, lambda x: read(*runner(x)), progress=progress)
        features, logits, anchor, means = (part[0] for part in parts)
        observed = Observed(features, logits, anchor, means, rest[0], rest[1], images, runner)
    check_values(model.head, features, logits)
    if model.head.reader is not None:
        check_values(model.head, features, anchor)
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


def subject_cells(data: Any, subject: Any) -> list[str]:
    """Exactly as they are written: 007 is not 7."""
    if subject is None:
        return []
    if not isinstance(subject, str):
        cells = cells_beside(data, subject, "subject")
    elif isinstance(data, LabelledFiles):
        cells = data.columns[subject]
    else:
        raise ValueError("subject names a column, and only a table has columns")
    if "" in cells:
        row = cells.index("")
        image = data.names[row] if isinstance(data, LabelledFiles) else f"image {row}"
        raise ValueError(f"{image} has no {subject if isinstance(subject, str) else 'subject'!r}")
    return cells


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
