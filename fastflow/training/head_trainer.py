"""Fits the head to cached features: the temperature, then the reader, then the UNet.

Each part stays only if it does measurably better on `val` than the head without it.
"""

import copy
import warnings
from dataclasses import replace

import torch

from fastflow.classifier.encoders import Probed
from fastflow.common.labels import listed
from fastflow.head.network import Head, is_untrained
from fastflow.head.reader import Reader
from fastflow.inference.encoded import EncodedSet
from fastflow.model.model import Model
from fastflow.training import parallel
from fastflow.training.design import inputs
from fastflow.training.evidence import Gain
from fastflow.training.features import check_encoded
from fastflow.training.reader_trainer import fit_reader
from fastflow.training.settings import Settings
from fastflow.training.unet_trainer import train_unet
from fastflow.training.validation import FitReport, compare, fit_report, fit_temperature

READ_ROWS = 1024


def train_head(
    model: Model,
    train: EncodedSet,
    val: EncodedSet,
    settings: Settings,
    earlier_val: EncodedSet | None = None,
    *,
    all_taps: bool = False,
    tuned: bool = False,
    warn: bool = True,
) -> FitReport:
    """Give the model the head that validates best, which may be the one that it has.

    Args:
        earlier_val: With the taps of the model's present reader, if `val` has others.
        all_taps: Whether the head must go on taking the taps that the sets have.
        tuned: Whether the UNet has just been trained with the classifier. It is then trained again
            only to learn how attributes go together behind a new reader.
    """
    check_encoded(model, "train", train)
    check_encoded(model, "val", val)
    earlier, seed = copy.deepcopy(model.head).float().eval(), settings.seed
    if model.taps is None or not (all_taps or _may_read(model)):
        earlier.forget_reader()
    head = earlier.blank() if earlier.reader else earlier
    fit_temperature(head, val)
    gains: dict[str, Gain] = {}
    losses: dict[int, float] = {}
    reader, anchored_val, best_step = None, val, 0
    if model.taps is not None:
        gains["reader"], reader, logits = fit_reader(head, train, val, settings, all_taps)
        if logits is not None:
            head, train, anchored_val = (
                head.blank(),
                replace(train, logits=logits),
                read(reader, val),
            )

    if not tuned or (reader and len(head.space.sizes) > 1):
        reads = model.taps is not None
        head, losses, best_step = train_unet(head, train, anchored_val, settings, reads)
    if head.method.anchored and not is_untrained(head):
        gains["unet"], real = compare((head.blank(), anchored_val), (head, anchored_val), seed)
        head, best_step = (head, best_step) if real else (head.blank(), 0)
    head.reader, improved = reader, bool(reader or best_step)
    if head.method.anchored and not is_untrained(earlier):
        before = earlier, read(earlier.reader, earlier_val or val)
        gains["refit"], real = compare(before, (head, anchored_val), seed)
        head, best_step, improved = (head, best_step, True) if real else (earlier, 0, False)

    if all_taps and train.taps and head.reader is None:
        head.reader = Reader(head.feature_width, train.taps, head.space.width)

    model.head.load_state_dict(head.state_dict())
    model.calibration = None
    parallel.share_weights(model.head)
    if warn and improved:
        _warn_of_surprises(model, train, bool(settings.focus) and not best_step)
    return fit_report(model.head, losses, best_step, improved, gains, warn)


def _may_read(model: Model) -> bool:
    """Whether `taps=` still allows what the head reads."""
    names = [tap.layer for tap in model.head.taps]
    if isinstance(model.classifier, Probed):
        names = [name.removeprefix("encoder.") for name in names]
    return model.taps == "auto" or set(names) <= set(model.taps or ())


def _warn_of_surprises(model: Model, train: EncodedSet, idle_focus: bool) -> None:
    if idle_focus:
        warnings.warn(
            "focus had no effect: it is the UNet's, and only the reader was kept", stacklevel=1
        )
    for (attribute, classes), labels in zip(model.attributes.items(), train.labels.T, strict=True):
        present = set(labels.unique().tolist())
        if absent := [name for i, name in enumerate(classes) if i not in present]:
            warnings.warn(
                f"train has no image whose {attribute!r} is {listed(absent)}, so the head has "
                "learnt not to answer that",
                stacklevel=1,
            )


def drop_unproven(head: Head, val: EncodedSet, seed: int) -> Gain:
    """Of a UNet that was trained together with the classifier."""
    gain, real = compare((head.blank(), val), (head, val), seed)
    if not real:
        head.load_state_dict(head.blank().state_dict())
    parallel.share_weights(head)
    return gain


@torch.no_grad()
def read(reader: Reader | None, data: EncodedSet) -> EncodedSet:
    """With the reader's logits for the classifier's."""
    if reader is None:
        return data
    parts = torch.arange(len(data.labels), device="cpu").split(READ_ROWS)
    logits = [reader(inputs(data, reader.taps, rows), data.logits[0, rows]) for rows in parts]
    return replace(data, logits=torch.cat(logits).cpu()[None])
