"""The stages of `fit` that run the classifier over images."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from torch import Tensor

from fastflow.classifier.encoders import Probed
from fastflow.head.reader import Tap
from fastflow.inference.encoded import EncodedSet, taps_of
from fastflow.inputs.datasets import LabelledImages
from fastflow.model.model import Model
from fastflow.training import lora
from fastflow.training.budget import affordable, views_for
from fastflow.training.checkpoint import Checkpoint
from fastflow.training.features import check_encoded, encode
from fastflow.training.objective import default_rate
from fastflow.training.probe import train_probe
from fastflow.training.scan import scan_both
from fastflow.training.selection import Selection
from fastflow.training.settings import Settings
from fastflow.training.trainer import Trainer

FINETUNE_RATE = 0.3  # of the rate at which the classifier would be trained in the first place


def cache_features(
    model: Model,
    train: LabelledImages,
    val: LabelledImages,
    settings: Settings,
    *,
    tapped: bool = True,
) -> tuple[EncodedSet, EncodedSet]:
    """The frozen classifier's view of both sets. It is the slow part, and so the checkpoint."""
    data, (images, val_images) = scan_both(model, train, val, settings)
    taps: tuple[Tap, ...] = ()
    views = views_for(settings)
    if tapped and model.taps is not None:
        taps, views = affordable(model, taps_of(model, val), images, val_images, settings)
    probe = model.last_layer if isinstance(model.classifier, Probed) else None
    settled = replace(settings, views=views)
    checkpoint = Checkpoint(model, settled, probe, stage="features", data=data, taps=model.taps)
    if saved := checkpoint.read():
        taps = tuple(Tap(*fields) for fields in saved[1].get("taps", ()))
    encoded_val = encode(model, val, settings, taps=taps)
    check_encoded(model, "val", encoded_val)
    if saved:
        return EncodedSet(**saved[0]["train"], taps=taps), encoded_val
    encoded = encode(model, train, settings, taps=taps, views=views, progress=True)
    tensors = {name: value for name, value in vars(encoded).items() if isinstance(value, Tensor)}
    checkpoint.write({"train": tensors}, {"taps": taps})
    return encoded, encoded_val


def finetune_classifier(
    model: Model,
    train: LabelledImages,
    val: LabelledImages,
    settings: Settings,
    how: str,
    *,
    with_head: bool = True,
) -> Selection:
    """Train the classifier further: all its weights if `how` is "full", or else adapters."""
    with training_a_copy(model) as tuned:
        check_encoded(tuned.float(), "val", encode(tuned, val, settings))
        classifier, adapters = tuned.require_classifier(), how == "lora"
        if isinstance(classifier, Probed) and not classifier.probe.weight.any():
            # The encoder would otherwise bend to a last layer that is still wrong.
            unsaved = replace(settings, checkpoint=None)
            train_probe(tuned, *cache_features(tuned, train, val, unsaved, tapped=False))
        classifier.requires_grad_(True)
        default = lora.LEARNING_RATE if adapters else FINETUNE_RATE * default_rate(classifier)
        with lora.adapters(tuned, settings) if adapters else nullcontext():
            rate = settings.classifier_lr or default
            options = {"with_head": with_head, "adapters": adapters}
            return Trainer(tuned, train, val, settings, classifier_lr=rate, **options).run()


def train_classifier(
    model: Model, train: LabelledImages, val: LabelledImages, settings: Settings
) -> Selection:
    """Train a classifier that is new to the labels, in place."""
    classifier = model.float().require_classifier()
    if not any(parameter.requires_grad for parameter in classifier.parameters()):
        raise ValueError("no weight of the classifier requires a gradient, so none can be trained")
    rate = settings.classifier_lr or default_rate(classifier)
    return Trainer(model, train, val, settings, classifier_lr=rate, with_head=False).run()


@contextmanager
def training_a_copy(model: Model) -> Iterator[Model]:
    """The model takes the copy's weights if the block succeeds. The user's module never changes."""
    copied = copy.deepcopy(model)
    copied.head.forget_reader()
    yield copied
    model.classifier, model.head = copied.classifier, copied.head
    model.seen, model.calibration = copied.seen, None
