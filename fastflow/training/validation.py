"""What the validation set decides: the temperature, and which weights to keep."""

import math
import warnings
from dataclasses import dataclass, field

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from fastflow.common.seeds import seeded
from fastflow.common.tensors import slices
from fastflow.head.network import Head, is_untrained
from fastflow.inference.encoded import EncodedSet
from fastflow.training.loss import Corruption, head_loss

VALIDATION_ROWS = 6000  # a small validation set is repeated under fresh noise up to this many


@dataclass(frozen=True)
class FitReport:
    """What `fit` did."""

    temperature: list[float]  # one per attribute
    losses: dict[int, float]  # the validation loss at each step where it was checked
    best_step: int  # the step whose weights were kept; 0 is the weights that fit began with
    val_rows: list[int] = field(default_factory=list, repr=False)  # of train, if val was split off

    @property
    def improved(self) -> bool:
        return self.best_step > 0


def fit_temperature(head: Head, data: EncodedSet) -> None:
    """Set the temperatures that give the classifier its best likelihood on these rows."""
    if not head.sees_logits:
        return
    weights = data.shares() if data.weights is None else data.weights
    parts = head.visible(data.logits[0]).cpu().double().split(head.space.sizes, dim=1)
    for i, (z, y) in enumerate(zip(parts, data.labels.T, strict=True)):
        head.temperature[i] = _best_temperature(z[y >= 0], y[y >= 0], weights[y >= 0, None])


def _best_temperature(logits: Tensor, labels: Tensor, weights: Tensor) -> float:
    # A classifier that gets every row right would be given temperature 0 and be sure of
    # everything. Platt's remedy is to count one more row that it gets wrong.
    smoothing = 1 / (len(labels) + 2)
    possible = logits.isfinite()
    logits = torch.where(possible, logits, -1e12)
    usable = possible.gather(1, labels[:, None])

    def loss(log_temperature: float) -> float:
        log_p = (logits / math.exp(log_temperature)).log_softmax(dim=1)
        right = (weights * log_p.gather(1, labels[:, None]))[usable].sum()
        uniform = ((weights * log_p * possible).sum(dim=1) / possible.sum(dim=1)).sum()
        return -float((1 - smoothing) * right + smoothing * uniform)

    return math.exp(minimize_scalar(loss, bounds=(-7, 7), method="bounded").x)


class Validation:
    """The training loss on validation rows, always under the same noise."""

    def __init__(self, head: Head, data: EncodedSet, seed: int) -> None:
        count = len(data.labels)
        repeats = min(math.ceil(VALIDATION_ROWS / count), 64)
        self.data, self.rows = data, torch.arange(count).repeat(repeats)
        # Each image meets every part of the path, which leaves little noise in the mean.
        strata = torch.arange(len(self.rows)) // count
        with seeded(seed):
            drawn = Corruption.draw(len(self.rows), head.space)
        self.corruption = drawn._replace(quantiles=(strata[:, None] + drawn.quantiles) / repeats)

    @torch.no_grad()
    def loss(self, head: Head) -> float:
        data, parts = self.data, []
        for part in slices(len(self.rows), 1024):
            rows = self.rows[part]
            batch = data.features[0, rows], data.logits[0, rows], data.labels[rows]
            corruption = Corruption(*(tensor[part] for tensor in self.corruption))
            parts.append(head_loss(head, *batch, corruption))
        return (torch.cat(parts).cpu() * data.shares()[self.rows]).mean().item()


def fit_report(head: Head, losses: dict[int, float], best_step: int) -> FitReport:
    """Warn if training came to nothing. `head` has the weights that were kept."""
    if is_untrained(head):
        anchored = head.method.anchored and head.sees_logits
        effect = ": its probabilities are the classifier's own, with a fitted temperature"
        message = f"the untrained head{effect if anchored else ''}"
    else:
        message = "the model's earlier weights" if best_step == 0 else ""
    if message:
        warnings.warn(
            f"training the head did not lower the validation loss, so fit kept {message}",
            stacklevel=2,
        )
    return FitReport(head.temperature.tolist(), losses, best_step)
