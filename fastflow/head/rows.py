"""Features and logits: what the head takes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastflow.common.tensors import as_tensor, slices
from fastflow.head.network import Head
from fastflow.head.reader import FoldedReader, Reader

CHECKED_ROWS = 4096  # at once, as the check makes copies of them


class Encoded(NamedTuple):
    """What a classifier makes of a batch of images."""

    features: Tensor  # [images, width], and then the taps that the head reads
    logits: Tensor  # [images, state]

    @classmethod
    def join(cls, parts: Iterable["Encoded"]) -> "Encoded":
        first, *rest = parts
        return cls(*map(torch.cat, zip(first, *rest, strict=True))) if rest else first

    def with_rows(self, rows: list[int], other: "Encoded") -> "Encoded":
        """In the other's type, which may be wider."""
        index = torch.tensor(rows, device=self.logits.device)
        pairs = zip(self, other, strict=True)
        return Encoded(*(own.to(new.dtype).index_copy(0, index, new) for own, new in pairs))


def as_rows(head: Head, features: Any, logits: Any) -> Encoded:
    """[images, width] features and [images, state] logits. Their values are not read.

    The features may lack the taps that only tell what is familiar.
    """
    if not isinstance(features, Tensor):
        features = as_tensor(np.asarray(features))
    if not isinstance(logits, Tensor):
        logits = as_tensor(np.asarray(logits))
    if features.ndim != 2 or features.shape[1] not in (head.input_width, head.reader_width):
        remedy = (
            f": its head also reads {', '.join(map(str, head.taps))}. Take the features from "
            "model.encode, or fit a model with taps=[]"
        )
        raise ValueError(
            f"the features have shape {list(features.shape)}, but the model needs "
            f"[images, {head.input_width}]{remedy if head.taps else ''}"
        )
    logits = head.visible(head.space.widen(logits))
    if features.shape[0] != logits.shape[0]:
        raise ValueError(f"there are {len(features)} rows of features but {len(logits)} of logits")
    return Encoded(features, logits)


def read_rows(head: Head, features: Any, logits: Any) -> Encoded:
    """What a backend takes: the features without the taps, and the reader's logits."""
    return apply_reader(head, head.reader, as_rows(head, features, logits))


def apply_reader(head: Head, reader: Reader | FoldedReader | None, rows: Encoded) -> Encoded:
    features, logits = rows
    width = features.shape[1]
    if reader is not None:
        read = head.reader_width
        logits = reader(features if width == read else features[:, :read], logits)
    own = head.feature_width
    return Encoded(features if width == own else features[:, :own], logits)


def check_values(head: Head, features: Tensor, logits: Tensor, first: int = 0) -> None:
    """Name the first image whose features or logits are not numbers. A logit of −inf is one."""
    for part in slices(len(features), CHECKED_ROWS):
        probs = head.space.softmax(logits[part].double())
        faults = {
            "features hold NaN or infinity": ~features[part].isfinite().all(dim=1),
            "logits hold NaN or infinity": probs.isnan().any(dim=1),
        }
        for fault, rows in faults.items():
            if rows.any():
                raise ValueError(
                    f"image {first + part.start + int(rows.nonzero()[0])}: its {fault}"
                )
