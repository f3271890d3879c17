"""What the validation set decides: the temperature, and which weights to keep."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from fastflow.common.seeds import seeded
from fastflow.common.tensors import slices
from fastflow.head.network import Head, is_untrained, needs_unet
from fastflow.inference.encoded import EncodedSet
from fastflow.training.evidence import Gain, smoothing_for
from fastflow.training.loss import Corruption, cross_entropy, head_loss, head_output

VALIDATION_ROWS = 6000  # a small validation set is repeated under fresh noise up to this many
NEGLIGIBLE = 0.003  # of a loss: not worth running a UNet for, nor giving one up


@dataclass(frozen=True)
class FitReport:
    """What `fit` did."""

    temperature: list[float]  # one per attribute
    losses: dict[int, float]  # the validation loss at each step where it was checked
    best_step: int  # the step whose weights were kept; 0 is the weights that it began with
    improved: bool  # whether any weights that fit began with were replaced
    reader: str | None  # what the head's reader is, if it has one
    unet: bool  # whether the UNet corrects anything, or sampling skips it
    gains: dict[str, Gain]  # of each part that was tried
    val_rows: list[int] = field(default_factory=list, repr=False)  # of train, if val was split off


def fit_temperature(head: Head, data: EncodedSet) -> None:
    """Set the temperatures that give the classifier its best likelihood on these rows."""
    if not head.sees_logits:
        return
    weights = data.shares() if data.weights is None else data.weights
    parts = head.visible(data.logits[0]).cpu().double().split(head.space.sizes, dim=1)
    for i, (z, y) in enumerate(zip(parts, data.labels.T, strict=True)):
        head.temperature[i] = best_temperature(z[y >= 0], y[y >= 0], weights[y >= 0, None])


def best_temperature(logits: Tensor, labels: Tensor, weights: Tensor) -> float:
    smoothing = smoothing_for(len(labels))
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

    def loss(self, head: Head) -> float:
        return (self.on_path(head) * self.data.shares()).mean().item()

    @torch.no_grad()
    def on_path(self, head: Head) -> Tensor:
        """Each image's loss."""
        losses = [head_loss(head, *batch) for _, batch in self._batches(self.corruption)]
        return torch.cat(losses).cpu().view(-1, len(self.data.labels)).mean(dim=0)

    @torch.no_grad()
    def of_probs(self, head: Head) -> Tensor:
        """Each image's cross-entropy under an anchored head's probs, from its first evaluation."""
        start = self.corruption._replace(quantiles=torch.zeros_like(self.corruption.quantiles))
        labels, total = self.data.labels, torch.zeros_like(self.data.logits[0])
        for rows, batch in self._batches(start):
            total.index_add_(0, rows, head.space.softmax(head_output(head, *batch)[0]).cpu())
        return cross_entropy(head.space, (total + 1e-30).log(), labels, smoothing_for(len(labels)))

    def _batches(self, corruption: Corruption) -> Iterator[tuple[Tensor, tuple[Any, ...]]]:
        data = self.data
        for part in slices(len(self.rows), 1024):
            rows, own = self.rows[part], Corruption(*(tensor[part] for tensor in corruption))
            yield rows, (data.features[0, rows], data.logits[0, rows], data.labels[rows], own)


def compare(
    before: tuple[Head, EncodedSet], after: tuple[Head, EncodedSet], seed: int
) -> tuple[Gain, bool]:
    """The gain of one anchored UNet over another, each on its own logits, and whether to take it.

    A gain along the path, as from how attributes go together, must not cost the probabilities.
    """
    shares, attributes, whole, probs = before[1].shares(), len(before[0].space.sizes), [], []
    for head, data in (before, after):
        validation = Validation(head, data, seed)
        probs.append(attributes * validation.of_probs(head))
        whole.append((attributes * validation.on_path(head) + probs[-1]) / 2)
    # The step that training stopped at was chosen on these images.
    gain, cost = Gain.of(whole[0], whole[1], shares, fitted=1), Gain.of(probs[1], probs[0], shares)
    matters = gain.mean > NEGLIGIBLE * whole[0].mean().item()
    harmless = cost.mean <= cost.error + NEGLIGIBLE * probs[0].mean().item()
    return gain, gain.real and matters and harmless


def fit_report(
    head: Head,
    losses: dict[int, float],
    best_step: int,
    improved: bool,
    gains: dict[str, Gain],
    warn: bool = True,
) -> FitReport:
    """Warn if training came to nothing. `head` has the weights that were kept."""
    if is_untrained(head):
        anchored = head.method.anchored and head.sees_logits
        effect = ": its probabilities are the classifier's own, with a fitted temperature"
        message = f"the untrained head{effect if anchored else ''}"
    else:
        message = "" if improved else "the model's earlier weights"
    if message and warn:
        warnings.warn(
            f"training the head did not lower the validation loss beyond its noise, so fit kept "
            f"{message}",
            stacklevel=2,
        )
    reader, unet = head.reading, needs_unet(head)
    return FitReport(head.temperature.tolist(), losses, best_step, improved, reader, unet, gains)
