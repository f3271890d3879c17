"""Weighs a regression's logits against the classifier's, on the validation set.

A classifier is too sure of the images that it was trained on, so they cannot say how far to trust
it. Two numbers for each attribute are few enough to leave to `val`.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from fastflow.head.network import LOWEST_LOG_PRIOR
from fastflow.head.space import Space
from fastflow.training.evidence import smoothing_for

LEAST_GAIN = 1e-3  # above zero, so that a logit of −inf stays one


class Stack(NamedTuple):
    """The best logits are gain·log_prior + scale·the regression's, with one of each a column."""

    gain: Tensor
    scale: Tensor
    losses: Tensor  # [images, attributes]
    loss: float  # their sum, averaged over the images


class Stacker:
    def __init__(self, space: Space, log_prior: Tensor, labels: Tensor, shares: Tensor) -> None:
        self.space, self.shares = space, (shares / shares.sum()).to(log_prior)
        possible = log_prior > LOWEST_LOG_PRIOR
        self.log_prior, self.barred = (
            log_prior.where(possible, 0),
            possible.logical_not().float() * LOWEST_LOG_PRIOR,
        )
        # An image whose class the classifier rules out can be helped by no one.
        truth = space.one_hot(labels.to(log_prior.device)) * possible
        self.counts = space.per_column(self.by_attribute(truth))
        uniform = space.map(lambda own: own / own.sum(dim=1, keepdim=True), possible.float())
        smoothing = space.per_column(smoothing_for((labels >= 0).sum(dim=0))).to(log_prior)
        self.target = truth.float().lerp(uniform * self.counts, smoothing)

    def __call__(self, logits: Tensor | None) -> Stack:
        """With no logits, it only finds the classifier's temperature."""
        space, prior = self.space, self.log_prior
        own = torch.zeros_like(prior) if logits is None else space.log_softmax(logits)
        # A strong penalty makes logits tiny, and the search is quickest with both on one scale.
        own = space.map(lambda part: part - part.mean(dim=1, keepdim=True), own)
        unit = space.map(lambda part: part.square().mean().sqrt().expand(1, part.shape[1]), own)[0]
        unit = 1 / unit.clamp(min=1e-6)
        both = torch.stack([prior, own * unit])

        def measure(numbers: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
            weights = space.per_column(torch.from_numpy(numbers).view(2, -1).to(prior))
            log_probs = space.log_softmax((weights[:, None] * both).sum(dim=0) + self.barred)
            return weights, log_probs, -self.by_attribute(log_probs * self.target)

        # A standard normal prior around the classifier alone, for where there are few images.
        count, prior_weight = len(space.sizes), self.shares.square().sum().item()
        alone = np.repeat([1.0, 0.0], count)

        def objective(numbers: np.ndarray) -> tuple[float, np.ndarray]:
            _, log_probs, losses = measure(numbers)
            error = (log_probs.clamp(min=-40).exp() * self.counts - self.target) * both
            slopes = self.by_attribute(self.shares @ error)
            away = numbers - alone
            loss = self.mean(losses) + prior_weight * (away @ away) / 2
            return loss, slopes.flatten().double().numpy(force=True) + prior_weight * away

        bounds = [(LEAST_GAIN, None)] * count + [(0, None)] * count
        start = alone if logits is None else np.full_like(alone, 0.5)
        found = minimize(objective, start, jac=True, method="SLSQP", bounds=bounds, tol=1e-6)
        (gain, scale), _, losses = measure(found.x)
        return Stack(gain, scale * unit, losses.cpu(), self.mean(losses))

    def mean(self, losses: Tensor) -> float:
        return (self.shares.double() @ losses.double()).sum().item()

    def by_attribute(self, values: Tensor) -> Tensor:
        return self.space.map(lambda part: part.sum(dim=1, keepdim=True), values)
