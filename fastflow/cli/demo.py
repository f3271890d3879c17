"""`fastflow demo`: the main job on scikit-learn's handwritten digits, offline."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import fastflow
from fastflow.cli.common import refuse_unused

if TYPE_CHECKING:
    from torch import Tensor, nn

SUMMARY = "train on handwritten digits, sample, and write a report"
SHADES = " .:-=+*#@"
SHOWN = 3
EPOCHS = 60  # by which the CNN has levelled off, so that any gain is the head's


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, help="for the report (default: a new temporary folder)")
    parser.add_argument("--overwrite", action="store_true", help="replace what is at --out")


def run(args: Namespace) -> None:
    import tempfile
    import timeit

    import numpy as np
    import torch
    from sklearn.datasets import load_digits

    from fastflow.audit.pages import check_destination
    from fastflow.engines.runner import encode_images

    if args.out:
        check_destination(args.out, args.overwrite)
    else:
        refuse_unused(args, "without --out", "overwrite")
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images[order] * (255 / 16)).astype(np.uint8), digits.target[order]
    pairs = list(zip(images, labels, strict=True))
    train, val, test = pairs[:1000], pairs[1000:1300], list(images[1300:])

    print(f"Training a small CNN, then its head, on {len(train)} handwritten digits.")
    torch.manual_seed(0)
    preprocess = fastflow.Preprocess(8, mean=[0.3], std=[0.4])
    model = fastflow.Model(_small_cnn(), {"digit": range(10)}, preprocess=preprocess)
    fastflow.fit(
        model,
        train,
        val,
        train_classifier=True,
        classifier_epochs=EPOCHS,
        classifier_lr=1e-2,
        flip=False,
    )
    calibration = fastflow.calibrate(model, val, coverage=0.94, solver="multirate", progress=False)

    truth = torch.from_numpy(labels[1300:])
    result = fastflow.sample(model, test)
    right = result.labels == truth
    print(f"\nOf {len(test)} test digits, {right.float().mean():.1%} are right.")
    print(
        f"Confidence above {calibration.thresholds[0]:.2f} accepts "
        f"{result.accepted.float().mean():.1%} "
        f"of them, and {right[result.accepted].float().mean():.1%} of those are right."
    )
    print("The most doubtful digits, and where their 100 draws landed:\n")
    doubtful = result.confidence.argsort()[:SHOWN].tolist()
    for row in range(8):
        cells = ("".join(2 * SHADES[pixel // 29] for pixel in test[i][row]) for i in doubtful)
        print("".join(f"  {cell:<24}" for cell in cells).rstrip())
    print("".join(f"  {f'written as {truth[i]}':<24}" for i in doubtful).rstrip())
    print("".join(f"  {_top_votes(result.votes[i]):<24}" for i in doubtful).rstrip())

    unet = "with its UNet" if result.unet else "whose UNet has nothing to add and is skipped"
    print(f"\nThe head alone, {unet}.\n{len(test)} digits with 100 draws each, in a single step:")
    features, logits = map(torch.cat, zip(*encode_images(model, test), strict=True))
    for backend in dict.fromkeys([result.backend, "torch"]):
        call = partial(
            fastflow.sample_features, model, features, logits, solver="single", backend=backend
        )
        seconds = min(timeit.repeat(call, number=1, repeat=3))
        rate = 100 * len(test) / seconds
        print(f"  backend {backend:<6}{1000 * seconds:>7.1f} ms{rate:>12,.0f} draws a second")

    ink = images[1300:].sum(axis=(1, 2))
    weight = np.array(["light", "medium", "heavy"])[
        np.quantile(ink, [1 / 3, 2 / 3]).searchsorted(ink)
    ]
    data = {"the test digits": pairs[1300:]}
    report = fastflow.evaluate(
        model, data, groups={"ink": [f"{w} ink" for w in weight]}, progress=False
    )
    folder = args.out or Path(tempfile.mkdtemp(prefix="fastflow-demo-"))
    report.save(folder, overwrite=args.overwrite)
    print(f"\n{report}\n\nThe full report is {folder / 'report.html'}")


def _top_votes(votes: "Tensor") -> str:
    shares, digits = votes.topk(3)
    return "  ".join(f"{d}: {share:.0%}" for share, d in zip(shares, digits, strict=True) if share)


def _small_cnn() -> "nn.Module":
    from torch import nn

    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*stage(1, 16), *stage(16, 32), nn.Flatten(), nn.Linear(128, 10))
