"""The losses of the head and of the classifier, one for each row."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastflow.head.network import LOWEST_LOG_PRIOR, Head
from fastflow.head.space import Space

HARDEST = 0.2  # the share of a batch that `focus` favours


class Corruption(NamedTuple):
    """The random numbers that turn labels into points on their paths."""

    quantiles: Tensor  # [rows, 1], uniform
    noise: Tensor  # [rows, 2, state], normal
    exponentials: Tensor  # [rows, state]: they impute a missing label, by the Gumbel-max trick

    @classmethod
    def draw(cls, rows: int, space: Space) -> "Corruption":
        noise, exponentials = torch.randn(rows, 2, space.width), torch.empty(rows, space.width)
        return cls(torch.rand(rows, 1), noise, exponentials.exponential_())


def head_loss(
    head: Head, features: Tensor, logits: Tensor, labels: Tensor, corruption: Corruption
) -> Tensor:
    """The cross-entropy of z if the head is anchored, and else the squared error of net."""
    output, target = head_output(head, features, logits, labels, corruption)
    if head.method.anchored:
        return cross_entropy(head.space, output, labels)
    known = head.space.per_column(labels.to(output.device) >= 0)
    return ((output - target).square() * known).mean(dim=1)


def head_output(
    head: Head, features: Tensor, logits: Tensor, labels: Tensor, corruption: Corruption
) -> tuple[Tensor, Tensor]:
    """z if the head is anchored and else net, at a point on each path, and net's target there."""
    space, method = head.space, head.method
    features, logits, quantiles, noise, exponentials = (
        tensor.to(head.temperature) for tensor in (features, logits, *corruption)
    )
    labels = labels.to(features.device)
    log_prior = head.log_prior(logits).clamp(min=LOWEST_LOG_PRIOR)
    # An attribute with no label adds no loss, but the head still needs a likely state there.
    guesses = space.map(lambda z: z.argmax(dim=1, keepdim=True), log_prior - exponentials.log())
    prototype = space.to_state(space.one_hot(torch.where(labels < 0, guesses, labels)).to(noise))
    level = method.training_levels(quantiles)
    x, target = method.corrupt(prototype, level, noise.transpose(0, 1))
    net = head(x, level, features, log_prior.exp())
    if not method.anchored:
        return net, target
    return log_prior + method.evidence(level) * space.spread(x) + net, target


def cross_entropy(space: Space, logits: Tensor, labels: Tensor, smoothing: float = 0) -> Tensor:
    truth = space.one_hot(labels.to(logits.device)).to(logits.dtype)
    if smoothing:
        truth = space.map(lambda part: part.lerp(part.mean(dim=1, keepdim=True), smoothing), truth)
    return -(space.log_softmax(logits) * truth).sum(dim=1) / len(space.sizes)


def focused_mean(losses: Tensor, focus: float) -> Tensor:
    """The mean, moved towards that of the hardest rows.

    That second mean bounds the loss of any group that makes up as large a share of the batch,
    without being told who is in it.
    """
    if not focus:
        return losses.mean()
    return losses.mean().lerp(
        losses.topk(max(1, round(HARDEST * len(losses)))).values.mean(), focus
    )
