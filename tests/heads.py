"""Heads with non-zero weights, for tests and benchmarks. A new head outputs 0 and hides any bug."""

import torch

import fastflow
from fastflow.backends import qualify


def randomise(model: fastflow.Model, seed: int = 0) -> fastflow.Model:
    qualify.randomise(model.head, seed)
    return model


def random_model(sizes=(2,), features=512, **options) -> fastflow.Model:
    classes = {f"attribute{i}": list(range(size)) for i, size in enumerate(sizes)}
    return randomise(fastflow.Model.from_features(features, classes, **options))


def random_inputs(model: fastflow.Model, images: int, seed: int = 0):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(images, model.head.feature_width, generator=generator).relu()
    logits = 2 * torch.randn(images, model.space.width, generator=generator)
    return features.to(model.device), logits.to(model.device)
