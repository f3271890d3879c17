"""Image formats by their first bytes, and the files that Pillow does not open as they are."""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from os import PathLike
from typing import Any

from PIL import Image, TiffImagePlugin, features
from PIL.ExifTags import Base as Tag

from fastflow.common.extras import require
from fastflow.inputs.pictures import Picture

HEADER_BYTES = 32
SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{4}\0{4}",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "WebP": rb"RIFF.{4}WEBP",
    "AVIF": rb".{4}ftyp(.{4})*avi[fs]",
    "HEIC": rb".{4}ftyp(he[iv][cxms]|m[is]f1)",
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "JPEG XL": rb"\0\0\0\x0cJXL |\xff\x0a",
}
# Pillow may be built without these. Its wheels have them all since 11.3.
OPTIONAL_CODECS = {"WebP": "webp", "AVIF": "avif", "JPEG 2000": "jpg_2000"}

PNG_METADATA = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
PNG_ORIENTATIONS = (b"XML:com.adobe.xmp", b"Raw profile type exif")  # texts that may hold one
MAX_PNG_TEXT = 2**26
TIFF_LAYOUT = (
    *(Tag.ImageWidth, Tag.ImageLength, Tag.BitsPerSample, Tag.SampleFormat, Tag.SamplesPerPixel),
    *(Tag.Compression, Tag.Predictor, Tag.FillOrder, Tag.Orientation),
    *(Tag.StripOffsets, Tag.StripByteCounts, Tag.RowsPerStrip),
)


def format_of(header: bytes) -> str | None:
    return next((name for name, own in SIGNATURES.items() if re.match(own, header, re.S)), None)


def load_image(source: Any) -> Picture:
    """Decodes a path or bytes. Pillow's plugins and limits stay as the program has set them."""
    named = isinstance(source, str | PathLike)
    with open(source, "rb") if named else io.BytesIO(source) as file:  # noqa: PTH123 (quicker)
        try:
            return Picture.decode(Image.open(file))
        except (Image.UnidentifiedImageError, ValueError) as error:
            file.seek(0)
            kind = format_of(file.read(HEADER_BYTES))
            file.seek(0)
            unknown = isinstance(error, Image.UnidentifiedImageError)
            if kind == "HEIC":
                return Picture(_load_heic(file))
            if kind == "PNG" and not unknown:
                return Picture(_load_bare_png(file.read()))
            if kind == "TIFF" and unknown and (image := _load_grey_tiff(file)):
                return Picture(image)
            if unknown:
                raise ValueError(_why_unknown(kind)) from None
            raise


def _loaded(file: Any) -> Image.Image:
    image = Image.open(file)
    image.load()
    return image


def _why_unknown(kind: str | None) -> str:
    if kind is None:
        return "it is empty, damaged or not in a known image format"
    if kind in OPTIONAL_CODECS and OPTIONAL_CODECS[kind] not in features.get_supported():
        return f"it is {kind}, for which this Pillow has no decoder: install pillow>=11.3"
    return f"it is {kind}, but damaged or of a kind that Pillow does not decode"


def _load_heic(file: Any) -> Image.Image:
    try:
        heif = require("pillow_heif", "heic").open_heif(file)
        # The limit that `Image.open` sets for every other format.
        if Image.MAX_IMAGE_PIXELS and heif.size[0] * heif.size[1] > 2 * Image.MAX_IMAGE_PIXELS:
            raise ValueError("it has more pixels than PIL.Image.MAX_IMAGE_PIXELS allows")
        image: Image.Image = heif.to_pillow()
    except Exception as error:
        raise ValueError(f"it is HEIC, and was not decoded: {str(error).strip()}") from None
    return image


def _load_bare_png(data: bytes) -> Image.Image:
    """Pillow refuses a PNG whose text or colour profile inflates to over a megabyte."""
    kept, texts = [data[:8]], {}
    for kind, chunk in _png_chunks(data):
        if kind not in PNG_METADATA:
            kept.append(chunk)
        elif (parts := chunk[8:-4].partition(b"\0"))[0] in PNG_ORIENTATIONS:
            texts[parts[0].decode()] = kind, parts[2]
    image = _loaded(io.BytesIO(b"".join(kept)))
    image.info.update({key: _png_text(*own) for key, own in texts.items()})
    return image


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    start = 8
    while start + 8 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, start)
        yield kind, data[start : start + size + 12]
        start += size + 12


def _png_text(kind: bytes, body: bytes) -> str:
    packed = kind == b"zTXt" or (kind == b"iTXt" and body[0])
    if kind != b"tEXt":
        body = body[1:] if kind == b"zTXt" else body[2:].split(b"\0", 2)[2]
    return (zlib.decompressobj().decompress(body, MAX_PNG_TEXT) if packed else body).decode("latin")


def _load_grey_tiff(file: Any) -> Image.Image | None:
    """Pillow knows 12 bits only in little-endian files, and few deep ones with white as zero.

    So the same strips get a directory that it knows. The image still says which end is white.
    """
    try:
        tags = TiffImagePlugin.ImageFileDirectory_v2(file.read(8))
        file.seek(tags.next)
        tags.load(file)
        zero = tags[Tag.PhotometricInterpretation]
        if zero not in (0, 1) or Tag.StripOffsets not in tags:
            return None
        packed = tags[Tag.BitsPerSample] == (12,)  # a stream of bits, which has no byte order
        known = TiffImagePlugin.ImageFileDirectory_v2(prefix=b"II" if packed else tags.prefix)
        known.update({tag: tags[tag] for tag in TIFF_LAYOUT if tag in tags})
        known[Tag.PhotometricInterpretation] = 1
        known.save(copy := io.BytesIO())  # which moves the strips' offsets past itself
        file.seek(0)
        copy.write(file.read())
        image: Any = _loaded(copy)
    except (KeyError, SyntaxError, struct.error, Image.UnidentifiedImageError):
        return None
    image.tag_v2[Tag.PhotometricInterpretation] = zero
    return image if image.mode == "F" or image.mode.startswith("I") else None
