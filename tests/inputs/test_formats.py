"""Files that Pillow alone would refuse or misread."""

import struct
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

import fastflow
from fastflow.inputs.images import read_batch
from tests.inputs.test_images import picture
from tests.inputs.test_sources import encoded

PLAIN = fastflow.Preprocess(32, [0] * 3, [1] * 3)
RAMP = np.tile(np.arange(32, dtype=np.uint8) * 8, (32, 1))
TURNED = picture().transpose(Image.Transpose.ROTATE_90)  # orientation 6 sets it upright


def read(item):
    return read_batch([item], PLAIN)[0]


def sideways():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


def grey_tiff(order, bits, white_is_zero, deflate):
    white = 2**bits - 1 if bits < 32 else 1
    values = (255 - RAMP if white_is_zero else RAMP) * (white / 255)
    if bits == 12:
        data = bytes.fromhex("".join(f"{round(value):03x}" for value in values.ravel()))
    else:
        kind = "f4" if bits == 32 else f"u{bits // 8}"
        data = values.round(6).astype(order + kind).tobytes()
    data = zlib.compress(data) if deflate else data
    tags = {256: 32, 257: 32, 258: bits, 259: 8 if deflate else 1, 262: int(not white_is_zero)}
    tags |= {273: 8, 277: 1, 278: 32, 279: len(data), 339: 3 if bits == 32 else 1}
    entries = [struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items()]
    head = struct.pack(f"{order}2sHI", b"II" if order == "<" else b"MM", 42, 8 + len(data))
    return b"".join([head, data, struct.pack(f"{order}H", len(tags)), *entries, bytes(4)])


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("white_is_zero", [False, True])
@pytest.mark.parametrize("bits, deflate", [(8, 0), (12, 0), (12, 1), (16, 0), (16, 1), (32, 0)])
def test_grey_tiffs_of_every_depth_and_sense(tmp_path, order, bits, white_is_zero, deflate):
    (path := tmp_path / "a.tif").write_bytes(data := grey_tiff(order, bits, white_is_zero, deflate))
    assert torch.equal(read(path), read(RAMP)) and torch.equal(read(data), read(RAMP))


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "WEBP"])
@pytest.mark.parametrize("frames", [1, 2])
def test_an_upload_is_turned_upright(kind, frames):
    more = {"save_all": frames > 1, "append_images": [picture(30, 40)] * (frames - 1)}
    data = encoded(TURNED, kind, exif=sideways(), lossless=True, **more)
    assert torch.equal(read(data), read(picture()))


@pytest.mark.parametrize("where", ["zTXt", "iTXt", "iCCP", "after the pixels", "XMP"])
def test_a_png_with_large_metadata(where):
    info, large, options = PngImagePlugin.PngInfo(), "x" * 2**21, {"exif": sideways()}
    if where == "zTXt":
        info.add_text("workflow", large, zip=True)
    elif where == "iTXt":
        info.add_itxt("workflow", large, zip=True)
    elif where == "iCCP":
        options["icc_profile"] = large.encode()
    elif where == "XMP":
        info.add_itxt("XML:com.adobe.xmp", f'{large} tiff:Orientation="6"', zip=True)
        options = {}
    data = encoded(TURNED, pnginfo=info, **options)
    if where == "after the pixels":
        chunk = b"zTXtnote\0\0" + zlib.compress(large.encode())
        chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        data = data[:-12] + chunk + data[-12:]
    assert torch.equal(read(data), read(picture()))
    assert PngImagePlugin.MAX_TEXT_CHUNK == 2**20
    with pytest.raises(ValueError, match="cannot read"):
        read(data[: data.index(b"IDAT") + 99])


def test_heic_is_read_upright_and_pillow_is_left_alone(tmp_path, monkeypatch):
    heif = pytest.importorskip("pillow_heif")
    upright = Image.fromarray(RAMP).resize((64, 96)).convert("RGB")
    turned = heif.from_pillow(upright.transpose(Image.Transpose.ROTATE_90))
    turned.save(path := tmp_path / "a.HEIC", quality=-1, exif=sideways().tobytes())
    for item in (path, path.read_bytes()):
        assert (read(item).int() - read(upright)).abs().max() <= 2
    assert "HEIF" not in Image.OPEN
    with pytest.raises(ValueError, match="it is HEIC"):
        read(path.read_bytes()[:-100])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(ValueError, match="MAX_IMAGE_PIXELS"):
        read(path)


@pytest.mark.parametrize(
    "header, message",
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", r"HEIC.*\[heic\] extra"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1avif", "AVIF.*install pillow"),
        (b"\0\0\0\x0cJXL \r\n\x87\n", "JPEG XL"),
    ],
)
def test_a_missing_decoder_is_named(monkeypatch, header, message):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr("PIL.features.get_supported", list)
    with pytest.raises(ValueError, match=message):
        read(header + bytes(200))
