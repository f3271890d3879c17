"""Labelled data after one pass through the classifier, for calibrating and evaluating."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastflow.inputs.arrays import check_values, is_arrays, labelled_rows
from fastflow.inputs.datasets import Attributes, LabelledImages, Location
from fastflow.model import Model
from fastflow.training.batches import row_digests
from fastflow.training.features import encode
from fastflow.training.settings import Settings


@dataclass(frozen=True)
class Observed:
    features: Tensor
    logits: Tensor
    labels: Tensor  # [images, attributes]
    digests: Tensor
    images: LabelledImages | None

    def among(self, model: Model, sets: Sequence[str]) -> np.ndarray:
        """Which images `fit` had in one of `sets`."""
        return torch.isin(self.digests, torch.cat([model.seen[name] for name in sets])).numpy()


def observe(
    model: Model,
    data: object,
    label: str | Sequence[str] | None,
    file: str | None,
    root: Location | None,
    *,
    progress: bool,
    attributes: Attributes | None = None,
) -> Observed:
    """`attributes` are the ones that the data has labels for: by default, all the model's."""
    attributes = attributes or model.attributes
    if is_arrays(data):
        features, logits, labels = labelled_rows(model.measured_head(), attributes, "data", data)
        observed = Observed(features, logits, labels, row_digests(features, logits), None)
    else:
        images = LabelledImages(data, attributes, label, file, root)
        found = encode(model, images, Settings(progress=progress), shown=True)
        observed = Observed(found.features[0], found.logits[0], found.labels, found.digests, images)
    check_values(model.head, observed.features, observed.logits)
    return observed
