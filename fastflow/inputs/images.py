"""The one way from users' images, in any form, to batches for the classifier."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event
from typing import IO, Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from fastflow.common.labels import listed
from fastflow.common.tensors import as_tensor, slices
from fastflow.inputs.decoding import FORMS, ImageError, read_image
from fastflow.inputs.formats import HEADER_BYTES, format_of
from fastflow.inputs.preprocess import Preprocess
from fastflow.inputs.sources import file_name, is_source, is_stream

T = TypeVar("T")
Source = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Mapping[str, Any]
Images = Source | Image.Image | np.ndarray | Tensor | Iterable[Any]

SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff", ".bmp"),
    *(".gif", ".avif", ".heic", ".heif", ".hif", ".jp2", ".j2k", ".pgm", ".ppm", ".pbm", ".pnm"),
}
# Images that a folder does not give. Of a camera's raw file, Pillow would read only the preview.
OTHER_IMAGES = {
    *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".orf", ".raf", ".rw2", ".pef"),
    *(".raw", ".srw", ".jxl", ".jxr", ".psd", ".xcf", ".svg", ".eps", ".dcm", ".dicom", ".fits"),
    *(".exr", ".hdr", ".pfm", ".pam", ".tga", ".pcx", ".dds", ".dib", ".qoi", ".sgi", ".ico"),
}
# There may be one of these beside every image, so they are not opened to see what they are.
ANNOTATIONS = {".txt", ".json", ".xml", ".csv", ".npy", ".xmp"}


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def list_images(folder: Path) -> list[Path]:
    """The image files below `folder`, in order of their paths. A warning names any left out."""
    found, skipped = [], []
    for path in _files(folder, ()):
        if path.suffix.lower() in SUFFIXES:
            found.append(path)
        elif _is_other_image(path):
            skipped.append(path.relative_to(folder))
    if skipped:
        warnings.warn(
            f"{len(skipped)} images in {folder} are left out for their suffix: {listed(skipped)}. "
            "Pass them by name, or convert them to JPEG or PNG",
            stacklevel=2,
        )
    return found


def _files(folder: Path, above: tuple[Path, ...]) -> list[Path]:
    """A link back up is not followed."""
    found, above = [], (*above, folder.resolve())
    for entry in sorted(folder.iterdir()):
        if is_clutter(entry.name):
            continue
        if not entry.is_dir():
            found.append(entry)
        elif not any(place.is_relative_to(entry.resolve()) for place in above):
            found += _files(entry, above)
    return found


def _is_other_image(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix not in OTHER_IMAGES and suffix not in ANNOTATIONS and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return format_of(file.read(HEADER_BYTES)) is not None
    return suffix in OTHER_IMAGES


def as_items(images: Images) -> Sequence[Any] | Tensor | np.ndarray:
    """`images` as something with one entry per image."""
    if isinstance(images, Tensor | np.ndarray):
        if isinstance(images, np.ndarray) and images.dtype.kind in "OSU":
            return np.atleast_1d(images).tolist()
        one_image = images.ndim == 3 or (images.ndim == 2 and not _is_float(images))
        return images[None] if one_image else images
    # Path.is_dir would raise, with all of the text, for base64 that is taken for a path.
    if isinstance(images, str | os.PathLike) and os.path.isdir(images):  # noqa: PTH112
        if found := list_images(Path(images)):
            return found
        raise ValueError(f"the folder {images} holds no images")
    if is_source(images) or isinstance(images, Image.Image):
        return [images]
    if not isinstance(images, Iterable) or hasattr(images, "columns"):
        raise TypeError(f"images must each be {FORMS}, not {type(images).__name__}")
    return list(images)


def file_names(items: Any) -> list[str | None] | None:
    """The name of each entry of `as_items`, if any has one."""
    names = [] if isinstance(items, Tensor | np.ndarray) else list(map(file_name, items))
    return names if any(names) else None


def float_shape(items: Any) -> tuple[int, ...] | None:
    """The shape of an image, if the items are preprocessed and so bring their own."""
    return tuple(items[0].shape) if len(items) > 1 and _is_float(items[0]) else None


def read_batches(
    items: Any, preprocess: Preprocess | None, size: int, pinned: bool = False
) -> Iterator[Tensor]:
    """`read_batch` for all items, in batches of up to `size`."""
    read = partial(read_batch, preprocess=preprocess, pinned=pinned)
    if _is_float(items) or (preprocess and _needs_no_crop(items, preprocess)):
        return map(read, (items[part] for part in slices(len(items), size)))
    return read_ahead(read, items, size)


def has_streams(items: Any) -> bool:
    return isinstance(items, list) and any(map(is_stream, items))


def read_again(items: Any, preprocess: Preprocess | None, rows: list[int]) -> Tensor:
    """`read_batch` for some items that it has passed. A few floats alone might look like others."""
    own = [items[row] for row in rows]
    return (
        torch.stack(list(map(as_tensor, own))) if _is_float(own[0]) else read_batch(own, preprocess)
    )


def read_ahead(read: Callable[..., T], items: Any, size: int, workers: int = 0) -> Iterator[T]:
    """Reads each batch while the caller works on the last: on threads, or in worker processes."""
    parts = (items[part] for part in slices(len(items), size))
    if workers:
        yield from DataLoader(
            items,
            size,
            collate_fn=read,
            num_workers=workers,
            pin_memory=torch.cuda.is_initialized(),
            generator=torch.Generator(),
        )
    elif len(items) <= size:
        yield from map(read, parts)
    else:
        stop = Event()
        with ThreadPoolExecutor(1) as pool:
            try:
                coming = pool.submit(read, next(parts), stop=stop)
                for part in parts:
                    batch, coming = coming.result(), pool.submit(read, part, stop=stop)
                    yield batch
                yield coming.result()
            finally:
                stop.set()  # after an error or Ctrl-C, the next batch is not waited for


def read_batch(
    items: Any, preprocess: Preprocess | None, pinned: bool = False, stop: Event | None = None
) -> Tensor:
    """Some entries of `as_items`, as cropped uint8 pixels or as the floats that they are."""
    if isinstance(items, dict):  # a DataLoader collates cells into one dict of lists
        items = [dict(zip(items, row, strict=True)) for row in zip(*items.values(), strict=True)]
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
    if _needs_no_crop(items, preprocess):
        return items
    pixels, errors = _read_all(items, preprocess, pinned, stop or Event())
    for error in filter(None, errors):
        raise error
    return pixels


def decode_files(
    paths: Sequence[Any], preprocess: Preprocess, pinned: bool = False, stop: Event | None = None
) -> tuple[Tensor, list[str | None]]:
    """The pixels of the files that can be read, and for each file why it cannot."""
    pixels, errors = _read_all(paths, preprocess, pinned, stop or Event())
    if any(errors):
        pixels = pixels[torch.tensor([error is None for error in errors], device="cpu")]
    return pixels, [str(error) if error else None for error in errors]


def _read_all(
    items: Sequence[Any], preprocess: Preprocess, pinned: bool, stop: Event
) -> tuple[Tensor, list[ImageError | None]]:
    """On as many threads as torch uses. Pillow decodes and resizes without the GIL."""
    shape = (len(items), preprocess.channels, *preprocess.size)
    pixels = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    places, rows = pixels.numpy(), iter(range(len(items)))
    errors: list[ImageError | None] = [None] * len(items)

    def work() -> None:
        for row in rows:
            if stop.is_set():
                raise CancelledError
            try:
                places[row] = read_image(items[row], preprocess)
            except ImageError as error:
                errors[row] = error

    threads = min(torch.get_num_threads(), len(items) // 2)
    # An open image or file that is listed twice would be loaded by two threads at once.
    opened = [id(item) for item in items if isinstance(item, Image.Image) or is_stream(item)]
    if threads < 2 or len(set(opened)) < len(opened):
        work()
        return pixels, errors
    with ThreadPoolExecutor(threads) as pool:
        try:
            for task in [pool.submit(work) for _ in range(threads)]:
                task.result()
        except BaseException:
            stop.set()
            raise
    return pixels, errors


def _is_float(item: Any) -> bool:
    if isinstance(item, Tensor):
        return item.is_floating_point()
    return isinstance(item, np.ndarray) and item.dtype.kind == "f"


def _needs_no_crop(batch: Any, preprocess: Preprocess) -> bool:
    size = preprocess.size
    if not isinstance(batch, Tensor):
        return False
    fits = batch.dtype == torch.uint8 and batch.shape[1:] == (preprocess.channels, *size)
    return fits and preprocess.resized(*size) == size


def _check_preprocessed(batch: Tensor, preprocess: Preprocess | None) -> None:
    if preprocess and (batch.ndim != 4 or batch.shape[1] != preprocess.channels):
        raise ValueError(
            f"float images count as preprocessed, so they need the shape "
            f"[images, {preprocess.channels}, height, width], not {list(batch.shape)}"
        )
    if batch.is_cpu and batch.dtype is torch.float32:  # NumPy wakes no threads
        values = batch.detach().numpy()
        low, high = float(values.min()), float(values.max())
    else:
        low, high = torch.stack(batch.detach().aminmax()).tolist()
    if not math.isfinite(high - low):
        raise ValueError("the images hold NaN or infinite pixels")
    # Normalised pixels stay within a few units of zero, unless the model says otherwise.
    white = 1 / min(preprocess.std) if preprocess else 1
    if high > max(16, 2 * white) and low > -high / 8 and batch.ndim == 4:
        raise ValueError(
            f"float images count as preprocessed, but these reach {high:.0f} and look like raw "
            "0-255 pixels: pass them as uint8, or normalise them. If the classifier does take raw "
            "pixels, give its preprocess= a std of 1/255"
        )
