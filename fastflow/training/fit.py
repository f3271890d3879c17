"""`fit` and `fit_features`."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fastflow.classifier.encoders import Probed
from fastflow.inference.digests import row_digests
from fastflow.inference.encoded import EncodedSet
from fastflow.inference.labelled import labelled_rows
from fastflow.inputs.datasets import LabelledImages, Location
from fastflow.model.model import Model
from fastflow.training import lora, parallel
from fastflow.training.checkpoint import Checkpoint
from fastflow.training.features import check_encoded, encode
from fastflow.training.head_trainer import train_head
from fastflow.training.objective import default_rate
from fastflow.training.probe import train_probe
from fastflow.training.selection import Selection
from fastflow.training.settings import Settings
from fastflow.training.survey import admit, survey_both
from fastflow.training.trainer import Trainer
from fastflow.training.validation import FitReport, report

FINETUNE_RATE = 0.3  # of the rate at which the classifier would be trained in the first place


@torch.inference_mode(False)
@torch.enable_grad()
def fit(
    model: Model,
    train: Any,
    val: Any,
    *,
    label: str | Sequence[str] | None = None,
    file: str | None = None,
    root: Location | None = None,
    finetune: str | None = None,
    preset: str | None = None,
    **options: Any,
) -> FitReport:
    """Fit the temperature and train the head, after the linear probe if the model has one.

    Args:
        train, val: Each a label table (a path or a DataFrame), a folder of class folders, or a
            Dataset or DataLoader of (image, label). The classifier must not have been trained
            on `val`, which sets the temperature and picks the weights to keep.
        label, file, root: A table's label columns, its column of files, and where those start.
        finetune: None leaves the classifier frozen. "full" and "lora" train a copy of it with
            the head, and that copy becomes `model.classifier`.
        preset: "paper" takes the published settings.
        options: Fields of `fastflow.training.settings.Settings`, such as steps, epochs,
            batch_size, lr, seed, workers, logs, checkpoint and progress.
    """
    if finetune not in (None, "full", "lora"):
        raise ValueError(f'finetune must be None, "full" or "lora", not {finetune!r}')
    settings = _settings(val, preset, options)
    parallel.join(model)
    train, val = (
        LabelledImages(data, model.attributes, label, file, root) for data in (train, val)
    )
    if finetune:
        done = tune(model, train, val, settings, finetune)
    else:
        encoded = cache_features(model, train, val, settings)
        if isinstance(model.classifier, Probed):
            encoded = train_probe(model, *encoded)
        done = train_head(model, *encoded, settings)
    if settings.checkpoint and parallel.is_main():
        Path(settings.checkpoint).unlink(missing_ok=True)
    return done


@torch.inference_mode(False)
@torch.enable_grad()
def fit_features(
    model: Model,
    train: Sequence[Any],
    val: Sequence[Any],
    *,
    preset: str | None = None,
    **options: Any,
) -> FitReport:
    """`fit` on arrays: `train` and `val` are each (features, logits, labels).

    Labels are class indices or class names, with one column for each attribute.
    """
    settings = _settings(val, preset, options)
    sets = _from_arrays(model, "train", train), _from_arrays(model, "val", val)
    admit(model, sets[0].digests, sets[1].digests)
    return train_head(model, *sets, settings)


def cache_features(
    model: Model, train: LabelledImages, val: LabelledImages, settings: Settings
) -> tuple[EncodedSet, EncodedSet]:
    """The frozen classifier's view of both sets. It is the slow part, and so the checkpoint."""
    data = survey_both(model, train, val, settings)
    probe = model.last_layer if isinstance(model.classifier, Probed) else None
    checkpoint = Checkpoint(model, settings, probe, stage="features", data=data)
    encoded_val = encode(model, val, settings)
    check_encoded(model, "val", encoded_val)
    if saved := checkpoint.read():
        return EncodedSet(**saved[0]["train"]), encoded_val
    encoded = encode(model, train, settings, augmented=True, shown=True)
    checkpoint.write({"train": {k: t for k, t in vars(encoded).items() if t is not None}}, {})
    return encoded, encoded_val


def tune(
    model: Model,
    train: LabelledImages,
    val: LabelledImages,
    settings: Settings,
    how: str,
    *,
    with_head: bool = True,
) -> FitReport:
    """Train a copy of the classifier further. The model is untouched unless that succeeds."""
    tuned = copy.deepcopy(model).float()
    check_encoded(tuned, "val", encode(tuned, val, settings))
    classifier, adapters = tuned.require_classifier(), how == "lora"
    if isinstance(classifier, Probed) and not classifier.probe.weight.any():
        # The encoder would otherwise bend to a last layer that is still wrong.
        train_probe(tuned, *cache_features(tuned, train, val, replace(settings, checkpoint=None)))
    classifier.requires_grad_(True)
    default = lora.LEARNING_RATE if adapters else FINETUNE_RATE * default_rate(classifier)
    with lora.adapters(tuned, settings) if adapters else nullcontext():
        rate = settings.classifier_lr or default
        options = {"with_head": with_head, "adapters": adapters}
        selection = Trainer(tuned, train, val, settings, classifier_lr=rate, **options).run()
    model.classifier, model.head = classifier, tuned.head
    model.seen, model.calibration = tuned.seen, None
    if not with_head:
        return FitReport(model.head.temperature.tolist(), selection.losses, selection.best_step)
    return report(model.head, selection.losses, selection.best_step)


def train_classifier(
    model: Model, train: LabelledImages, val: LabelledImages, settings: Settings
) -> Selection:
    """Train a classifier that is new to the labels, in place."""
    rate = settings.classifier_lr or default_rate(model.require_classifier())
    return Trainer(model, train, val, settings, classifier_lr=rate, with_head=False).run()


def _from_arrays(model: Model, name: str, data: Sequence[Any]) -> EncodedSet:
    features, logits, labels = labelled_rows(model.head, model.attributes, name, data)
    return EncodedSet(features[None], logits[None], labels, row_digests(features, logits))


def _settings(val: Any, preset: str | None, options: dict[str, Any]) -> Settings:
    if val is None:
        raise ValueError("fit needs val: labelled images that the classifier was not trained on")
    return Settings.resolve(preset, options)
