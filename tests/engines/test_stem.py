"""The Triton kernel for a ResNet's stem."""

import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import fastflow
from fastflow.engines.cudnn.stem import Entrance, Stem
from tests.models import PREPROCESS
from tests.triton_builds import shared_memory, without_the_interpreter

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
    raw = torch.randint(256, (shape[0], layer[0], *shape[1:]), dtype=torch.uint8, device=DEVICE)
    normalised = preprocess.normalise(raw)
    exact = functional.max_pool2d(conv.double()(normalised.double()).relu(), 3, 2, 1)
    for given in (raw, normalised):
        torch.testing.assert_close(stem(given).double(), exact, atol=4e-3, rtol=0)


def stem_bytes(architecture, side):
    from fastflow.kernels.stem import stem

    launcher = stem_for(3, 64, 7, 2, 3, torch.device("cpu"))[0]
    constants = launcher.options(torch.empty(1, 3, side, side, dtype=torch.uint8))
    types = ["*u8", "*fp32", "*fp16", "*fp32", "*fp16", "i32"]
    return shared_memory(stem, types, constants, architecture)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux")
def test_the_stem_compiles_and_fits_in_shared_memory(request):
    code = f"from {__name__} import *\nprint(stem_bytes(90, 224))"
    output = without_the_interpreter(code, request)
    assert 0 < int(output) <= 99 * 1024  # the least that a supported GPU has
