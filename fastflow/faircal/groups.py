"""Known groups of images or pairs, as numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fastflow.audit.groups import MAX_GROUPS, MISSING
from fastflow.common.labels import find_classes, match_labels, spelling
from fastflow.faircal.vectors import as_array


def code_groups(
    groups: Any, what: str = "groups", most: int = MAX_GROUPS
) -> tuple[np.ndarray, list[str]]:
    """Indices in the shape of `groups`, and the names. An empty value is a group of its own."""
    given = np.array(groups, object) if isinstance(groups, list | tuple) else as_array(groups)
    codes, values = pd.factorize(given.ravel())
    if len(values) > most:
        raise ValueError(f"there are {len(values):,} {what}, and the limit is {most}")
    texts = [str(value).strip() or MISSING for value in values] + [MISSING] * bool(
        (codes < 0).any()
    )
    names = find_classes(texts)
    return np.array(match_labels(texts, names), np.int32)[codes].reshape(given.shape), names


def side_groups(groups: Any, pairs: np.ndarray, images: int) -> tuple[np.ndarray, list[str]]:
    """[2, pairs] indices, and the names of the groups that occur."""
    codes, names = code_groups(groups)
    if codes.shape == pairs.shape:
        return codes.T.copy(), names
    if codes.shape == (images,) == (len(pairs),):
        raise ValueError(
            "there are as many images as pairs, so groups could describe either: give it the "
            "shape [pairs, 2], such as groups[pairs]"
        )
    if codes.shape == (len(pairs),):
        return np.stack([codes, codes]), names
    if codes.shape != (images,):
        raise ValueError(
            f"groups has shape {list(codes.shape)}: give one for each of {images} images, one for "
            f"each of {len(pairs)} pairs, or two for each pair"
        )
    sides = codes.take(pairs.T)
    occurs = np.bincount(sides.ravel(), minlength=len(names)) > 0
    return (occurs.cumsum(dtype=np.int32) - 1)[sides], np.array(names)[occurs].tolist()


def match_groups(names: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """Each name's index in `known`, or −1."""
    index = {spelling(name): i for i, name in enumerate(known)}
    return np.array([index.get(spelling(name), -1) for name in names], np.int32)
