"""The reader as a small MLP, for labels that no weighted sum of its inputs gives."""

import math
from collections.abc import Iterator

import torch

from fastflow.head.reader import run_layers
from fastflow.head.space import Space
from fastflow.training.design import Design
from fastflow.training.loss import cross_entropy
from fastflow.training.ridge import Layers

HIDDEN = 128
BATCH_SIZE = 256
CHECK_EVERY = 50
RATE, WEIGHT_DECAY, AVERAGE = 1e-2, 0.3, 0.97


def train_mlp(space: Space, design: Design, seed: int) -> Iterator[Layers]:
    """A moving average of the weights after every `CHECK_EVERY` steps, without end."""
    generator, width = torch.Generator().manual_seed(seed), design.width
    first = torch.randn(HIDDEN, width, generator=generator, device="cpu") * 0.6
    start = [first, torch.zeros(space.width, HIDDEN), torch.zeros(HIDDEN), torch.zeros(space.width)]
    live = [tensor.to(design.device, torch.float32).requires_grad_() for tensor in start]
    average = [tensor.detach().clone() for tensor in live]
    # The inputs have a length of 1, so a step of the first layer moves a unit by up to √width.
    groups = [{"params": live[:1], "lr": RATE * 10 / width**0.25}, {"params": live[1:]}]
    groups[0]["weight_decay"] = WEIGHT_DECAY * RATE / groups[0]["lr"]
    optimiser = torch.optim.AdamW(groups, RATE, weight_decay=WEIGHT_DECAY, fused=True)
    shares = design.data.shares()[design.images(design.rows)].double().cumsum(0)
    while True:
        for _ in range(CHECK_EVERY):
            draws = torch.rand(BATCH_SIZE, generator=generator, dtype=shares.dtype, device="cpu")
            rows = design.rows[torch.searchsorted(shares, draws * shares[-1])]
            logits = run_layers(design.take(rows), live[:2], live[2:])
            optimiser.zero_grad()
            cross_entropy(space, logits, design.data.labels[design.images(rows)]).mean().backward()
            optimiser.step()
            for mean, tensor in zip(average, live, strict=True):
                mean.lerp_(tensor.detach(), 1 - AVERAGE)
        kept = [tensor.clone() for tensor in average]
        yield Layers(kept[:2], kept[2:])


def checks_in_epoch(design: Design) -> int:
    return math.ceil(len(design.rows) / (BATCH_SIZE * CHECK_EVERY))
