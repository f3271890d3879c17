"""Heads with non-zero weights, for tests and benchmarks. A new head outputs 0 and hides any bug."""

import torch
from torch import nn

import fastflow


def randomise(model: fastflow.Model, seed: int = 0) -> fastflow.Model:
    """Give every weight a value, and BatchNorm the statistics of the head's own activations."""
    head, generator = model.head, torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(*shape, generator=generator)

    with torch.no_grad():
        for layer in (head.feature_gates, head.time_gates, head.out):
            layer.weight.copy_(normal(*layer.weight.shape) * 0.5 / layer.in_features**0.5)
            layer.bias.copy_(0.1 * normal(layer.out_features))
        for norm in (head.feature_norm, *(block.norm for block in head.blocks)):
            norm.weight.copy_(1 + 0.1 * normal(*norm.weight.shape))
            norm.bias.copy_(0.1 * normal(*norm.bias.shape))
        head.temperature.copy_(1.3 + 0.1 * torch.arange(len(head.temperature)))

        rows, space = 256, model.space
        level = model.method.training_levels(torch.rand(rows, 1, generator=generator))
        prior = space.softmax(2 * normal(rows, space.width))
        x, _ = model.method.corrupt(space.to_state(prior), level, normal(2, rows, space.width))
        norms = [module for module in head.modules() if isinstance(module, nn.BatchNorm1d)]
        for norm in norms:
            norm.momentum = 1.0
        head.train()(x, level, normal(rows, head.feature_width), prior)
        for norm in norms:
            norm.momentum = 0.1
    head.eval()
    return model


def random_model(sizes=(2,), features=512, **options) -> fastflow.Model:
    classes = {f"attribute{i}": list(range(size)) for i, size in enumerate(sizes)}
    return randomise(fastflow.Model.from_features(features, classes, **options))


def random_inputs(model: fastflow.Model, images: int, seed: int = 0):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(images, model.head.feature_width, generator=generator).relu()
    logits = 2 * torch.randn(images, model.space.width, generator=generator)
    return features.to(model.device), logits.to(model.device)
