"""Checks the cuDNN engine against eager torch, and its stem against the engine without it."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastflow.common.qualification import Check
from fastflow.common.qualification.trials import Trial
from fastflow.engines.base import Shape, probes
from fastflow.engines.cudnn import CudnnEngine
from fastflow.engines.torch import TorchEngine
from fastflow.inputs.preprocess import Preprocess
from fastflow.model.model import Model

_SOURCES = ("fastflow.engines", "fastflow.engines.cudnn", "fastflow.common.cuda_graphs")
ENGINE = Check("engine cudnn", f"{__name__}:engine_trials", _SOURCES)
STEM = Check(
    "the Triton stem", f"{__name__}:stem_trials", (*_SOURCES, "fastflow.kernels", "triton")
)

SIDE = 224
FULL, RAGGED = 64, 19  # images: enough to fill a card, and a batch that the engine pads
ODD_SIZES = ((45, 61), (9, 300))  # no multiple of a tile, and several tiles across
TOLERANCE = 1e-2
PREPROCESS = Preprocess(SIDE, (0.5, 0.45, 0.4), (0.2, 0.25, 0.3))


def engine_trials(device: torch.device) -> Iterator[Trial]:
    model, shape = _resnet(device), (3, SIDE, SIDE)
    eager = TorchEngine(model, half=True)
    engine = CudnnEngine(model, shape, True, False)
    yield _trial("half", model, engine, _pixels(model, 1, shape), eager)
    yield _trial("half", model, engine, _pixels(model, FULL, shape), eager)
    yield _trial("half, from floats", model, engine, model.prepare(_pixels(model, RAGGED, shape)))
    engine = CudnnEngine(model, shape, False, False)
    yield _trial("float32", model, engine, _pixels(model, RAGGED, shape))


def stem_trials(device: torch.device) -> Iterator[Trial]:
    model, shape = _resnet(device), (3, SIDE, SIDE)
    engine = CudnnEngine(model, shape, True, True)
    # The network's last pool would average a wrong pixel away, so the stem is also seen alone.
    net: Any = copy.deepcopy(model.classifier)
    exact = nn.Sequential(net.conv1, net.bn1, net.act1, net.maxpool).double()
    stem: Any = engine.module.entrance
    batches = [_pixels(model, count, shape) for count in (1, FULL)]
    batches += [_pixels(model, 3, (3, *size)) for size in ODD_SIZES]
    for pixels in (*batches, PREPROCESS.normalise(batches[-2])):
        right = torch.cat([exact(part) for part in _exact_parts(pixels)])
        job = f"{_name(pixels)}, the stem alone{', from floats' * pixels.is_floating_point()}"
        yield Trial(job, partial(lambda given: [stem(given)], pixels), [right], TOLERANCE)
    yield _trial("half", model, engine, batches[1], CudnnEngine(model, shape, True, False))


def _resnet(device: torch.device) -> Model:
    """A ResNet-18 whose norms all do something, and keep its activations near 1."""
    import timm

    net = timm.create_model("resnet18", num_classes=10).requires_grad_(False).eval()
    norms: dict[str, Any] = {k: m for k, m in net.named_modules() if isinstance(m, nn.BatchNorm2d)}
    for name, norm in norms.items():
        norm.running_mean.normal_(0, 0.1)
        norm.running_var.uniform_(0.7, 1.3).mul_(0.1 if name == "bn1" else 1)
        norm.weight.uniform_(0.7, 1.1)
        norm.bias.normal_(0, 0.1)
    return Model(net, list(range(10)), preprocess=PREPROCESS).to(device)


def _pixels(model: Model, count: int, shape: Shape) -> Tensor:
    """Images that differ as wholes, and from each pixel to the next."""
    grain = torch.randint(128, (count, *shape), dtype=torch.uint8)
    dimming = (1 + torch.arange(count) % 3).to(torch.uint8).view(-1, 1, 1, 1)
    return ((probes(model, shape, count) // 2 + grain) // dimming).to(model.device)


def _exact_parts(pixels: Tensor) -> Iterator[Tensor]:
    """Normalised, in float64, and a few at a time to leave the card's memory to the user's job."""
    for part in pixels.split(8):
        yield (part if part.is_floating_point() else PREPROCESS.normalise(part)).double()


def _name(pixels: Tensor) -> str:
    return "{} × {} × {} px".format(len(pixels), *pixels.shape[2:])


def _trial(
    label: str,
    model: Model,
    engine: CudnnEngine,
    pixels: Tensor,
    replaced: Callable[[Tensor], object] | None = None,
) -> Trial:
    net: Any = copy.deepcopy(model.require_classifier()).double()
    parts = [net.global_pool(net.forward_features(part)) for part in _exact_parts(pixels)]
    features = torch.cat(parts)
    return Trial(
        f"{_name(pixels)}, ResNet-18, {label}",
        partial(engine, pixels),
        (features, net.fc(features)),
        TOLERANCE,
        partial(replaced, pixels) if replaced else None,
    )
