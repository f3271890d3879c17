"""Fits the head to cached features: the temperature, then the reader, then the UNet.

Each part stays only if it does measurably better on `val` than the head without it.
"""

import copy
from dataclasses import replace

import torch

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
    tuned: bool = False,
    warn: bool = True,
) -> FitReport:
    """Give the model the head that validates best, which may be the one that it has.

    Args:
        earlier_val: With the taps of the model's present reader, if `val` has others.
        tuned: Whether the UNet has just been trained with the classifier. It is then trained again
            only to learn how attributes go together behind a new reader.
    """
    check_encoded(model, "train", train)
    check_encoded(model, "val", val)
    earlier, seed = copy.deepcopy(model.head).float().eval(), settings.seed
    head = earlier.blank() if earlier.reader else earlier
    fit_temperature(head, val)
    gains: dict[str, Gain] = {}
    losses: dict[int, float] = {}
    reader, anchored_val, best_step = None, val, 0
    if model.taps is not None:
        shown = settings.progress and parallel.is_main()
        gains["reader"], reader, logits = fit_reader(head, train, val, seed, shown)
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

    model.head.load_state_dict(head.state_dict())
    model.calibration = None
    parallel.share_weights(model.head)
    return fit_report(model.head, losses, best_step, improved, gains, warn)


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
