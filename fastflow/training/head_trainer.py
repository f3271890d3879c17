"""Trains the head on features and logits that are already computed."""

import copy
import math

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastflow.common.seeds import seeded
from fastflow.inference.encoded import EncodedSet
from fastflow.model.model import Model
from fastflow.training import parallel
from fastflow.training.ema import MovingAverage
from fastflow.training.features import check_encoded
from fastflow.training.logs import open_logs
from fastflow.training.loss import Corruption, focused_mean, head_loss
from fastflow.training.settings import Settings
from fastflow.training.validation import FitReport, Validation, fit_report, fit_temperature

BATCH_SIZE = 256
CHECK_EVERY = 50  # steps: on a small data set the head overfits within a few hundred
PATIENCE = 8  # checks without a better validation loss before training stops
WARM_UP = 50


def train_head(model: Model, train: EncodedSet, val: EncodedSet, settings: Settings) -> FitReport:
    """Train a copy of the head, and give the model the averaged weights that validate best."""
    check_encoded(model, "train", train)
    check_encoded(model, "val", val)
    views, count = train.features.shape[:2]
    batch_size = settings.batch_size or BATCH_SIZE
    epoch = math.ceil(count / batch_size)
    steps = settings.steps or epoch * (settings.epochs or 0)
    # With no length given, training runs until validation stops improving.
    patience = math.inf if steps else max(PATIENCE * CHECK_EVERY, 2 * epoch)
    steps = steps or max(2000, 30 * epoch)

    live = copy.deepcopy(model.head).float().requires_grad_(True).train()
    fit_temperature(live, val)
    average = MovingAverage(live, settings.ema)
    validation = Validation(live, val, settings.seed)
    optimiser = torch.optim.AdamW(live.parameters(), weight_decay=settings.weight_decay, fused=True)
    losses = {0: validation.loss(average.module)}
    best_step, best = 0, copy.deepcopy(average.module.state_dict())

    shown = settings.progress and parallel.is_main()
    bar = tqdm(range(1, steps + 1), "head", unit="step", disable=not shown)
    with bar, open_logs(settings.logs) as log, seeded(settings.seed, 1):
        for step in bar:
            rows, view = _draw_rows(train, batch_size), torch.randint(views, (batch_size,))
            batch = train.features[view, rows], train.logits[view, rows], train.labels[rows]
            each = head_loss(live, *batch, Corruption.draw(batch_size, live.space))
            loss = focused_mean(each, settings.focus)
            optimiser.param_groups[0]["lr"] = settings.lr * min(1, step / WARM_UP)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            average.update(live)
            if step % CHECK_EVERY and step < steps:
                continue
            losses[step] = validation.loss(average.module)
            if losses[step] < losses[best_step]:
                best_step, best = step, copy.deepcopy(average.module.state_dict())
            log(step, {"head/train_loss": loss.item(), "head/val_loss": losses[step]})
            bar.set_postfix(val=f"{losses[step]:.4f}", best=f"{losses[best_step]:.4f}")
            if step - best_step >= patience:
                break

    model.head.load_state_dict(best)
    model.calibration = None
    parallel.share_weights(model.head)
    return fit_report(model.head, losses, best_step)


def _draw_rows(data: EncodedSet, count: int) -> Tensor:
    if data.weights is None:
        return torch.randint(len(data.labels), (count,))
    return torch.multinomial(data.weights, count, replacement=True)
