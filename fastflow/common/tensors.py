"""Small helpers for arrays and their parts."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor


def slices(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def as_tensor(array: Any) -> Tensor:
    """Any array as a tensor, also when it is read-only or runs backwards."""
    return (
        array
        if isinstance(array, Tensor)
        else torch.from_numpy(np.require(array, None, ["C", "W"]))
    )


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
