"""What the reader costs: `python -m bench.reader time`, and `python -m bench.reader memory`."""

import argparse
import copy
import re
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn

import fastflow
from bench.measure import timed
from tests.heads import add_reader

# Backbone, side, classes.
CASES = [
    ("resnet18", 112, 2),
    ("resnet18", 224, 2),
    ("resnet18", 224, 1000),
    ("resnet50", 224, 2),
    ("vit_small_patch16_224", 224, 2),
    ("convnext_tiny", 224, 2),
    ("mobilenetv3_large_100", 224, 2),
]
SECONDS = 2.5  # of calls in each cell


def ratio(models: list[fastflow.Model], images: torch.Tensor, **options) -> float:
    """The second's time over the first's. They take turns, and neither runs a UNet."""
    runs = [partial(fastflow.sample, model, **options) for model in models]
    pairs, end = [], time.perf_counter() + SECONDS
    while len(pairs) < 7 or time.perf_counter() < end:
        pairs.append([timed(run, [images], models[0].device) for run in runs])
    return statistics.median(second / first for first, second in pairs[2:])


def times(device: str, only: str) -> None:
    """With every tap that `fit` would cache, of which it mostly keeps fewer."""
    print("| Backbone | Size | Classes | Inputs | 1 image | 16 images | 1 image, eager |")
    print("| --- " * 7 + "|")
    for name, size, classes in (case for case in CASES if only in case[0]):
        plain = fastflow.create_model(name, range(classes), pretrained=False, size=size)
        models = [plain.eval().to(device), add_reader(copy.deepcopy(plain))]
        pixels = torch.randint(256, (16, 3, size, size), dtype=torch.uint8)
        eager = ratio(models, pixels[:1], backend="torch")
        for model in models:
            fastflow.optimize(model)
        found = [ratio(models, pixels[:1]), ratio(models, pixels), eager]
        cells = " | ".join(f"{own - 1:+.1%}" for own in found)
        width = models[1].head.input_width
        print(f"| {name} | {size} | {classes:,} | {width:,} | {cells} |", flush=True)


class Patterns(torch.utils.data.Dataset):
    """Each class is a pattern under noise."""

    def __init__(self, first: int, count: int, classes: int) -> None:
        self.first, self.count = first, count
        self.means = torch.randn(classes, 3, 8, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int):
        label = range(self.count)[index] % len(self.means)
        noise = torch.randn(
            3, 8, 8, generator=torch.Generator().manual_seed(1 + self.first + index)
        )
        return self.means[label] + 1.5 * noise, label


def memory(images: int, classes: int) -> None:
    """A probe, a reader and a UNet, on a quick network with the widths of ResNet-18's stages."""
    torch.manual_seed(0)
    geometry = [(3, 64, 1, 1), (64, 128, 1, 1), (128, 256, 2, 2), (256, 512, 2, 2)]
    stages = [nn.Sequential(nn.Conv2d(*sizes), nn.ReLU()) for sizes in geometry]
    net = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes))
    model, start = fastflow.Model(net, range(classes), input_shape=(3, 8, 8)), time.perf_counter()
    train, val = Patterns(0, images, classes), Patterns(images, images // 10, classes)
    with tempfile.TemporaryDirectory() as folder:
        report = fastflow.fit(model, train, val, linear_probe=True, checkpoint_dir=folder)
    scores = fastflow.evaluate(model, val, resamples=2).summary.set_index("system").accuracy
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    print(f"{peak / 1e9:.2f} GB, {time.perf_counter() - start:.0f} s. The reader: {report.reader}.")
    print(f"Accuracy: {scores['classifier']:.1%} for the probe, {scores['head']:.1%} for the head")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.reader", description=__doc__)
    parser.add_argument("what", choices=["time", "memory"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", help="the backbones whose names hold this")
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--classes", type=int, default=1000)
    args = parser.parse_args()
    if args.what == "time":
        times(args.device, args.only)
    else:
        memory(args.images, args.classes)
