"""The head's loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastflow.head import Head
from fastflow.space import Space

# A classifier that rules the true class out would make the loss infinite.
LOWEST_LOG_PRIOR = -1e4


class Corruption(NamedTuple):
    """The random numbers that turn labels into points on their paths."""

    quantiles: Tensor  # [rows, 1], uniform
    noise: Tensor  # [rows, 2, state], normal

    @classmethod
    def draw(cls, rows: int, space: Space, generator: torch.Generator) -> "Corruption":
        quantiles = torch.rand(rows, 1, generator=generator)
        return cls(quantiles, torch.randn(rows, 2, space.width, generator=generator))


def head_loss(
    head: Head, features: Tensor, logits: Tensor, labels: Tensor, corruption: Corruption
) -> Tensor:
    """Each row's loss: the cross-entropy of z if anchored, else the squared error of net."""
    space, method = head.space, head.method
    features, logits, quantiles, noise = (
        tensor.to(head.temperature) for tensor in (features, logits, *corruption)
    )
    labels = labels.to(features.device)
    log_prior = head.log_prior(logits).clamp(min=LOWEST_LOG_PRIOR)
    truth = space.one_hot(labels).to(log_prior.dtype)
    level = method.training_levels(quantiles)
    x, target = method.corrupt(space.to_state(truth), level, noise.transpose(0, 1))
    net = head(x, level, features, log_prior.exp())
    if not method.anchored:
        return (net - target).square().mean(dim=1)
    z = log_prior + method.evidence(level) * space.spread(x) + net
    return -(space.log_softmax(z) * truth).sum(dim=1) / len(space.sizes)
