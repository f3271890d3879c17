"""Softmax regression with a ridge penalty, for the linear probe and the linear reader."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastflow.common.seeds import seeded
from fastflow.head.space import Space
from fastflow.training.design import Design, spaced

# A network's channels are so correlated that a few directions hold most of their variance. With
# those whitened, L-BFGS needs about ten passes where it would need a hundred.
WHITENED, WHITENING_ROWS = 96, 1536
MAX_PASSES = 40
BIAS_PENALTY = 0.01  # in rows: it keeps the bias of a class that has none finite


class Layers(NamedTuple):
    """For `run_layers`."""

    weights: list[Tensor]
    biases: list[Tensor]


Offset = Callable[[Tensor], Tensor]  # the logits that rows start from


class Ridge:
    """Each `fit` starts from the last one, so penalties are best taken in falling order."""

    def __init__(
        self, space: Space, design: Design, offset: Offset | None = None, tolerance: float = 1e-4
    ) -> None:
        """It stops once a pass lowers the loss by less than `tolerance`."""
        self.space, self.design, self.offset, self.tolerance = space, design, offset, tolerance
        shares = design.data.shares()
        self.shares = shares / shares[design.images(design.rows)].sum()
        self.curvature = len(space.sizes) / space.width  # of the loss, in an average logit
        sample = design.take(spaced(design.rows, WHITENING_ROWS))
        self.weight = sample.new_zeros(space.width, design.width)
        self.bias = sample.new_zeros(space.width)
        with seeded(0, device=design.device):
            _, spread, self.directions = torch.svd_lowrank(sample, min(WHITENED, *sample.shape))
        self.variances = spread.square() / len(sample)

    @torch.no_grad()
    def fit(self, penalty: float) -> Layers:
        """Minimises the attributes' cross-entropies, averaged over rows, + penalty·|weight|²/2."""
        steps = (self.curvature * self.variances + penalty).rsqrt()
        bias_penalty = BIAS_PENALTY / len(self.design.rows)
        bias_step = (self.curvature + bias_penalty) ** -0.5
        moves = [torch.zeros_like(self.weight), torch.zeros_like(self.bias)]

        def whiten(x: Tensor) -> Tensor:
            return x * steps[-1] + (x @ self.directions * (steps - steps[-1])) @ self.directions.T

        def moved() -> tuple[Tensor, Tensor]:
            return self.weight + whiten(moves[0]), self.bias + bias_step * moves[1]

        @torch.no_grad()
        def closure() -> Tensor:
            weight, bias = moved()
            loss, by_weight, by_bias = self._gradient(weight, bias)
            moves[0].grad = whiten(by_weight + penalty * weight)
            moves[1].grad = bias_step * (by_bias + bias_penalty * bias)
            return loss + (penalty * weight.square().sum() + bias_penalty * bias.square().sum()) / 2

        options = {"tolerance_change": self.tolerance, "line_search_fn": "strong_wolfe"}
        torch.optim.LBFGS(moves, max_iter=MAX_PASSES, history_size=8, **options).step(closure)  # type: ignore[arg-type]
        self.weight, self.bias = moved()
        return Layers([self.weight], [self.bias])

    def _gradient(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        space, design = self.space, self.design
        loss, curvature = bias.new_zeros((), dtype=torch.float64), bias.new_zeros(())
        by_weight, by_bias = torch.zeros_like(weight), torch.zeros_like(bias)
        starts = torch.tensor([0, *space.sizes[:-1]], device=bias.device).cumsum(0)
        for rows, x in design:
            images = design.images(rows)
            labels = design.data.labels[images].to(bias.device)
            shares = self.shares[images, None].to(bias.device) * (labels >= 0)
            truth = starts + labels.clamp(min=0)
            logits = torch.addmm(bias, x, weight.T)
            log_probs = space.log_softmax(logits + self.offset(rows) if self.offset else logits)
            loss -= (log_probs.gather(1, truth) * shares).sum()
            probs = log_probs.clamp_(min=-40).exp_()  # a product with denormals is slow
            error = probs * space.per_column(shares)
            curvature += (error * (1 - probs)).sum()
            error.scatter_add_(1, truth, -shares)
            by_weight.addmm_(error.T, x)
            by_bias += error.sum(dim=0)
        self.curvature = max(curvature.item(), 0.01) / space.width
        return loss, by_weight, by_bias
