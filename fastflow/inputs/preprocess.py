"""How an image becomes the classifier's input, as plain numbers that a model can save."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

INTERPOLATIONS = {resampling.name.lower(): resampling for resampling in Image.Resampling}
# Of an image that would be longer than this many crops, only the crop is resized. That bounds the
# memory for a thin strip, but may round a pixel the other way than torchvision.
LONGEST = 8


@dataclass(frozen=True, init=False)
class Preprocess:
    """Resize, crop the centre, scale to [0, 1], subtract `mean` and divide by `std`.

    Args:
        size: The input's side, or its (height, width).
        mean, std: Three values each for RGB, or one each for greyscale.
        resize: The shorter side before the crop, or an exact (height, width), which stretches
            the image. By default the image is scaled until it just covers `size`.
        interpolation: One of Pillow's filters, such as "bilinear" or "bicubic".
    """

    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize: int | tuple[int, int] | None
    interpolation: str

    def __init__(
        self,
        size: int | Sequence[int],
        mean: Sequence[float],
        std: Sequence[float],
        resize: int | Sequence[int] | None = None,
        interpolation: str = "bilinear",
    ) -> None:
        vars(self).update(
            size=sides_of(size, "size"),
            mean=tuple(np.ravel(mean).astype(float).tolist()),
            std=tuple(np.ravel(std).astype(float).tolist()),
            resize=None if resize is None else _side_or_pair(resize),
            interpolation=interpolation,
        )
        if self.channels not in (1, 3) or len(self.std) != self.channels:
            raise ValueError("mean and std need three values each (RGB) or one each (greyscale)")
        if not (np.isfinite(self.mean + self.std).all() and min(self.std) > 0):
            raise ValueError("mean and std must be finite, and std above zero")
        if interpolation not in INTERPOLATIONS:
            raise ValueError(f"interpolation must be one of {', '.join(INTERPOLATIONS)}")

    @property
    def channels(self) -> int:
        return len(self.mean)

    def resized(self, height: int, width: int) -> tuple[int, int]:
        """An image's size before the crop, rounded as torchvision rounds it."""
        if isinstance(self.resize, tuple):
            return self.resize
        least = self.size if self.resize is None else (self.resize, self.resize)
        if least[0] * width >= least[1] * height:
            return least[0], least[0] * width // height
        return least[1] * height // width, least[1]

    def crop(self, image: Image.Image) -> np.ndarray:
        """An RGB image as uint8 [channels, height, width]."""
        if self.channels == 1:
            image = image.convert("L")
        height, width = self.resized(image.height, image.width)
        # A crop larger than the image pads it, with the odd pixel after it.
        top, left = (
            round(spare / 2) if spare >= 0 else -(-spare // 2)
            for spare in (height - self.size[0], width - self.size[1])
        )
        area = None
        if max(height, width) > LONGEST * max(self.size):
            x, y = image.width / width, image.height / height
            height, width = min(height, self.size[0]), min(width, self.size[1])
            first, second = max(left, 0), max(top, 0)
            area = (first * x, second * y, (first + width) * x, (second + height) * y)
            top, left = min(top, 0), min(left, 0)
        image = image.resize((width, height), INTERPOLATIONS[self.interpolation], area)
        if (height, width) != self.size:
            image = image.crop((left, top, left + self.size[1], top + self.size[0]))
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    def affine(self) -> Tensor:
        """[2, channels]: `normalise` as a gain and an offset."""
        mean, std = torch.tensor([self.mean, self.std], dtype=torch.float64, device="cpu")
        return torch.stack([1 / (255 * std), -mean / std]).float()

    def normalise(self, pixels: Tensor) -> Tensor:
        """uint8 [..., channels, height, width] as the classifier's float32 input."""
        mean, std = torch.tensor([self.mean, self.std], device=pixels.device)[..., None, None]
        return pixels.float().div_(255).sub_(mean).div_(std)


def sides_of(value: int | Sequence[int], name: str) -> tuple[int, int]:
    sides = np.ravel(value)
    if len(sides) not in (1, 2) or sides.dtype.kind not in "iu" or sides.min() < 1:
        raise ValueError(f"{name} must be a positive integer or (height, width), not {value!r}")
    return int(sides[0]), int(sides[-1])


def _side_or_pair(value: int | Sequence[int]) -> int | tuple[int, int]:
    pair = sides_of(value, "resize")
    return pair[0] if np.size(value) == 1 else pair
