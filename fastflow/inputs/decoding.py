"""One image, in any form and colour mode, as upright and cropped pixels."""

import re
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from fastflow.common.tensors import as_tensor
from fastflow.inputs.formats import load_image
from fastflow.inputs.pictures import TURNS, Picture, Turn
from fastflow.inputs.preprocess import Preprocess
from fastflow.inputs.sources import contents, describe, is_source

FORMS = "a path, bytes, a file object, a PIL image or an array"


class ImageError(ValueError):
    """One image cannot be read."""


def read_image(item: Any, preprocess: Preprocess) -> np.ndarray:
    """A source, PIL image or uint8 array, upright and cropped: uint8 [channels, height, width]."""
    if isinstance(item, Tensor | np.ndarray):
        return preprocess.crop(_to_rgb(Picture(_from_array(item))))
    if not (is_source(item) or isinstance(item, Image.Image)):
        raise TypeError(f"an image must be {FORMS}, not {type(item).__name__}")
    try:
        picture = Picture(item) if isinstance(item, Image.Image) else load_image(contents(item))
        return preprocess.crop(_to_rgb(picture))
    except Exception as error:  # Pillow's decoders report damage with errors of every type
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    # The first error may quote the image, so it is not chained, and its quotes are cut.
    cause = re.sub(r"""\bb['"].*['"]""", "…", cause)
    raise ImageError(f"cannot read the image {describe(item)}: {cause}")


def channel_axis(pixels: Tensor | np.ndarray) -> int:
    """−3 or −1. Where both ends could be the channels, each library's own order holds."""
    first, last = (pixels.shape[axis] in (1, 3, 4) for axis in (-3, -1))
    return -3 if first and (isinstance(pixels, Tensor) or not last) else -1


def _to_rgb(picture: Picture) -> Picture:
    image = picture.image
    image.load()  # some formats turn upright as they load, or give their EXIF only then
    kind, tiff = image.format, getattr(image, "tag_v2", {})
    # ImageOps.exif_transpose would also write the other tags again, and fail on a mistyped one.
    turn = TURNS.get(image.getexif().get(ExifTags.Base.Orientation), Turn())
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        white = 1 if image.mode == "F" else 65535
        if tiff.get(ExifTags.Base.BitsPerSample) == (12,):
            white = 4095
        elif image.mode == "I" and kind not in ("PNG", "PPM") and values.max() < 256:
            white = 255  # 32-bit integers have no range of their own
        if not (values.min() >= 0 and values.max() <= white):
            raise ValueError(f"its {image.mode} pixels leave the range 0 to {white}")
        if tiff.get(ExifTags.Base.PhotometricInterpretation) == 0:
            values = white - values  # zero is white, which Pillow heeds only up to 8 bits
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    return Picture(image, turn, picture.memory if image is picture.image else None)


def _from_array(item: Tensor | np.ndarray) -> Image.Image:
    pixels = as_tensor(item)
    if pixels.dtype != torch.uint8:
        raise ValueError(f"pixels must be uint8, or floats already preprocessed, not {item.dtype}")
    if pixels.ndim == 3:
        pixels = pixels.movedim(channel_axis(item), 2).squeeze(2)
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)) or not pixels.numel():
        raise ValueError(
            f"an array of shape {list(item.shape)} is not an image: it needs 1, 3 or 4 channels, "
            "first or last, and a batch of greyscale images needs its channel axis"
        )
    return Image.fromarray(pixels.cpu().numpy())
