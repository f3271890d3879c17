"""OpenCV's channel order."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import fastflow
from fastflow import from_bgr
from fastflow.inputs.images import as_items, read_batch
from tests.inputs.test_images import picture
from tests.inputs.test_sources import DATA
from tests.models import PREPROCESS, tiny_model

RGB = np.asarray(picture())
BGR = RGB[..., ::-1].copy()


def test_arrays_are_swapped_and_nothing_else(tmp_path):
    (path := tmp_path / "a.png").write_bytes(DATA)
    chw, bgra = torch.tensor(BGR).permute(2, 0, 1), np.dstack([BGR, np.full_like(BGR[..., 0], 255)])
    mixed = [BGR, path, str(path), DATA, picture(), {"bytes": DATA}]
    expected = read_batch([RGB], PREPROCESS)
    for images in (BGR, BGR[None], bgra, chw, chw[None], chw.numpy(), mixed, iter(mixed), tmp_path):
        pixels = read_batch(as_items(from_bgr(images)), PREPROCESS)
        assert len(pixels) and (pixels == expected).all()
    assert np.array_equal(BGR, RGB[..., ::-1])
    for grey in (BGR[..., 0], BGR[..., :1]):
        assert np.array_equal(from_bgr(grey), grey)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, image: fastflow.sample(model, image).probs,
        lambda model, image: fastflow.trajectories(model, image, 2, steps=2).states,
        lambda model, image: model(image),
    ],
)
def test_every_call_takes_them(call):
    model = tiny_model().eval()
    assert torch.equal(call(model, from_bgr(BGR)), call(model, RGB))


def test_labelled_data():
    model, labels = tiny_model(), torch.arange(8) % 2
    images = torch.stack([torch.tensor(RGB // (i + 1)) for i in range(8)])

    def thresholds(data):
        fastflow.calibrate(model, data, coverage=0.5, progress=False)
        return model.calibration.thresholds

    opencv = TensorDataset(images.flip(3), labels)
    expected = thresholds(TensorDataset(images, labels))
    assert thresholds(opencv) != expected
    for data in (from_bgr(opencv), from_bgr(list(opencv)), DataLoader(from_bgr(opencv), 8)):
        assert thresholds(data) == expected


@pytest.mark.parametrize("images", [BGR / 255, DataLoader([(BGR, 0)]), {"image": BGR}])
def test_what_cannot_be_swapped_is_refused(images):
    with pytest.raises((TypeError, ValueError), match="from_bgr"):
        from_bgr(images)
