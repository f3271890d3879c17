"""The one way from users' images, in any form, to batches for the classifier."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from fastflow.inputs.preprocess import Preprocess

Images = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor | Iterable[Any]

SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".avif", ".heic", ".jp2", ".pgm", ".ppm", ".pbm"),
}


class ImageError(ValueError):
    """One image cannot be read."""


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def list_images(folder: Path) -> list[Path]:
    """The image files below `folder`, in order of their paths."""
    found = []
    for entry in sorted(folder.iterdir()):
        if is_clutter(entry.name):
            continue
        if entry.is_dir():
            found += list_images(entry)
        elif entry.suffix.lower() in SUFFIXES:
            found.append(entry)
    return found


def as_items(images: Images) -> Sequence[Any] | Tensor | np.ndarray:
    """`images` as something with one entry per image."""
    if isinstance(images, str | os.PathLike):
        if not Path(images).is_dir():
            return [images]
        if found := list_images(Path(images)):
            return found
        raise ValueError(f"the folder {images} holds no images")
    if isinstance(images, Image.Image):
        return [images]
    if isinstance(images, Tensor | np.ndarray):
        if isinstance(images, np.ndarray) and images.dtype.kind in "OU":
            return images.tolist()
        one_image = images.ndim == 3 or (images.ndim == 2 and not _is_float(images))
        return images[None] if one_image else images
    if not isinstance(images, Iterable) or hasattr(images, "columns"):
        raise TypeError(f"images must be paths, PIL images or arrays, not {type(images).__name__}")
    return list(images)


def read_batch(items: Any, preprocess: Preprocess | None) -> Tensor:
    """Some entries of `as_items`, as cropped uint8 pixels or as the floats that they are."""
    if not isinstance(items, Tensor | np.ndarray) and _is_float(items[0]):
        if not all(_is_float(item) and item.shape == items[0].shape for item in items):
            raise ValueError("preprocessed float images must all be float and of one shape")
        items = torch.stack([as_tensor(item) for item in items])
    if _is_float(items):
        _check_preprocessed(as_tensor(items), preprocess)
        return as_tensor(items)
    if preprocess is None:
        raise ValueError(
            "this model does not know its classifier's preprocessing: pass preprocess= to Model, "
            "or give float tensors that you have preprocessed"
        )
    if isinstance(items, Tensor) and _needs_no_crop(items, preprocess):
        return items
    return torch.stack(in_parallel(lambda item: read_image(item, preprocess), items))


def in_parallel(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Map over images on as many threads as torch uses. Pillow works without the GIL."""
    threads = min(torch.get_num_threads(), len(items) // 4)
    if threads < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def slices(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def as_tensor(array: Any) -> Tensor:
    """Any array as a tensor, also when it is read-only or runs backwards."""
    return (
        array
        if isinstance(array, Tensor)
        else torch.from_numpy(np.require(array, None, ["C", "W"]))
    )


def read_image(item: Any, preprocess: Preprocess) -> Tensor:
    """A path, PIL image or uint8 array, upright and cropped: uint8 [channels, height, width]."""
    if isinstance(item, Tensor | np.ndarray):
        return preprocess.crop(_to_rgb(_from_array(item)))
    if not isinstance(item, str | os.PathLike | Image.Image):
        raise TypeError(f"an image must be a path, a PIL image or an array, not {item!r:.60}")
    try:
        if isinstance(item, Image.Image):
            return preprocess.crop(_to_rgb(item))
        with Image.open(item) as image:
            return preprocess.crop(_to_rgb(image))
    # Pillow's decoders report damage with all of these.
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, Image.UnidentifiedImageError):
            cause = "it is empty, damaged or not in a known image format"
        raise ImageError(f"cannot read the image {item}: {cause}") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        white = 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= white):
            raise ValueError(f"its {image.mode} pixels leave the range 0 to {white}")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _from_array(item: Tensor | np.ndarray) -> Image.Image:
    pixels = as_tensor(item)
    if pixels.dtype != torch.uint8:
        raise ValueError(f"pixels must be uint8, or floats already preprocessed, not {item.dtype}")
    if pixels.ndim == 3:
        first, last = (pixels.shape[axis] in (1, 3, 4) for axis in (0, 2))
        # Where both ends could be the channels, each library's own order holds.
        if first and (isinstance(item, Tensor) or not last):
            pixels = pixels.permute(1, 2, 0)
        pixels = pixels.squeeze(2)
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)) or not pixels.numel():
        raise ValueError(
            f"an array of shape {list(item.shape)} is not an image: it needs 1, 3 or 4 channels, "
            "first or last, and a batch of greyscale images needs its channel axis"
        )
    return Image.fromarray(pixels.cpu().numpy())


def _is_float(item: Any) -> bool:
    if isinstance(item, Tensor):
        return item.is_floating_point()
    return isinstance(item, np.ndarray) and item.dtype.kind == "f"


def _needs_no_crop(batch: Tensor, preprocess: Preprocess) -> bool:
    size = preprocess.size
    fits = batch.dtype == torch.uint8 and batch.shape[1:] == (preprocess.channels, *size)
    return fits and preprocess.resized(*size) == size


def _check_preprocessed(batch: Tensor, preprocess: Preprocess | None) -> None:
    if preprocess and (batch.ndim != 4 or batch.shape[1] != preprocess.channels):
        raise ValueError(
            f"float images count as preprocessed, so they need the shape "
            f"[images, {preprocess.channels}, height, width], not {list(batch.shape)}"
        )
    low, high = torch.stack(batch.detach().aminmax()).tolist()
    if not np.isfinite([low, high]).all():
        raise ValueError("the images hold NaN or infinite pixels")
    # Normalised pixels stay within a few units of zero, unless the model says otherwise.
    white = 1 / min(preprocess.std) if preprocess else 1
    if high > max(16, 2 * white) and low > -high / 8 and batch.ndim == 4:
        raise ValueError(
            f"float images count as preprocessed, but these reach {high:.0f} and look like raw "
            "0-255 pixels: pass them as uint8, or normalise them. If the classifier does take raw "
            "pixels, give its preprocess= a std of 1/255"
        )
