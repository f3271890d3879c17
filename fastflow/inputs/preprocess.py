"""How an image becomes the classifier's input, as plain numbers that a model can save."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fastflow.inputs.pictures import Picture
from fastflow.inputs.resize import Axis, resize, with_pillow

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

    def crop(self, image: Image.Image | Picture) -> np.ndarray:
        """An RGB image as uint8 [channels, height, width]."""
        picture = image if isinstance(image, Picture) else Picture(image)
        if self.channels == 1:
            picture = Picture(picture.image.convert("L"), picture.turn)
        kind, (height, width) = INTERPOLATIONS[self.interpolation], picture.shape
        rows, columns = (
            Axis(whole, self._margin(max(whole - side, 0)), min(whole, side))
            for whole, side in zip(self.resized(height, width), self.size, strict=True)
        )
        if max(rows.whole, columns.whole) > LONGEST * max(self.size):
            x, y = width / columns.whole, height / rows.whole
            left, top = columns.first, rows.first
            area = (left * x, top * y, (left + columns.kept) * x, (top + rows.kept) * y)
            rows, columns = (Axis(axis.kept, 0, axis.kept) for axis in (rows, columns))
            pixels = with_pillow(picture, rows, columns, kind, area)
        else:
            pixels = resize(picture, rows, columns, kind)
        if pixels.shape[1:] == self.size:
            return pixels
        # A crop larger than the image pads it, with the odd pixel after it.
        lacking = np.subtract(self.size, pixels.shape[1:])
        return np.pad(pixels, [(0, 0), *((lack // 2, lack - lack // 2) for lack in lacking)])

    def _margin(self, spare: int) -> int:
        """How many of the pixels that the crop leaves out come before it."""
        return round(spare / 2)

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
