"""Learns what is familiar from what `fit` has cached: the statistics on train, the limit on val."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from fastflow.head.familiarity import MOST_TAPS, Familiarity
from fastflow.head.reader import Tap
from fastflow.inference.encoded import EncodedSet
from fastflow.inference.familiar import (
    FALSE_ALARMS,
    LEAST_FOR_LIMIT,
    LEAST_TO_LEARN,
    MOST_TO_LEARN,
    with_limit,
)
from fastflow.model.model import Model
from fastflow.training import parallel
from fastflow.training.design import inputs

MOST_FOR_LIMIT = 8192


@contextmanager
def relearning(model: Model) -> Iterator[None]:
    """Training runs without the old test and its taps. A head that it left as it was keeps them."""
    head, earlier = model.head, model.head.familiarity
    if earlier is not None:
        head.familiarity = None
    try:
        yield
    except BaseException:
        head.familiarity = earlier
        raise


def learn_from_cache(model: Model, sets: Sequence[EncodedSet]) -> None:
    """From the first taps that were cached, whichever of them the reader kept."""
    taps = tuple(tap._replace(grid=1) for tap in sets[0].taps[:MOST_TAPS])
    rows = [inputs(data, taps, own) for data, own in zip(sets, _chosen(*sets), strict=True)]
    _learn(model, taps, *rows)


def learn_from_arrays(
    model: Model, sets: Sequence[EncodedSet], means: Sequence[Tensor], earlier: Familiarity | None
) -> None:
    """`means` are each set's values of the earlier test's taps, if it came with them."""
    taps = earlier.taps if earlier and all(own.shape[1] for own in means) else ()
    model.head.familiarity = earlier  # which stays if there are too few rows for a new one
    rows = [
        torch.cat([data.features[0, own], *[values[own]] * bool(taps)], dim=1)
        for data, values, own in zip(sets, means, _chosen(*sets), strict=True)
    ]
    _learn(model, taps, *rows)


def _chosen(train: EncodedSet, val: EncodedSet) -> tuple[Tensor, Tensor]:
    """Distinct images, in the random order of their digests. None is in both."""
    digests, rows = np.unique(train.digests.numpy(), return_index=True)
    others, val_rows = np.unique(val.digests.numpy(), return_index=True)
    val_rows = val_rows[~np.isin(others, digests)]
    return torch.from_numpy(rows[:MOST_TO_LEARN]), torch.from_numpy(val_rows[:MOST_FOR_LIMIT])


def _learn(model: Model, taps: tuple[Tap, ...], train: Tensor, val: Tensor) -> None:
    if len(train) < LEAST_TO_LEARN or len(val) < LEAST_FOR_LIMIT:
        return
    head = model.head
    test = with_limit(Familiarity.learn(head.feature_width, taps, train), val, FALSE_ALARMS)
    test.from_fit.fill_(True)
    head.familiarity = test.to(head.temperature.device).train(head.training)
    parallel.share_weights(head)
