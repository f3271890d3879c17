"""Heads with non-zero weights, for tests and benchmarks. A new head outputs 0 and hides any bug."""

import torch

import fastflow
from fastflow.backends import qualify
from fastflow.head.reader import Reader
from fastflow.inference.encoded import taps_of
from fastflow.training.budget import affordable
from fastflow.training.settings import Settings


def randomise(model: fastflow.Model, seed: int = 0) -> fastflow.Model:
    qualify.randomise(model.head, seed)
    return model


def add_reader(model: fastflow.Model) -> fastflow.Model:
    """A linear one, on every tap that `fit` would cache."""
    taps, _ = affordable(model, taps_of(model, None), 1000, 1000, Settings())
    reader = Reader(model.head.feature_width, taps, model.space.width)
    generator = torch.Generator().manual_seed(0)
    reader.weights[0].data.normal_(std=reader.width**-0.5, generator=generator)
    reader.scale.fill_(1)
    model.head.reader = reader.to(model.device)
    return model


def random_model(sizes=(2,), features=512, **options) -> fastflow.Model:
    classes = {f"attribute{i}": list(range(size)) for i, size in enumerate(sizes)}
    return randomise(fastflow.Model.from_features(features, classes, **options))


def random_inputs(model: fastflow.Model, images: int, seed: int = 0):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(images, model.head.input_width, generator=generator).relu()
    logits = 2 * torch.randn(images, model.space.width, generator=generator)
    return features.to(model.device), logits.to(model.device)
