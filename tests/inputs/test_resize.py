"""The resampling kernel, against Pillow itself."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from torchvision.transforms import functional

from fastflow import Preprocess, _cpu
from fastflow.inputs import resize
from fastflow.inputs.decoding import read_image
from fastflow.inputs.formats import load_image
from fastflow.inputs.pictures import TURNS, Picture, Turn
from fastflow.inputs.resize import Axis


def noise(rng, height, width):
    """Much of it is black or white, so that a filter's overshoot is clipped at both ends."""
    return Image.fromarray(rng.integers(-200, 456, (height, width, 3)).clip(0, 255).astype("u1"))


def encoded(image, kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image.save(file := io.BytesIO(), kind, exif=exif)
    return file.getvalue()


def axis(rng, whole):
    first = int(rng.integers(whole))
    kept = Axis(whole, first, int(rng.integers(whole - first)) + 1)
    return kept if rng.random() < 0.5 else Axis(whole, 0, whole)


@pytest.mark.parametrize("kind", resize.FILTERS, ids=lambda kind: kind.name)
@pytest.mark.parametrize("isa", _cpu.instruction_sets())
def test_the_kernel_gives_pillows_bits(isa, kind, monkeypatch):
    monkeypatch.setattr(resize, "ISA", isa)
    rng, sides = np.random.default_rng(kind), [1, 2, 3, 15, 16, 17, 32, 47, 100, 333]
    assert resize._agrees(isa, kind)
    for turn in [Turn(), *TURNS.values()] * 12:
        height, width, *wholes = rng.choice(sides, 4).tolist()
        given = Picture(noise(rng, height, width), turn), *(axis(rng, w) for w in wholes), kind
        assert np.array_equal(resize.resize(*given), resize.with_pillow(*given)), given


@pytest.mark.parametrize("extension", [True, False])
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("shape", [(301, 403), (20, 27), (50, 190)])
def test_a_turned_file_gives_torchvisions_pixels(shape, kind, extension, monkeypatch):
    if not extension:
        monkeypatch.setattr(resize, "ISA", None)
    image = noise(np.random.default_rng(0), *shape)
    for orientation in range(1, 9):
        data = encoded(image, kind, orientation)
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        for mode, side in ("RGB", 41), ("RGB", 30), ("L", 41):
            preprocess = Preprocess(35, [0] * len(mode), [1] * len(mode), side, "bicubic")
            whole = functional.resize(upright.convert(mode), side, Image.Resampling.BICUBIC)
            expected = functional.pil_to_tensor(functional.center_crop(whole, 35))
            assert np.array_equal(read_image(data, preprocess), expected)


def test_a_photo_is_neither_copied_nor_turned(monkeypatch):
    data = encoded(noise(np.random.default_rng(0), 300, 400), "JPEG", 6)
    assert load_image(data).memory.any()
    assert resize._agrees(resize.ISA, Image.Resampling.BILINEAR)
    monkeypatch.delattr(Picture, "upright")
    assert read_image(data, Preprocess(32, [0] * 3, [1] * 3)).shape == (3, 32, 32)


def test_a_pillow_that_computes_something_else_is_followed(monkeypatch):
    kind = Image.Resampling.BICUBIC
    monkeypatch.setitem(resize.FILTERS, kind, resize.FILTERS[Image.Resampling.BILINEAR])
    for name in ("_agrees", "_filter"):  # without their caches
        monkeypatch.setattr(resize, name, getattr(resize, name).__wrapped__)
    given = Picture(noise(np.random.default_rng(0), 40, 40)), Axis(9, 0, 9), Axis(9, 0, 9), kind
    assert np.array_equal(resize.resize(*given), resize.with_pillow(*given))


@pytest.mark.parametrize("starts", [[-1, 0, 1], [0, 1, 4], [0, 3, 1], [0, 1]])
def test_a_filter_that_leaves_the_image_is_refused(starts):
    pixels, weights = np.zeros((5, 5), np.uint32), np.ones((3, 2), np.int32)
    good = np.int32([3, 1, 0]), weights
    assert _cpu.resize(resize.ISA, pixels, False, *good, *good).shape == (3, 3, 3)
    with pytest.raises(ValueError, match=r"inside the image|wrong shape"):
        _cpu.resize(resize.ISA, pixels, False, *good, np.int32(starts), weights)
