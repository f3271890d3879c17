"""Sets the limit of what is familiar, and tells when a whole input is past it."""

import copy
import math
import warnings
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from fastflow.classifier.features import stand_in
from fastflow.common.thresholds import conformal_rank
from fastflow.head.familiarity import MOST_TAPS, Familiarity
from fastflow.head.network import Head
from fastflow.inference.encoded import taps_of
from fastflow.inference.labelled import Observed, is_arrays
from fastflow.inference.population import Population
from fastflow.inputs.datasets import LabelledImages
from fastflow.model.model import Model

# Low, as the false alarms of one group may be five times those of all.
FALSE_ALARMS = 0.005
LEAST_TO_LEARN, MOST_TO_LEARN = 32, 2048  # images
LEAST_FOR_LIMIT = 68  # with n images, a limit flags at least 1 in n + 1 of new ones
LEARNING_SHARE = 0.25  # of the calibration data, where `fit` has not learnt
CLEARANCE = 1e-3  # above the image that sets the limit, which rounding then leaves familiar
# An input is unlike the data if it has so many times the false alarms, and at least this share,
# beyond a chance of one in a thousand.
UNLIKE_FACTOR, UNLIKE_SHARE, UNLIKE_CHANCE = 3, 0.02, 1e-3


class Test(NamedTuple):
    module: Familiarity | None
    familiar: np.ndarray  # for each row of the calibration data
    learnt_from: np.ndarray  # rows that can prove nothing about it


@torch.inference_mode(False)
@torch.no_grad()
def with_limit(test: Familiarity, rows: Tensor, false_alarms: float) -> Familiarity:
    """A copy that flags that share of images like these, none of which it has learnt from."""
    test = copy.deepcopy(test)
    test.limit.zero_()
    test.false_alarms.fill_(1)
    rank = max(1, conformal_rank(len(rows), false_alarms))
    last = test(rows).sort().values[-rank].item()
    test.limit.fill_(last + CLEARANCE * max(1, abs(last)))
    test.false_alarms.fill_(rank / (len(rows) + 1))
    return test


@torch.inference_mode(False)
def _switched(test: Familiarity, on: bool) -> Familiarity:
    """A copy. One that is off keeps its limit for later."""
    test = copy.deepcopy(test)
    test.false_alarms.abs_().mul_(1 if on else -1)
    return test


def with_taps(model: Model, data: Any) -> Model:
    """The model, or a twin of it whose `encode` gives the taps that a new test should read."""
    head, test = model.head, model.head.familiarity
    if is_arrays(data) or model.classifier is None or (test is not None and test.from_fit):
        return model
    images = LabelledImages(data, model.attributes, model.preprocess)
    if images.count is not None and images.count < LEAST_TO_LEARN + LEAST_FOR_LIMIT:
        return model
    taps = tuple(tap._replace(fine=1, grid=1) for tap in taps_of(model, images)[:MOST_TAPS])
    if head.taps == head.reader_taps + taps:
        return model
    if model.quantised:
        warnings.warn(
            "few unfamiliar images will be found, as the int8 graph lacks the layers that tell "
            "them: set model.quantised = None, calibrate, and then quantize again",
            stacklevel=3,
        )
        return model
    twin = cast(Model, stand_in(model, None))
    twin.head.familiarity = Familiarity(head.feature_width, taps).to(model.device)
    return twin


def calibrated(
    head: Head,
    seen: Observed,
    population: Population,
    new: np.ndarray,
    false_alarms: float,
    asked: bool,
) -> Test:
    """The test for data like `seen`, from its `new` rows.

    What `fit` learnt is kept if it describes this data. Otherwise some rows teach a new test, if
    there are enough. `asked` says that `false_alarms` is the user's own.
    """
    old, rows, learnt = head.familiarity, seen.rows(), np.zeros(len(new), bool)
    if old is not None and seen.means is None:
        warnings.warn(
            "these features lack the taps that told what is familiar, so that test is dropped: "
            "calibrate on images, or on the features of model.encode, to keep one like it",
            stacklevel=3,
        )
    old = None if old is None or seen.means is None else _switched(old, bool(false_alarms))
    if not false_alarms:
        return Test(old, ~learnt, learnt)
    own = population.independent(np.flatnonzero(new))
    enough = len(own) >= LEAST_TO_LEARN + LEAST_FOR_LIMIT
    if asked and not enough:
        least = LEAST_TO_LEARN + LEAST_FOR_LIMIT
        raise ValueError(f"false_alarms needs {least} distinct images, and there are {len(own)}")
    test = old if old is not None and (old.from_fit or not enough) else None
    if test is not None and enough:
        flagged = int((test(rows[own]) > 0).sum())
        test = None if _is_unlike(test, flagged, len(own)) else test
    if test is None and enough:
        count = min(MOST_TO_LEARN, max(LEAST_TO_LEARN, int(LEARNING_SHARE * len(own))))
        teaching = population.spare(own, count)
        taps = old.taps if old is not None else ()
        with torch.inference_mode(False):
            test = Familiarity.learn(head.feature_width, taps, rows[teaching])
            test = test.to(head.temperature.device).train(head.training)
        learnt = population.related(teaching)
        own = own[~learnt[own]]
    if test is None:
        return Test(None, ~learnt, learnt)
    if enough:
        test = with_limit(test, rows[own], false_alarms)
    return Test(test, (test(rows) <= 0).cpu().numpy(), learnt)


def unlike_note(model: Model, unfamiliar: int, images: int) -> str | None:
    """What to tell of an input with so many unfamiliar images, if they are too many."""
    test = model.head.familiarity
    if test is None or not _is_unlike(test, unfamiliar, images):
        return None
    usual = test.false_alarms.item()
    data = "calibration data" if model.calibration else "training data"
    void = ", so its coverage, risk and sets are not promised here" * bool(model.calibration)
    return (
        f"This input looks unlike the model's {data}{void}: {unfamiliar} of its {images} images "
        f"are unfamiliar ({unfamiliar / images:.1%}), where {usual:.1%} are usual."
    )


def _is_unlike(test: Familiarity, flagged: int, count: int) -> bool:
    """By Chernoff's bound on a binomial's tail, which needs no import of SciPy."""
    usual = max(UNLIKE_SHARE, UNLIKE_FACTOR * test.false_alarms.item())
    if flagged <= usual * count:
        return False
    parts = ((flagged, usual), (count - flagged, 1 - usual))
    surprise = sum(own * math.log(own / (count * rate)) for own, rate in parts if own)
    return surprise > -math.log(UNLIKE_CHANCE)
