"""`fit` and `fit_features`."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastflow.classifier.encoders import Probed
from fastflow.common.files import Location, check_output
from fastflow.head.network import is_untrained
from fastflow.inference.digests import row_digests
from fastflow.inference.encoded import EncodedSet, taps_of
from fastflow.inference.labelled import labelled_rows
from fastflow.inputs.datasets import LabelledImages
from fastflow.inputs.exports import Reader
from fastflow.inputs.splits import Split
from fastflow.model.model import Model
from fastflow.training import parallel
from fastflow.training.checkpoint import predates_the_reader
from fastflow.training.familiarity import learn_from_arrays, learn_from_cache, relearning
from fastflow.training.features import encode
from fastflow.training.head_trainer import drop_unproven, train_head
from fastflow.training.probe import train_probe
from fastflow.training.scan import check_held_out
from fastflow.training.settings import HEAD_OPTIONS, Settings, for_stages, idle_options
from fastflow.training.split import hold_out, read_sets
from fastflow.training.stages import (
    cache_features,
    finetune_classifier,
    train_classifier,
    training_a_copy,
)
from fastflow.training.validation import FitReport, fit_report


@torch.inference_mode(False)
@torch.enable_grad()
def fit(
    model: Model,
    train: Any,
    val: Any = None,
    *,
    label: str | Sequence[str] | None = None,
    file: str | None = None,
    root: Location | None = None,
    encoding: str | None = None,
    split: Split = None,
    val_split: Split = None,
    subject: Any = None,
    train_classifier: bool = False,
    linear_probe: bool = False,
    finetune: str | None = None,
    classifier_epochs: int | None = None,
    finetune_lr: float | None = None,
    checkpoint_dir: Location | None = None,
    preset: str | None = None,
    **options: Any,
) -> FitReport:
    """Train the classifier if asked, then fit the head: its temperature, reader and UNet.

    The head also learns what the images look like, for `result.familiar`.

    A classifier is trained as a copy, which becomes `model.classifier`.

    Args:
        train, val: Each a label table (a path or a DataFrame), a folder of class folders, or a
            Dataset or DataLoader of (image, label). The classifier must not have been trained
            on `val`, which sets the temperature and picks the weights to keep. By default it is
            the val split of `train`, or else 15% of each class.
        label, file, root: A table's label columns, its column of files, and where those start.
        encoding: Of a table in a text file that is not UTF-8.
        split, val_split: For data that has splits: those to train on, and to validate on.
        subject: A table's column of subjects, none of whom may be in both `train` and `val`. Or,
            with no `val`, each image's subject.
        train_classifier: First train the classifier by itself, for `classifier_epochs`.
        linear_probe: First train only its last layer. An encoder's is trained without this.
        finetune: None trains the head on a frozen classifier. "full" and "lora" train both
            together, the classifier at `finetune_lr`.
        checkpoint_dir: In place of `checkpoint`, a folder of checkpoints that `fit` leaves there.
        preset: "paper" takes the published settings.
        options: Fields of `fastflow.training.settings.Settings`, such as steps, epochs,
            batch_size, lr, classifier_lr, seed, workers, logs, checkpoint and progress.
    """
    if finetune not in (None, "full", "lora"):
        raise ValueError(f'finetune must be None, "full" or "lora", not {finetune!r}')
    if train_classifier and linear_probe:
        raise ValueError("choose train_classifier or linear_probe, not both")
    first, second = for_stages(
        preset, options, train_classifier, classifier_epochs, finetune_lr, checkpoint_dir
    )
    classifier = model.require_classifier()
    is_encoder = isinstance(classifier, Probed)
    changes = {"train_classifier": train_classifier, "finetune": finetune}
    for name, asked in (changes | {"linear_probe": linear_probe and not is_encoder}).items():
        if asked and not model.trainable:
            raise ValueError(
                f"{name}= cannot change a classifier that exists only as ONNX or a torch.export "
                "program: leave it out to train the head alone, or wrap an encoder with probe=True"
            )
    unprobed = isinstance(classifier, Probed) and not classifier.probe.weight.any()
    probes = linear_probe or (unprobed and not train_classifier)
    reads = model.taps is not None
    given = options | {"classifier_epochs": classifier_epochs, "finetune_lr": finetune_lr}
    for name, why in idle_options(given, train_classifier, finetune, probes or reads):
        raise ValueError(f"{name} has no effect {why}")
    where: dict[str, Any] = {"file": file, "root": root, "encoding": encoding, "split": split}
    reader = Reader(model.attributes, label, [subject] * isinstance(subject, str), **where)
    whole = val is None
    train, val = read_sets(reader, train, val, val_split)
    own_rows = val.rows if whole and val is not None and len(val.rows) < val.total else []
    if val is None and not (train_classifier or linear_probe or is_encoder):
        warnings.warn(
            "val is split from the data given. If the classifier was trained on those images, it "
            "will seem surer than it is: pass images that it has not seen as val (--val)",
            stacklevel=1,
        )
    parallel.join(model)
    if second.checkpoint and parallel.is_main():  # before the first stage takes its time
        check_output(Path(second.checkpoint))
    train, val, val_rows = hold_out(model, train, val, subject, second)

    stages = (first, second) if train_classifier or linear_probe else (second,)
    if isinstance(model.taps, list):
        taps_of(model, val)  # a layer that cannot be tapped should not wait for the training
    taps, balanced = model.taps, model.head.balanced
    if any(predates_the_reader(stage.checkpoint) for stage in stages):
        model.taps = None  # so that the run ends as it began
    try:
        with relearning(model):
            report = _run_stages(
                model, train, val, first, second, train_classifier, linear_probe, finetune
            )
    finally:
        model.taps = taps
    _warn_if_unbalanced(model, balanced)
    if second.checkpoint and not checkpoint_dir and parallel.is_main():
        for stage in stages:
            Path(stage.checkpoint or "").unlink(missing_ok=True)
    return replace(report, val_rows=val_rows or own_rows)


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
    settings = Settings.resolve(preset, options)
    for name in (name for name, value in options.items() if value is not None):
        if name not in HEAD_OPTIONS:
            raise ValueError(f"{name} has no effect on features: it is an option of fit")
    for name, why in idle_options(options, False, None, caches=False):
        raise ValueError(f"{name} has no effect {why}")
    named = {"train": train, "val": val}
    rows = [labelled_rows(model.head, model.attributes, *own) for own in named.items()]
    sets = _from_arrays(model, *rows[0]), _from_arrays(model, *rows[1])
    check_held_out(model, sets[0].digests, sets[1].digests)
    balanced = model.head.balanced
    means = [features[:, model.head.reader_width :] for features, _, _ in rows]
    earlier = model.head.familiarity
    with relearning(model):
        report = train_head(model, *sets, settings, all_taps=True)
        learn_from_arrays(model, sets, means, earlier)
    _warn_if_unbalanced(model, balanced)
    return report


def _warn_if_unbalanced(model: Model, balanced: dict[str, Any]) -> None:
    if balanced and not model.head.balanced:
        warnings.warn("fit has replaced the balanced reader: balance again", stacklevel=1)


def _run_stages(
    model: Model,
    train: LabelledImages,
    val: LabelledImages,
    first: Settings,
    second: Settings,
    trains_first: bool,
    probes_first: bool,
    finetune: str | None,
) -> FitReport:
    encoded = None
    if probes_first:
        with training_a_copy(model) as copied:
            encoded = cache_features(copied, train, val, first, tapped=not finetune)
            encoded = train_probe(copied, *encoded)
    elif trains_first:
        with training_a_copy(model) as copied:
            # Mirroring may have turned out to keep the labels.
            second = replace(second, flip=bool(train_classifier(copied, train, val, first).flip))
    if finetune:
        return _finetune(model, train, val, second, finetune)
    if encoded is None:
        encoded = cache_features(model, train, val, second)
        if isinstance(model.classifier, Probed) and not trains_first:
            encoded = train_probe(model, *encoded)
    taps = model.head.taps
    earlier_val = encode(model, val, second, taps=taps) if taps else None
    report = train_head(model, *encoded, second, earlier_val)
    learn_from_cache(model, encoded)
    return report


def _finetune(
    model: Model, train: LabelledImages, val: LabelledImages, settings: Settings, how: str
) -> FitReport:
    """The classifier and the UNet together, and then the reader, on taps that no longer move."""
    selection, gains = finetune_classifier(model, train, val, settings, how), {}
    improved, seed = selection.best_step > 0, settings.seed
    if improved and model.method.anchored and not is_untrained(model.head):
        gains["unet"] = drop_unproven(model.head, encode(model, val, settings), seed)
    if model.taps is not None:
        unset: dict[str, Any] = dict.fromkeys(("steps", "epochs", "batch_size", "checkpoint"))
        frozen = replace(settings, flip=selection.flip, **unset)
        encoded = cache_features(model, train, val, frozen)
        last = train_head(model, *encoded, frozen, tuned=True, warn=False)
        learn_from_cache(model, encoded)
        improved, gains = improved or last.improved, gains | last.gains
    return fit_report(model.head, selection.losses, selection.best_step, improved, gains)


def _from_arrays(model: Model, features: Tensor, logits: Tensor, labels: Tensor) -> EncodedSet:
    features, taps = features[:, : model.head.reader_width], model.head.reader_taps
    width, digests = model.head.feature_width, row_digests(features, logits)
    pooled = features[None, :, width:] if taps else None
    return EncodedSet(features[None, :, :width], logits[None], labels, digests, None, pooled, taps)
