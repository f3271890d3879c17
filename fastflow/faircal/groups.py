"""The known group of each image of a pair."""

from typing import Any

import numpy as np

from fastflow.audit.groups import MAX_GROUPS, code_groups
from fastflow.common.checks import check_limit
from fastflow.inputs.series import aligned, index_of


def by_index(embeddings: Any, pairs: Any, **given: Any) -> list[Any]:
    """What is given for each pair or each image, with a Series matched to those by its index."""

    def match(name: str, values: Any) -> Any:
        if index_of(values) is None:
            return values
        per_image = name == "groups" and values.ndim == 1 and len(values) != len(pairs)
        if per_image and (index_of(embeddings) is not None or len(values) == len(embeddings)):
            return aligned(values, index_of(embeddings), name)
        return aligned(values, index_of(pairs), name)

    return [match(name, values) for name, values in given.items()]


def side_groups(groups: Any, pairs: np.ndarray, images: int) -> tuple[np.ndarray, list[str]]:
    """[2, pairs] indices, and the names of the groups that occur."""
    codes, names = code_groups(groups)
    check_limit("the number of groups", len(names), MAX_GROUPS)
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
