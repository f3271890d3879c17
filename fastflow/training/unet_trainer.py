"""Trains the UNet on features and logits that are already computed."""

import copy
import math

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastflow.common.seeds import seeded
from fastflow.head.network import Head
from fastflow.inference.encoded import EncodedSet
from fastflow.training import parallel
from fastflow.training.ema import MovingAverage
from fastflow.training.logs import open_logs
from fastflow.training.loss import Corruption, focused_mean, head_loss
from fastflow.training.settings import Settings
from fastflow.training.validation import Validation

BATCH_SIZE = 256
CHECK_EVERY = 50  # steps: on a small data set the head overfits within a few hundred
PATIENCE = 8  # checks without a better validation loss before training stops
WARM_UP = 50
# A loss this far above its best is overfitting. One that is closer may be on a plateau, and the
# UNet has left one after 1,000 steps.
OVERFITTED, PLATEAU = 1.005, 2000
# After a reader, the gates learn no faster than they would on so many features. On hundreds, the
# UNet would memorise its images before it had learnt how the attributes go together.
GATE_FEATURES = 16
PROGRESS = 0.999  # the loss then creeps down for long, by less than could be shown


def train_unet(
    head: Head, train: EncodedSet, val: EncodedSet, settings: Settings, reads: bool
) -> tuple[Head, dict[int, float], int]:
    """A copy with the averaged weights that validate best, the losses by step, and its step.

    `reads` is whether a reader has had its turn at the features.
    """
    views, count = train.features.shape[:2]
    batch_size = settings.batch_size or BATCH_SIZE
    epoch = math.ceil(count / batch_size)
    steps = settings.steps or epoch * (settings.epochs or 0)
    # With no length given, training runs until validation stops improving.
    patience = math.inf if steps else max(PATIENCE * CHECK_EVERY, 2 * epoch)
    # With one attribute a reader could learn all that the UNet can, so a plateau is the end.
    patient = head.method.anchored and (not reads or len(head.space.sizes) > 1)
    plateau = max(patience, PLATEAU * patient)
    steps = steps or max(2000, 30 * epoch) + PLATEAU * patient

    live = copy.deepcopy(head).requires_grad_(True).train()
    average = MovingAverage(live, settings.ema)
    validation = Validation(live, val, settings.seed)
    gates = [*live.feature_norm.parameters(), *live.feature_gates.parameters()]
    slowed = min(1, GATE_FEATURES / head.feature_width) if reads else 1
    groups = [
        {"params": [p for p in live.parameters() if p not in set(gates)], "peak": settings.lr},
        {"params": gates, "peak": settings.lr * slowed},
    ]
    optimiser = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
    losses = {0: validation.loss(average.module)}
    gained, best_step, best = 0, 0, copy.deepcopy(average.module.state_dict())

    shown = settings.progress and parallel.is_main()
    bar = tqdm(range(1, steps + 1), "unet", unit="step", disable=not shown)
    with bar, open_logs(settings.logs) as log, seeded(settings.seed, 1):
        for step in bar:
            rows, view = _draw_rows(train, batch_size), torch.randint(views, (batch_size,))
            batch = train.features[view, rows], train.logits[view, rows], train.labels[rows]
            each = head_loss(live, *batch, Corruption.draw(batch_size, live.space))
            loss = focused_mean(each, settings.focus)
            for group in optimiser.param_groups:
                group["lr"] = group["peak"] * min(1, step / WARM_UP)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            average.update(live)
            if step % CHECK_EVERY and step < steps:
                continue
            losses[step] = validation.loss(average.module)
            if losses[step] < losses[gained] * (PROGRESS if reads else 1):
                gained = step
            if losses[step] < losses[best_step]:
                best_step, best = step, copy.deepcopy(average.module.state_dict())
            log(step, {"head/train_loss": loss.item(), "head/val_loss": losses[step]})
            bar.set_postfix(val=f"{losses[step]:.4f}", best=f"{losses[best_step]:.4f}")
            overfits = losses[step] > OVERFITTED * losses[best_step]
            if step - gained >= (patience if overfits else plateau):
                break

    average.module.load_state_dict(best)
    return average.module, losses, best_step


def _draw_rows(data: EncodedSet, count: int) -> Tensor:
    if data.weights is None:
        return torch.randint(len(data.labels), (count,))
    return torch.multinomial(data.weights, count, replacement=True)
