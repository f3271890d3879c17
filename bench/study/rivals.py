"""The paper's cheaper rivals. Each changes how the classifier is trained, and needs its groups."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional

from fastflow.inputs.datasets import LabelledImages
from fastflow.training.loss import cross_entropy
from fastflow.training.objective import mixed_precision
from fastflow.training.trainer import Trainer

CONFUSION, MIXUP = 0.1, 0.5  # the weights of the two penalties. Neither was tuned.


class Plain(nn.Module):
    """The control's loss. The last column of a batch's labels is the group."""

    def __init__(self, model, settings, groups: int):
        super().__init__()
        self.model, self.settings, self.groups = model, settings, groups
        self.own = self.layer(model.head.feature_width)

    def layer(self, width: int) -> nn.Module:
        """What is trained beside the classifier, and then thrown away."""
        return nn.Identity()

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        with mixed_precision(images.device, self.settings):
            features, logits = self.model.encode(images, training=True)
        labels = labels.to(logits.device)
        return self.loss(features.float(), logits.float(), labels[:, :-1], labels[:, -1])

    def loss(self, features, logits, labels, groups) -> Tensor:
        return cross_entropy(self.model.space, logits, labels, self.settings.smoothing).mean()


class DomainIndependent(Plain):
    """Wang et al., 2020: a last layer for each group, and at prediction the mean of their logits.

    The classifier's own last layer is that mean, and the groups' differences from it sum to zero.
    """

    def layer(self, width):
        layer = nn.Linear(width, self.groups * self.model.space.width)
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)
        return layer

    def loss(self, features, logits, labels, groups):
        each = self.own(features).unflatten(1, (self.groups, -1))
        own = each[torch.arange(len(groups)), groups] - each.mean(dim=1)
        return super().loss(features, logits + own, labels, groups)


class Adversarial(Plain):
    """Alvi et al., 2018: a layer learns the group from the features, which learn to confuse it."""

    def layer(self, width):
        return nn.Linear(width, self.groups)

    def loss(self, features, logits, labels, groups):
        adversary = functional.cross_entropy(self.own(features.detach()), groups)
        guess = functional.linear(features, self.own.weight.detach(), self.own.bias.detach())
        confusion = -guess.log_softmax(dim=1).mean()
        return super().loss(features, logits, labels, groups) + adversary + CONFUSION * confusion


class FairMixup(Plain):
    """Chuang and Mroueh, 2021, for equalised odds, with the features mixed."""

    def loss(self, features, logits, labels, groups):
        chosen, t = groups == groups[0], torch.rand(()).item()
        margins = logits[:, 1::2] - logits[:, ::2]
        slopes = [
            mixup_slope(margin[chosen & (truth == k)], margin[~chosen & (truth == k)], t)
            for margin, truth in zip(margins.T, labels.T, strict=True)
            for k in (0, 1)
        ]
        penalty = torch.stack(slopes).abs().sum() / labels.shape[1]
        return super().loss(features, logits, labels, groups) + MIXUP * penalty


def mixup_slope(first: Tensor, second: Tensor, t: float) -> Tensor:
    """How the mean probability changes at `t` on the way from one group's images to the others'.

    The last layer is linear, so mixing two images' features mixes their logits.
    """
    step = second[None] - first[:, None]
    probs = (first[:, None] + t * step).sigmoid()
    return (probs * (1 - probs) * step).sum() / max(step.numel(), 1)


class Oversampled(LabelledImages):
    """Draws each class in each group equally often, as a mean over the attributes."""

    def __init__(self, table: pd.DataFrame, attributes):
        super().__init__(table, attributes)
        *names, group = attributes
        sizes = [table.groupby([name, group])[group].transform("size") for name in names]
        weights = sum(1 / size.to_numpy() for size in sizes)
        self.chances = weights / weights.sum()

    def epoch(self, seed: int, index: int) -> np.ndarray:
        return np.random.default_rng([seed, index]).choice(self.count, self.count, p=self.chances)


RIVALS = {
    "more training": (LabelledImages, Plain),
    "oversampling": (Oversampled, Plain),
    "domain-independent": (LabelledImages, DomainIndependent),
    "adversarial": (LabelledImages, Adversarial),
    "FairMixup": (LabelledImages, FairMixup),
}


def train_rival(name: str, model, table, group: str, val, settings, rate: float) -> None:
    """It keeps the last weights: a rival gives up validation loss on purpose."""
    images, objective = RIVALS[name]
    groups = sorted(table[group].unique())
    train = images(table, model.attributes | {group: groups})
    trainer = Trainer(model, train, val, settings, classifier_lr=rate, with_head=False)
    torch.manual_seed(settings.seed)
    trainer.forward = objective(model, settings, len(groups)).to(model.device)
    if own := list(trainer.forward.own.parameters()):
        trainer.optimiser.add_param_group({"params": own, "peak": max(rate, 1e-3)})
    while trainer.step < trainer.steps:
        for batch in trainer.rest_of_epoch().load(settings.workers, model.device):
            trainer.train_step(*batch)
    model.load_state_dict(trainer.average.module.state_dict())
    model.to(memory_format=torch.contiguous_format).eval()
