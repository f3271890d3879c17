"""Scores the averaged model during training on images, and remembers its best weights."""

from torch import Tensor

from fastflow.common.weights import cpu_copy
from fastflow.head.network import Head
from fastflow.head.space import Space
from fastflow.inference.encoded import EncodedSet
from fastflow.inputs.datasets import LabelledImages
from fastflow.model.model import Model
from fastflow.training.features import encode
from fastflow.training.loss import cross_entropy
from fastflow.training.objective import mixed_precision
from fastflow.training.settings import Settings
from fastflow.training.validation import Validation, fit_temperature


class Selection:
    def __init__(self, val: LabelledImages, settings: Settings, with_head: bool) -> None:
        self.val, self.settings, self.with_head = val, settings, with_head
        self.losses: dict[int, float] = {}
        self.best_step = 0
        self.best: dict[str, Tensor] = {}
        self.flip = settings.flip

    def check(self, model: Model, step: int) -> dict[str, float]:
        """Fit `model`'s temperature and score it."""
        data = self._encode(model)
        if not (data.features.isfinite().all() and data.logits.isfinite().all()):
            raise FloatingPointError(
                f"the classifier gives NaN or infinity at step {step}: lower its learning rate"
            )
        fit_temperature(model.head, data)
        loss, head = self._best_head(model, data)
        self.losses[step] = loss
        if step == 0 or loss < self.losses[self.best_step]:
            weights = model.state_dict() | head.state_dict(prefix="head.")
            self.best_step, self.best = step, {k: cpu_copy(t) for k, t in weights.items()}
        if self.flip is None and self.settings.augment != "none":
            found = [recall(model.space, data)]
            if found[0].min() >= 0.7:
                found.append(recall(model.space, self._encode(model, mirrored=True)))
                # If mirroring turned one class into another, most of both could not be found
                # both ways.
                self.flip = bool((found[1] >= (found[0] - 0.1).clamp(min=0.7)).all()) or None
        accuracy = _right(model.space, data)[data.labels >= 0].float().mean().item()
        return {"val_loss": loss, "val_accuracy": accuracy}

    def _best_head(self, model: Model, data: EncodedSet) -> tuple[float, Head]:
        head = model.head
        if not self.with_head:
            scaled = data.logits[0] / model.space.per_column(head.temperature.cpu())
            return cross_entropy(model.space, scaled, data.labels).mean().item(), head
        # The classifier may gain from a step at which the head has already overfitted.
        validation = Validation(head, data, self.settings.seed)
        scored = [(validation.loss(h), h) for h in (head, head.blank())]
        return min(scored, key=lambda pair: pair[0])

    def _encode(self, model: Model, mirrored: bool = False) -> EncodedSet:
        def run(pixels: Tensor) -> tuple[Tensor, Tensor]:
            # The weights are new at each check, so no engine is prepared for them.
            with mixed_precision(model.device, self.settings):
                return model.encode(model.prepare(pixels))

        return encode(model, self.val, self.settings, mirrored=mirrored, runner=run)


def _right(space: Space, data: EncodedSet) -> Tensor:
    return space.map(lambda z: z.argmax(dim=1, keepdim=True), data.logits[0]) == data.labels


def recall(space: Space, data: EncodedSet) -> Tensor:
    """The share of each class that the classifier finds: 0 for a class that is not there."""
    truth = space.one_hot(data.labels)
    return (space.per_column(_right(space, data)) * truth).sum(dim=0) / truth.sum(dim=0).clamp(
        min=1
    )
