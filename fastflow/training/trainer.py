"""Trains on images: the classifier alone, or the classifier and the head together."""

import math
from contextlib import nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm.auto import tqdm

from fastflow.common.seeds import seeded
from fastflow.inference.batches import Batches
from fastflow.inputs.datasets import LabelledImages
from fastflow.model.model import Model
from fastflow.training import parallel
from fastflow.training.augment import augment, rand_augment
from fastflow.training.checkpoint import Checkpoint
from fastflow.training.ema import MovingAverage
from fastflow.training.logs import open_logs
from fastflow.training.objective import Objective
from fastflow.training.scan import scan_both
from fastflow.training.selection import Selection
from fastflow.training.settings import Settings

BATCH_SIZE = 64
EPOCHS = 10
WARM_UP = 0.1  # the share of the run over which the learning rate rises, before it falls to zero
CHECK_EVERY = 150  # steps, for a long epoch: a head can overfit within a few hundred


class Trainer:
    """Trains the weights of `model` that require a gradient, in place.

    Everything random in a step follows from the seed, the step and the process's rank. A checkpoint
    therefore needs no generator's state, and a resumed run repeats the original exactly.
    """

    def __init__(
        self,
        model: Model,
        train: LabelledImages,
        val: LabelledImages,
        settings: Settings,
        *,
        classifier_lr: float,
        with_head: bool,
        adapters: bool = False,
    ) -> None:
        self.model, self.train, self.settings = model, train, settings
        self.name = "finetune" if with_head else "classifier"
        self.count = train.count or 0
        if self.count < 2 * parallel.size():
            raise ValueError(
                "training a classifier needs indexable data, with at least two images a process"
            )
        data, _ = scan_both(model, train, val, settings)
        self.checkpoint = Checkpoint(
            model,
            settings,
            model.last_layer,
            stage=self.name,
            adapters=adapters,
            data=data,
            processes=parallel.size(),
        )
        # Equal batches, so that BatchNorm never meets a last batch of one image.
        batch_size = settings.batch_size or BATCH_SIZE
        self.epoch_steps = min(
            math.ceil(self.count / batch_size), self.count // (2 * parallel.size())
        )
        self.steps = settings.steps or self.epoch_steps * (settings.epochs or EPOCHS)
        # Never so often that validation takes more than a few percent of the time.
        self.check_every = max(CHECK_EVERY, 6 * (val.count or 0) // batch_size)

        classifier = model.require_classifier()
        example = model.prepare(
            Batches(train, model.preprocess, [(train.epoch(0, 0)[:1].tolist(), (0,))])[0][0]
        )
        model.head.float().requires_grad_(with_head).train(with_head)
        _prefer_channels_last(model, example)
        self.objective = Objective(model, settings, with_head, adapters)
        groups = [(classifier, classifier_lr), (model.head, settings.lr)]
        self.optimiser = torch.optim.AdamW(
            [
                {"params": [p for p in part.parameters() if p.requires_grad], "peak": lr}
                for part, lr in groups
            ],
            weight_decay=settings.weight_decay,
            fused=True,
        )
        parallel.share_weights(model)
        self.selection = Selection(val, settings, with_head)
        self.average = MovingAverage(model, settings.ema)
        self.micro_batch = settings.micro_batch or self.objective.micro_batch(example)
        self.forward: nn.Module = self.objective
        if parallel.size() > 1:
            self.forward = DistributedDataParallel(self.objective, find_unused_parameters=True)
        self.step = 0

    def run(self) -> Selection:
        """Train, and leave the model with the averaged weights that validated best."""
        model, settings = self.model, self.settings
        if not self._resume():
            self.selection.check(self.average.module, 0)
            model.head.temperature.copy_(self.average.module.head.temperature)

        shown = settings.progress and parallel.is_main()
        bar = tqdm(None, self.name, self.steps, initial=self.step, unit="step", disable=not shown)
        with bar, open_logs(settings.logs) as log:
            while self.step < self.steps:
                for pixels, labels in self.rest_of_epoch().load(settings.workers, model.device):
                    loss = self.train_step(pixels, labels)
                    bar.update()
                    position = self.step % self.epoch_steps
                    if position % self.check_every and self.step < self.steps:
                        continue
                    scores = self.selection.check(self.average.module, self.step)
                    self.selection.flip = parallel.share(self.selection.flip)
                    scores["train_loss"] = loss.item()
                    log(self.step, {f"{self.name}/{name}": value for name, value in scores.items()})
                    bar.set_postfix_str(f"val accuracy {scores['val_accuracy']:.1%}")
                    self._save()

        self.optimiser.zero_grad()
        model.load_state_dict(self.selection.best)
        model.to(memory_format=torch.contiguous_format)
        model.head.requires_grad_(True).eval()
        parallel.share_weights(model)
        return self.selection

    def train_step(self, pixels: Tensor, labels: Tensor) -> Tensor:
        settings, model = self.settings, self.model
        warm_up = min(1, (self.step + 1) / (WARM_UP * self.steps))
        for group in self.optimiser.param_groups:
            group["lr"] = (
                group["peak"] * warm_up * (1 + math.cos(math.pi * self.step / self.steps)) / 2
            )
        self.optimiser.zero_grad()
        with seeded(settings.seed, self.step, parallel.rank(), 1, device=model.device):
            images = augment(model.prepare(pixels), settings.augment, bool(self.selection.flip))
            parts = min(math.ceil(len(images) / self.micro_batch), len(images) // 2)
            total = torch.zeros((), device=model.device)
            pairs = zip(images.tensor_split(parts), labels.tensor_split(parts), strict=True)
            for i, (part, part_labels) in enumerate(pairs):
                wait = isinstance(self.forward, DistributedDataParallel) and i < parts - 1
                with self.forward.no_sync() if wait else nullcontext():  # type: ignore[operator]
                    loss = self.forward(part, part_labels) * len(part) / len(images)
                    loss.backward()
                total += loss.detach()
        self.optimiser.step()
        self.average.update(model)
        self.step += 1
        return total

    def rest_of_epoch(self) -> Batches:
        seed, rank = self.settings.seed, parallel.rank()
        epoch, position = divmod(self.step, self.epoch_steps)
        order = self.train.epoch(seed, epoch)
        steps = range(self.step, self.steps)
        plan = [
            (rows[rank :: parallel.size()].tolist(), (seed, step, rank, 2))
            for step, rows in zip(
                steps, np.array_split(order, self.epoch_steps)[position:], strict=False
            )
        ]
        transform = rand_augment if self.settings.augment == "randaugment" else None
        return Batches(self.train, self.model.preprocess, plan, transform)

    def _save(self) -> None:
        selection = self.selection
        moments = self.optimiser.state_dict()["state"]
        groups = {
            "live": self.model.state_dict(),
            "average": self.average.module.state_dict(),
            "best": selection.best,
            "optimiser": {f"{i}/{k}": t for i, state in moments.items() for k, t in state.items()},
        }
        progress = {"step": self.step, "best_step": selection.best_step, "flip": selection.flip}
        self.checkpoint.write(groups, progress | {"losses": list(selection.losses.items())})

    def _resume(self) -> bool:
        saved = self.checkpoint.read()
        if saved is None:
            return False
        (groups, progress), selection = saved, self.selection
        self.model.load_state_dict(groups["live"])
        self.average.module.load_state_dict(groups["average"])
        parameters = list(chain(*(group["params"] for group in self.optimiser.param_groups)))
        moments: dict[int, dict[str, Any]] = {}
        for name, tensor in groups["optimiser"].items():
            index, key = name.split("/")
            # A fused optimiser reads a moment in its parameter's layout, whatever the moment's own.
            like = parameters[int(index)]
            laid_out = torch.empty_like(like).copy_(tensor) if key != "step" else tensor
            moments.setdefault(int(index), {})[key] = laid_out
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})
        self.step = self.average.updates = progress["step"]
        selection.best, selection.best_step = groups["best"], progress["best_step"]
        selection.losses, selection.flip = dict(progress["losses"]), progress["flip"]
        return True


def _prefer_channels_last(model: Model, example: Tensor) -> None:
    """Convolutions train faster in that layout, but a module that calls `view` fails in it."""
    classifier = model.require_classifier()
    try:
        classifier.to(memory_format=torch.channels_last)
        with torch.no_grad():
            model.encode(torch.cat([example, example]))
    except RuntimeError:
        classifier.to(memory_format=torch.contiguous_format)
