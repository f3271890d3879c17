"""The float64 reference against the unfolded head and the algorithms, written out plainly."""

import math

import pytest
import torch

import fastflow
from tests.heads import random_inputs, random_model


def velocity(model, x, t, features, logits):
    head, classes = model.head, model.space.width
    prior = torch.softmax(logits / head.temperature, dim=1)
    net = head(x, torch.full((len(x), 1), t, dtype=x.dtype), features, prior)
    if not model.method.anchored:
        return net, None
    prototypes = (
        (torch.eye(classes, dtype=x.dtype) - 1 / classes) * classes / math.sqrt(classes - 1)
    )
    variance = (1 - t) ** 2 + 0.05**2
    posterior = torch.softmax(prior.log() + t * (x @ prototypes.T) / variance + net, dim=1)
    denoised = posterior @ prototypes
    return denoised - (1 - t) * (x - t * denoised) / variance, posterior


@pytest.mark.parametrize("anchored", [True, False])
@pytest.mark.parametrize("solver, steps", [("single", 1), ("euler", 5), ("heun", 18)])
@torch.no_grad()
def test_reference_follows_the_algorithms(anchored, solver, steps):
    model = random_model((3,), 20, anchored=anchored).double()
    features, logits = (tensor.double() for tensor in random_inputs(model, 1))
    noise = torch.randn(7, 3, dtype=torch.float64)
    inputs = features.expand(7, -1), logits.expand(7, -1)
    x, h = noise, 1 / steps
    for i in range(steps):
        d, _ = velocity(model, x, i * h, *inputs)
        if solver == "heun":
            d = (d + velocity(model, x + h * d, (i + 1) * h, *inputs)[0]) / 2
        x = x + h * d

    result = fastflow.sample_features(
        model, features, logits, n=7, solver=solver, steps=steps, noise=noise
    )
    assert (result.backend, result.precision) == ("torch", "float64")
    assert result.nfe == steps * (2 if solver == "heun" else 1)
    torch.testing.assert_close(result.draws[0], x, rtol=0, atol=1e-9)
    if anchored:
        expected = velocity(model, noise, 0.0, *inputs)[1].mean(dim=0)
    else:
        expected = ((x - x.mean(dim=1, keepdim=True)).mean(dim=0) * 2**0.5 / 3 + 1 / 3).clamp(min=0)
    torch.testing.assert_close(result.probs[0], expected / expected.sum(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("classes", [2, 9, 1000])
def test_prototypes_have_zero_mean_and_unit_variance(classes):
    space = fastflow.Model.from_features(4, list(range(classes))).space
    corners = torch.eye(classes, dtype=torch.float64)
    variance, mean = torch.var_mean(space.to_state(corners), dim=1, correction=0)
    assert mean.abs().max() < 1e-12 and (variance - 1).abs().max() < 1e-12
    torch.testing.assert_close(space.to_probs(space.to_state(corners)), corners)


def test_the_head_has_the_published_size():
    head = fastflow.Model.from_features(512, ["a", "b"]).head
    assert round(sum(p.numel() for p in head.parameters()) / 1e6, 2) == 1.16
