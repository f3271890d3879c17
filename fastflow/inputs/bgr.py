"""OpenCV's arrays, whose channels run blue, green, red."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fastflow.common.tensors import as_tensor
from fastflow.inputs.decoding import channel_axis
from fastflow.inputs.sources import is_source

RGB_ORDER = {3: [2, 1, 0], 4: [2, 1, 0, 3]}


def from_bgr(images: Any) -> Any:
    """The same images, with each BGR or BGRA array or tensor as an RGB copy.

    Args:
        images: An array, a batch, a list of images or of (image, label) pairs, or a Dataset.
            Files, bytes, PIL images, greyscale arrays and labels pass through as they are.
    """
    if isinstance(images, Tensor) or (isinstance(images, np.ndarray) and images.dtype != object):
        return _swapped(images)
    if is_source(images) or isinstance(images, Image.Image):
        return images
    if isinstance(images, DataLoader | IterableDataset | Mapping) or hasattr(images, "columns"):
        kind = type(images).__name__
        raise TypeError(f"from_bgr takes no {kind}: call it on each image, where that is made")
    if isinstance(images, Dataset):
        return _FromBgr(images)
    if isinstance(images, Iterable):
        return (tuple if isinstance(images, tuple) else list)(map(from_bgr, images))
    return images


def _swapped(array: Tensor | np.ndarray) -> Tensor | np.ndarray:
    if array.ndim < 3:
        return array
    if as_tensor(array).is_floating_point():
        raise ValueError(
            "float images count as preprocessed: call from_bgr on the uint8 pixels, before that"
        )
    axis = channel_axis(array)
    if (order := RGB_ORDER.get(array.shape[axis])) is None:
        return array
    return array[..., order] if axis == -1 else array[..., order, :, :]


class _FromBgr(Dataset[Any]):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset  # under this name, its `classes` are still found

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return from_bgr(self.dataset[index])
