"""From calibration pairs to maps, and to the impostors' probabilities that set thresholds."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from fastflow.common.thresholds import for_false_positives
from fastflow.faircal.beta import Beta
from fastflow.faircal.maps import Maps, shifted
from fastflow.faircal.steps import Steps
from fastflow.faircal.tally import FINE, FOLDS, Grid, Sample

CALIBRATIONS = ("beta", "isotonic", "binning")
HELD_OUT_PAIRS = 60_000  # the most that a strength is validated on
MARGIN = 2  # standard errors that are taken off a gain, so that weak evidence moves the maps little
# The weakest strength wins that keeps this share of the best one's gain over the global map.
# Shrinkage leaves the same bias in all of a group's clusters, whereas their noise averages out.
KEPT_GAIN = 0.7
PATIENCE = 2  # strengths in a row that may fail to do so


class Fitted(NamedTuple):
    maps: Maps
    impostors: np.ndarray  # their probabilities, from maps that were fitted without them
    strengths: tuple[float, ...] = ()


def fit_maps(
    sample: Sample, calibration: str, bins: int, strength: float | None, seed: int
) -> Fitted:
    """A map for each cluster. With no `strength`, cross-validation over identities picks it."""
    grid, smooth = Grid(sample), calibration == "beta"
    parts = FINE if smooth else 1
    knots, counts = grid.finer(parts), grid.by_cluster(parts)
    learner = (
        Beta(knots, counts[-1]) if smooth else Steps(bins if calibration == "binning" else None)
    )

    def as_maps(values: np.ndarray) -> Maps:
        rows = values.reshape(-1, values.shape[-1])
        sizes = np.resize(sample.sizes, len(rows))
        return Maps(
            torch.tensor(rows), torch.tensor(sizes), None if smooth else torch.tensor(knots)
        )

    impostors = np.flatnonzero(~sample.same)
    if sample.clusters == 1:  # one rising map keeps the order of the scores, so it flatters none
        maps = as_maps(learner.fit(knots, counts[-1:], (0.0,) * len(learner.strength_grids)))
        return Fitted(maps, maps.listed(*sample.held_out(impostors)).numpy())

    training = grid.by_fold()
    best = tuple(choices[0] if strength is None else strength for choices in learner.strength_grids)
    values = learner.fit(grid.knots, training, best, tolerance=0.01)
    if strength is None:
        rows, pairs = np.arange(len(sample.same)), len(sample.same)
        if pairs > HELD_OUT_PAIRS:
            rows = np.sort(np.random.default_rng(seed).choice(pairs, HELD_OUT_PAIRS, replace=False))
        held_out, same = sample.held_out(rows), sample.same[rows]
        plain, highest = learner.losses(as_maps(values).listed(*held_out).numpy(), same), 0.0
        for axis, choices in enumerate(learner.strength_grids):
            tried, failures = values, 0
            for choice in choices[1:]:
                strengths = (*best[:axis], choice, *best[axis + 1 :])
                tried = learner.fit(grid.knots, training, strengths, tried, tolerance=0.1)
                gains = plain - learner.losses(as_maps(tried).listed(*held_out).numpy(), same)
                gain = gains.mean() - MARGIN * gains.std() / len(gains) ** 0.5
                highest = max(highest, gain)
                if gain > KEPT_GAIN * highest:
                    best, values, failures = strengths, tried, 0
                elif (failures := failures + 1) == PATIENCE:
                    break
    final = learner.fit(knots, counts[:-1], best, values.mean(axis=0) if any(best) else None)
    return Fitted(as_maps(final), as_maps(values).listed(*sample.held_out(impostors)).numpy(), best)


def _offsets(sample: Sample, impostors: np.ndarray, fpr: float) -> np.ndarray:
    """[FOLDS + 1, clusters]: without each fold, and then with them all."""
    impostors = impostors[sample.cosines[impostors].argsort()]
    scores, (first, second) = (
        sample.cosines[impostors].astype(float),
        sample.sides.take(impostors, 1),
    )
    overall, folds = for_false_positives(scores, fpr), sample.folds[:, impostors]
    offsets = np.zeros((FOLDS + 1, sample.clusters))
    for k in range(sample.clusters):
        rows = np.flatnonzero((first == k) | (second == k))
        for fold in range(FOLDS + 1):
            if len(kept := rows[(folds.take(rows, 1) != fold).all(axis=0)]):
                offsets[fold, k] = for_false_positives(scores[kept], fpr) - overall
    return offsets


def fit_offsets(sample: Sample, fpr: float, calibration: str, bins: int) -> Fitted:
    """Each cluster's threshold for `fpr` less the global one, and one map of the shifted scores."""
    impostors = np.flatnonzero(~sample.same)
    offsets = _offsets(sample, impostors, fpr)
    final = torch.tensor(offsets[-1])
    left, right = torch.from_numpy(sample.sides)
    moved = shifted(torch.from_numpy(sample.cosines), left, right, final).numpy()
    together = replace(sample, cosines=moved, sides=np.zeros_like(sample.sides), clusters=1)
    maps = fit_maps(together, calibration, bins, 0, 0).maps
    cosines, unseen_sides = sample.held_out(impostors)
    others = torch.tensor(offsets[:-1].ravel())
    unseen = shifted(cosines, unseen_sides[0], unseen_sides[1], others) * (1 + others.abs().max())
    probabilities = maps.listed(unseen / (1 + final.abs().max()), unseen_sides).numpy()
    return Fitted(replace(maps, sizes=torch.tensor(sample.sizes), offsets=final), probabilities)
