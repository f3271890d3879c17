"""The Triton kernel for a ResNet's stem."""

import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import fastflow
from fastflow.engines.cudnn.stem import Entrance, Stem, tiles_for
from tests.models import PREPROCESS
from tests.triton_builds import Cramped, Loader, without_the_interpreter

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def stem_for(colours, outputs, size, stride, padding, device=DEVICE):
    preprocess = fastflow.Preprocess(8, PREPROCESS.mean[:colours], PREPROCESS.std[:colours])
    conv = (
        nn.Conv2d(colours, outputs, size, stride, padding).to(device).half().requires_grad_(False)
    )
    own = {"weight": conv.weight, "bias": conv.bias, "stride": [stride], "padding": [padding]}
    return Stem(Entrance(preprocess, torch.float16, device), own), conv, preprocess


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ((3, 64, 7, 2, 3), (2, 18, 28)),
        ((3, 24, 3, 2, 1), (1, 11, 13)),
        ((1, 8, 5, 1, 2), (1, 5, 260)),  # several tiles across
        ((3, 16, 4, 4, 0), (1, 17, 9)),
        ((3, 16, 7, 2, 0), (3, 7, 7)),
    ],
)
@pytest.mark.parametrize("tiles", [1, 264])
def test_the_stem_kernel_matches_torch(layer, shape, tiles, monkeypatch):
    monkeypatch.setattr("fastflow.engines.cudnn.stem.TILES", tiles)
    stem, conv, preprocess = stem_for(*layer)
    if tiles == 1:
        stem.tiles = tiles_for(8, stem.padded)
    raw = torch.randint(256, (shape[0], layer[0], *shape[1:]), dtype=torch.uint8, device=DEVICE)
    normalised = preprocess.normalise(raw)
    exact = functional.max_pool2d(conv.double()(normalised.double()).relu(), 3, 2, 1)
    for given in (raw, normalised):
        torch.testing.assert_close(stem(given).double(), exact, atol=4e-3, rtol=0)


def spilled(architecture, outputs):
    from fastflow.kernels import stem as kernel

    launcher = stem_for(3, outputs, 7, 2, 3, torch.device("cpu"))[0]
    launcher.tiles = tiles_for(architecture // 10, launcher.padded)
    with mock.patch.object(kernel, "stem", Loader(kernel.stem, architecture)) as loader:
        launcher(torch.zeros(1, 3, 224, 224, dtype=torch.uint8))
    return loader.spilled


# The bytes that a thread may spill, by architecture and outputs.
SPILLS = {(80, 64): 0, (86, 128): 0, (90, 64): 128, (90, 128): 100, (100, 64): 350, (120, 64): 16}


@pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux")
def test_every_gpu_gets_a_tile_that_fits_and_spills_little(request):
    found = without_the_interpreter(spilled, SPILLS, request)
    assert {case: size for case, size in found.items() if size > SPILLS[case]} == {}


def test_a_tile_that_does_not_fit_gives_way_to_a_smaller_one(monkeypatch):
    from fastflow.kernels import stem as kernel

    stem = stem_for(3, 16, 3, 1, 1)[0]
    stem.tiles = tiles_for(10, stem.padded)
    raw = torch.randint(256, (1, 3, 3, 100), dtype=torch.uint8, device=DEVICE)
    expected, cramped = stem(raw), Cramped(kernel.stem, "span", 32)
    monkeypatch.setattr(kernel, "stem", cramped)
    for _ in range(2):
        torch.testing.assert_close(stem(raw), expected)
    assert cramped.tried == [128, 64, 32, 32]
