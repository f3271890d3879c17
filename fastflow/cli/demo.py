"""`fastflow demo`: the main job on scikit-learn's handwritten digits, offline."""

import timeit
from argparse import Namespace
from functools import partial

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

from fastflow.cli.common import print_comparison
from fastflow.inputs.datasets import LabelledImages
from fastflow.inputs.preprocess import Preprocess
from fastflow.model import Model
from fastflow.sampling import sample, sample_features
from fastflow.training.features import Encoded
from fastflow.training.fit import fit, train_classifier
from fastflow.training.settings import Settings

SHADES = " .:-=+*#@"
SHOWN = 3


def run(args: Namespace) -> None:
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images[order] * (255 / 16)).astype(np.uint8), digits.target[order]
    pairs = list(zip(images, labels, strict=True))
    train, val, test = pairs[:1000], pairs[1000:1300], list(images[1300:])

    print(f"Training a small CNN, then its head, on {len(train)} handwritten digits.")
    torch.manual_seed(0)
    model = Model(_small_cnn(), range(10), preprocess=Preprocess(8, mean=[0.3], std=[0.4]))
    sets = [LabelledImages(data, model.attributes) for data in (train, val)]
    train_classifier(model, sets[0], sets[1], Settings(epochs=6, classifier_lr=1e-2, flip=False))
    fit(model, train, val)

    print()
    features, logits = map(torch.cat, zip(*model.encode_images(test), strict=True))
    truth = torch.from_numpy(labels[1300:])
    print_comparison(model, Encoded(features[None], logits[None], truth[:, None]), "test digits")

    result = sample(model, test, n=100, solver="heun")
    surest = result.confidence.argsort(descending=True)
    kept = surest[: round(0.9 * len(test))]
    right = (result.labels == truth)[kept].float().mean()
    print(f"\nRejecting the 10% that the head is least sure of leaves {right:.1%} right.")
    print("The most doubtful digits, and where their 100 draws landed:\n")
    doubtful = surest[-SHOWN:].flip(0).tolist()
    for row in range(8):
        cells = ("".join(2 * SHADES[pixel // 29] for pixel in test[i][row]) for i in doubtful)
        print("".join(f"  {cell:<24}" for cell in cells).rstrip())
    print("".join(f"  {f'written as {truth[i]}':<24}" for i in doubtful).rstrip())
    print("".join(f"  {_top_votes(result.votes[i]):<24}" for i in doubtful).rstrip())

    print(f"\nThe head alone, {len(test)} digits with 100 draws each:")
    for backend in dict.fromkeys([result.backend, "torch"]):
        call = partial(sample_features, model, features, logits, n=100, backend=backend)
        seconds = min(timeit.repeat(call, number=1, repeat=3))
        rate = 100 * len(test) / seconds
        print(f"  backend {backend:<6}{1000 * seconds:>7.1f} ms{rate:>12,.0f} draws a second")


def _top_votes(votes: torch.Tensor) -> str:
    shares, digits = votes.topk(3)
    return "  ".join(f"{d}: {share:.0%}" for share, d in zip(shares, digits, strict=True) if share)


def _small_cnn() -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*stage(1, 16), *stage(16, 32), nn.Flatten(), nn.Linear(128, 10))
