"""Features and logits that come from outside."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastflow.head import Head
from fastflow.inputs.datasets import Attributes, index_labels
from fastflow.tensors import as_tensor


def as_rows(head: Head, features: Any, logits: Any) -> tuple[Tensor, Tensor]:
    """[images, width] features and [images, state] logits. Their values are not read."""
    if not isinstance(features, Tensor):
        features = as_tensor(np.asarray(features))
    if not isinstance(logits, Tensor):
        logits = as_tensor(np.asarray(logits))
    if features.ndim != 2 or features.shape[1] != head.feature_width:
        raise ValueError(
            f"the features have shape {list(features.shape)}, but the model needs "
            f"[images, {head.feature_width}]"
        )
    logits = head.visible(head.space.widen(logits))
    if features.shape[0] != logits.shape[0]:
        raise ValueError(f"there are {len(features)} rows of features but {len(logits)} of logits")
    return features, logits


def check_values(head: Head, features: Tensor, logits: Tensor, first: int = 0) -> None:
    """Name the first image whose features or logits are not numbers. A logit of −inf is one."""
    faults = {
        "features hold NaN or infinity": ~features.isfinite().all(dim=1),
        "logits hold NaN or infinity": head.space.softmax(logits.double()).isnan().any(dim=1),
    }
    for fault, rows in faults.items():
        if rows.any():
            raise ValueError(f"image {first + int(torch.nonzero(rows)[0])}: its {fault}")


def is_arrays(data: object) -> bool:
    """Whether `data` is (features, logits, labels), and not three (image, label) pairs."""
    return isinstance(data, tuple | list) and len(data) == 3 and hasattr(data[0], "shape")


def labelled_rows(
    head: Head, attributes: Attributes, name: str, data: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Float32 features and logits, and class indices, on the CPU."""
    if not isinstance(data, tuple | list) or len(data) != 3:
        raise TypeError(f"{name} must be (features, logits, labels)")
    features, logits = (t.detach().float().cpu() for t in as_rows(head, data[0], data[1]))
    labels = index_labels(data[2], attributes)
    if len(labels) != len(features) or not len(labels):
        raise ValueError(f"{name} has {len(features)} rows of features and {len(labels)} labels")
    return features, logits, labels
