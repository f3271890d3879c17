"""The target cases alone, under pytest-benchmark: `pytest bench`. Each group is one case."""

from functools import partial

import pytest
import torch

from bench.cells import Case, Cell
from bench.measure import timed
from fastflow import optimize, sample_features
from tests.heads import random_inputs, random_model

CPU = ["fastflow cpu half", "fastflow cpu float32", "ONNX Runtime"]
GPU = ["fastflow cuda half", "fastflow triton half", "torch.compile"]
CASES = [("cpu", images, 1, name) for images in (1, 32) for name in CPU]
CASES += [("cuda", 1024, 36, name) for name in GPU]


@pytest.mark.benchmark(warmup=True, warmup_iterations=100, disable_gc=True)
@pytest.mark.parametrize("device, images, nfe, name", CASES)
@torch.no_grad()
def test_head(benchmark, device, images, nfe, name):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    case = Case(Cell(images, nfe=nfe), device)
    contenders = case.backends() | case.peers()
    if name not in contenders:
        pytest.skip("this backend cannot run here")
    run = contenders[name]()
    exact = case.ours("torch", "float64", False)(*case.inputs)[1]
    assert (torch.as_tensor(run(*case.inputs)[1]) - exact).abs().max() < 0.005
    benchmark.group = f"{device}, {images} images, {nfe} evaluations"
    benchmark(timed, run, case.inputs, case.device)


HEADS = {name: {"method": name} for name in ("ccfm", "vp", "ve", "edm")}
HEADS["ccfm, 13 attributes"] = {"sizes": (2,) * 13}


@pytest.mark.benchmark(group="8 images, 36 evaluations, by method")
@pytest.mark.parametrize("name", HEADS)
def test_methods(benchmark, name):
    model = random_model(**HEADS[name]).to("cuda" if torch.cuda.is_available() else "cpu")
    optimize(model)
    run = partial(sample_features, model, solver="euler", steps=36)
    inputs = random_inputs(model, 8)
    result = run(*inputs)
    assert result.nfe == 36 and result.unet
    benchmark(timed, run, inputs, model.device)
