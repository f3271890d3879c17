"""Images in every form that users have them."""

import time

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image, ImageOps
from torchvision import transforms
from torchvision.transforms import v2

import fastflow
from fastflow.classifier.preprocessing import resolve_preprocess
from fastflow.inputs.images import list_images, read_batch, read_batches
from tests.models import PREPROCESS, tiny_model


def read_image(item, preprocess):
    return read_batch([item], preprocess)[0]


def picture(height=40, width=30):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


@pytest.mark.parametrize("size", [(40, 30), (16, 16)])
def test_every_route_gives_the_same_answer(tmp_path, size):
    model, image, path = tiny_model(), picture(*size), tmp_path / "é b.PNG"
    image.save(path)
    array = np.asarray(image)
    chw = torch.tensor(array).permute(2, 0, 1)
    floats = PREPROCESS.normalise(read_image(image, PREPROCESS))
    expected = fastflow.sample(model, path).draws
    routes = [str(path), [path], tmp_path, iter([path]), np.array([str(path)]), image, [image]]
    routes += [array, array[None], [array], chw, chw[None], chw.numpy(), torch.tensor(array)]
    for images in [*routes, floats, floats[None], [floats], floats.double().numpy()]:
        assert torch.equal(fastflow.sample(model, images).draws, expected)


def test_more_images_than_a_batch_keep_their_order(monkeypatch):
    model, images = tiny_model(), [picture(20 + i, 30) for i in range(11)]
    expected = fastflow.sample(model, images).probs
    monkeypatch.setattr(model, "batch_size", lambda shape=None: 4)
    torch.testing.assert_close(fastflow.sample(model, images).probs, expected, rtol=0, atol=1e-3)


def pillow_transforms():
    weights = torchvision.models.ResNet18_Weights.DEFAULT.transforms()
    normalise = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
    t = transforms
    yield weights
    yield t.Compose([t.Resize(37), t.CenterCrop(32), t.ToTensor(), t.Normalize(**normalise)])
    yield t.Compose([t.Resize((20, 28)), t.ToTensor()])
    yield t.Compose([t.Resize(21), t.CenterCrop(32), t.ToTensor()])
    yield t.Compose([t.Grayscale(), t.Resize((9, 9)), t.ToTensor(), t.Normalize([0.1], [0.3])])
    to_float = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    yield v2.Compose([v2.Resize(24), v2.CenterCrop(24), *to_float, v2.Normalize(**normalise)])


@pytest.mark.parametrize("transform", list(pillow_transforms()))
@pytest.mark.parametrize("size", [(301, 203), (50, 77)])
def test_torchvision_transforms_are_reproduced(transform, size):
    preprocess, image = resolve_preprocess(transform, None), picture(*size)
    ours = preprocess.normalise(read_image(image, preprocess))
    torch.testing.assert_close(ours, torch.as_tensor(transform(image)))


@pytest.mark.parametrize(
    "name", ["resnet18.a1_in1k", "test_vit", "tf_efficientnetv2_m.in21k_ft_in1k"]
)
def test_timm_transforms_are_reproduced(name):
    config, image = timm.get_pretrained_cfg(name).to_dict(), picture(301, 203)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(config))
    preprocess = resolve_preprocess(config, None)
    torch.testing.assert_close(
        preprocess.normalise(read_image(image, preprocess)), transform(image)
    )


def test_a_random_transform_is_refused():
    steps = [transforms.Resize(8), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    with pytest.raises(ValueError, match="RandomHorizontalFlip"):
        resolve_preprocess(transforms.Compose(steps), None)


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture().transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    upright = read_image(picture(), PREPROCESS)
    assert torch.equal(read_image(tmp_path / "a.png", PREPROCESS), upright)
    with Image.open(tmp_path / "a.png") as opened:
        assert torch.equal(read_image(opened, PREPROCESS), upright)


@pytest.mark.parametrize(
    "name, mode, colour, expected",
    [
        ("a.tiff", "CMYK", (0, 255, 255, 0), (255, 0, 0)),
        ("a.JPG", "L", 100, (100, 100, 100)),
        ("a.gif", "P", (10, 20, 30), (10, 20, 30)),
        ("a.png", "RGBA", (9, 9, 9, 0), (255, 255, 255)),
        ("a.png", "LA", (0, 128), (127, 127, 127)),
        ("a.png", "I;16", 100 * 257, (100, 100, 100)),
        ("a.tiff", "F", 0.2, (51, 51, 51)),
        ("a.bmp", "1", 1, (255, 255, 255)),
        ("a.webp", "RGB", (0, 0, 0), (0, 0, 0)),
    ],
)
def test_colour_modes(tmp_path, name, mode, colour, expected):
    Image.new(mode, (20, 20), colour).save(tmp_path / name)
    assert tuple(read_image(tmp_path / name, PREPROCESS)[:, 8, 8].tolist()) == expected


def test_clutter_in_a_folder_is_ignored(tmp_path):
    for name in ("a.JPG", "._a.jpg", ".DS_Store", "Thumbs.db", "__MACOSX/b.jpg", "sub/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list_images(tmp_path) == [tmp_path / "a.JPG", tmp_path / "sub/c.png"]


@pytest.mark.parametrize("keep", [0, 700])
def test_a_damaged_file_is_named(tmp_path, keep):
    path = tmp_path / "cut.jpg"
    picture().save(path)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match=r"cannot read the image .*cut\.jpg"):
        fastflow.sample(tiny_model(), [picture(), path])


@pytest.mark.parametrize(
    "images, message",
    [
        (torch.rand(2, 3, 16, 16) * 255, "raw 0-255"),
        (torch.full((2, 3, 16, 16), torch.nan), "NaN"),
        (torch.rand(2, 16, 16, 3), r"\[images, 3, height, width\]"),
        (np.zeros((16, 16, 3), np.int64), "must be uint8"),
        (np.zeros((7, 16, 16), np.uint8), "is not an image"),
        ([torch.rand(3, 16, 16), picture()], "all be float"),
        ([picture(), torch.rand(3, 16, 16)], "must be uint8"),
        ("nowhere.jpg", "nowhere.jpg: No such file"),
        (7, "not int"),
    ],
)
def test_bad_images_are_named(images, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fastflow.sample(tiny_model(), images)


@pytest.mark.parametrize("size", [(30, 700), (700, 30)])
def test_a_long_image_is_cropped_as_torchvision_does_it(size):
    transform = transforms.Compose([transforms.Resize(18), transforms.CenterCrop(16)])
    expected = transforms.functional.pil_to_tensor(transform(picture(*size)))
    found = read_image(picture(*size), fastflow.Preprocess(16, [0] * 3, [1] * 3, 18))
    assert (found.int() - expected).abs().max() <= 1


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_beside_a_mistyped_tag(tmp_path, orientation):
    tags = Image.Exif()
    tags[0x0112], tags[0x010F] = orientation, "abc"
    picture().save(tmp_path / "clean.jpg", exif=tags)
    # The maker's text becomes XResolution, which should be a number.
    data = (tmp_path / "clean.jpg").read_bytes()
    assert data.count(b"\x01\x0f\x00\x02") == 1
    (tmp_path / "odd.jpg").write_bytes(data.replace(b"\x01\x0f\x00\x02", b"\x01\x1a\x00\x02"))
    with Image.open(tmp_path / "clean.jpg") as clean:
        upright = np.asarray(ImageOps.exif_transpose(clean))
    assert torch.equal(
        read_image(tmp_path / "odd.jpg", PREPROCESS), read_image(upright, PREPROCESS)
    )


def test_integers_up_to_255_are_not_read_as_black(tmp_path):
    grey = picture().convert("L")
    grey.convert("I").save(tmp_path / "a.tif")
    assert torch.equal(read_image(tmp_path / "a.tif", PREPROCESS), read_image(grey, PREPROCESS))


def test_a_link_to_a_parent_folder_repeats_no_image(tmp_path):
    (tmp_path / "in").mkdir()
    picture().save(tmp_path / "in" / "a.png")
    (tmp_path / "in" / "up").symlink_to(tmp_path)
    assert list_images(tmp_path) == list_images(tmp_path / "in") == [tmp_path / "in" / "a.png"]


def test_reading_ahead_stops_with_its_caller(monkeypatch):
    read = []

    def slowly(item, preprocess):
        read.append(item)
        time.sleep(0.05 * (item >= 50))
        return 0

    monkeypatch.setattr("fastflow.inputs.images.read_image", slowly)
    batches = read_batches(range(100), PREPROCESS, 50)
    next(batches)
    batches.close()
    assert 50 <= len(read) < 90
