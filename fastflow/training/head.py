"""Trains the head on features and logits that are already computed."""

import copy
import math
import warnings
from dataclasses import dataclass

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from tqdm.auto import tqdm

from fastflow.head import Head
from fastflow.inputs.images import slices
from fastflow.training.ema import Average
from fastflow.training.loss import Corruption, head_loss

CHECK_EVERY = 50  # steps: on a small data set the head overfits within a few hundred
PATIENCE = 8  # checks without a better validation loss before training stops
WARM_UP = 50
VALIDATION_ROWS = 6000  # a small validation set is repeated under fresh noise up to this many


@dataclass(frozen=True)
class Encoded:
    """Labelled images as the classifier sees them. View 0 is the image as it is."""

    features: Tensor  # [views, images, width]
    logits: Tensor  # [views, images, state]
    labels: Tensor  # [images, attributes]


@dataclass(frozen=True)
class FitReport:
    """What `fit` did."""

    temperature: list[float]  # one per attribute
    losses: dict[int, float]  # the validation loss at each step where it was checked
    best_step: int  # the step whose weights were kept; 0 is the weights that fit began with

    @property
    def improved(self) -> bool:
        return self.best_step > 0


def fit_temperature(head: Head, logits: Tensor, labels: Tensor) -> None:
    """Set the temperatures that give the classifier its best likelihood on these rows."""
    parts = logits.cpu().double().split(head.space.sizes, dim=1)
    for i, (z, y) in enumerate(zip(parts, labels.cpu().T, strict=True)):
        z, y = z[y >= 0], y[y >= 0]
        if len(y):
            head.temperature[i] = _best_temperature(z, y)


def _best_temperature(logits: Tensor, labels: Tensor) -> float:
    # A classifier that gets every row right would be given temperature 0 and be sure of
    # everything. Platt's remedy is to count one more row that it gets wrong.
    doubt = 1 / (len(labels) + 2)
    possible = logits.isfinite()
    logits = torch.where(possible, logits, -1e12)
    usable = possible.gather(1, labels[:, None])

    def loss(log_temperature: float) -> float:
        log_p = (logits / math.exp(log_temperature)).log_softmax(dim=1)
        right = log_p.gather(1, labels[:, None])[usable].sum()
        anything = ((log_p * possible).sum(dim=1) / possible.sum(dim=1)).sum()
        return -float((1 - doubt) * right + doubt * anything)

    return math.exp(minimize_scalar(loss, bounds=(-7, 7), method="bounded").x)


class Validation:
    """The training loss on validation rows, always under the same noise."""

    def __init__(self, head: Head, labels: Tensor, generator: torch.Generator) -> None:
        count = len(labels)
        self.repeats = min(math.ceil(VALIDATION_ROWS / count), 64)
        self.rows = torch.arange(count).repeat(self.repeats)
        self.labels = labels
        # Each image meets every part of the path, which leaves little noise in the mean.
        strata = torch.arange(len(self.rows)) // count
        drawn = Corruption.draw(len(self.rows), head.space, generator)
        self.corruption = drawn._replace(
            quantiles=(strata[:, None] + drawn.quantiles) / self.repeats
        )

    @torch.no_grad()
    def losses(self, head: Head, features: Tensor, logits: Tensor) -> Tensor:
        """Each image's loss."""
        parts = []
        for part in slices(len(self.rows), 1024):
            rows = self.rows[part]
            corruption = Corruption(*(tensor[part] for tensor in self.corruption))
            parts.append(
                head_loss(head, features[rows], logits[rows], self.labels[rows], corruption)
            )
        return torch.cat(parts).view(self.repeats, -1).mean(dim=0)


def train_head(
    head: Head,
    train: Encoded,
    val: Encoded,
    *,
    steps: int | None,
    batch_size: int,
    lr: float,
    seed: int,
    progress: bool,
) -> FitReport:
    """Train a copy of `head`, and give `head` the averaged weights that validate best."""
    generator = torch.Generator().manual_seed(seed)
    views, count = train.features.shape[:2]
    live = copy.deepcopy(head).float().requires_grad_(True).train()
    fit_temperature(live, val.logits[0], val.labels)
    average = Average(live)
    validation = Validation(live, val.labels, generator)
    optimiser = torch.optim.AdamW(live.parameters(), lr, weight_decay=0.05, fused=True)

    def validate() -> float:
        return validation.losses(average.module, val.features[0], val.logits[0]).mean().item()

    losses = {0: validate()}
    best_step, best = 0, copy.deepcopy(average.module.state_dict())
    epoch = math.ceil(count / batch_size)
    # With no number of steps given, training runs until validation stops improving.
    patience = math.inf if steps else max(PATIENCE * CHECK_EVERY, 2 * epoch)
    steps = steps or max(2000, 30 * epoch)
    with tqdm(range(1, steps + 1), "head", unit="step", disable=not progress) as bar:
        for step in bar:
            rows = torch.randint(count, (batch_size,), generator=generator)
            view = torch.randint(views, (batch_size,), generator=generator)
            batch = train.features[view, rows], train.logits[view, rows], train.labels[rows]
            loss = head_loss(live, *batch, Corruption.draw(batch_size, head.space, generator))
            optimiser.param_groups[0]["lr"] = lr * min(1, step / WARM_UP)
            optimiser.zero_grad()
            loss.mean().backward()
            optimiser.step()
            average.update(live)
            if step % CHECK_EVERY and step < steps:
                continue
            losses[step] = validate()
            if losses[step] < losses[best_step]:
                best_step, best = step, copy.deepcopy(average.module.state_dict())
            bar.set_postfix(val=f"{losses[step]:.4f}", best=f"{losses[best_step]:.4f}")
            if step - best_step >= patience:
                break

    untrained = not head.out.weight.any()
    head.load_state_dict(best)
    if best_step == 0:
        kept = "the untrained head" if untrained else "the head's earlier weights"
        effect = "the classifier's own, with a fitted temperature"
        warnings.warn(
            f"training did not lower the validation loss, so fit kept {kept}"
            + (f": its probabilities are {effect}" if untrained and head.method.anchored else ""),
            stacklevel=4,
        )
    return FitReport(head.temperature.tolist(), losses, best_step)
