"""Pairs from identities, and identities from pairs."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fastflow.common.arrays import as_array
from fastflow.common.checks import check_limit, positive_integer
from fastflow.faircal.vectors import MAX_PAIRS
from fastflow.inputs.series import aligned

MATCHES_EACH = 300  # all the pairs of 25 images. More would let a few people outweigh the rest.
IMPOSTORS_PER_MATCH = 3
FEWEST_IMPOSTORS = 100_000  # 100 false matches at a rate of 0.1%


def deal(identities: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Each image's fold, with all the images of an identity in one."""
    return (np.random.default_rng(seed).permutation(identities.max() + 1) % folds)[identities]


def linked(pairs: np.ndarray, same: np.ndarray, images: int) -> np.ndarray:
    """Each image's identity, as far as chains of matching pairs show it."""
    left, right = pairs.compress(same, axis=0).T
    graph = coo_array((np.ones(len(left), bool), (left, right)), (images, images))
    return connected_components(graph, directed=False)[1]


def make_pairs(
    identities: Any, *, folds: int = 1, impostors: int | None = None, seed: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pairs, whether each is a match, and its fold, from each image's identity.

    Args:
        folds: No identity is in two folds, and no pair joins two.
        impostors: How many to draw: by default 3 for each match and at least 100,000, or all.
    """
    given = as_array(aligned(identities, None, "identities"))
    if given.ndim != 1 or not len(given):
        raise ValueError(f"identities has shape {list(given.shape)}: give one for each image")
    codes, names = pd.factorize(given)
    if (missing := (codes < 0) | (given == "")).any():
        raise ValueError(f"image {missing.argmax()} has no identity")
    if len(names) < 2 * positive_integer("folds", folds):
        raise ValueError(f"{len(names)} identities are too few: each of {folds} folds needs two")
    generator, fold = np.random.default_rng(seed), deal(codes, folds, seed)
    people = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1])
    count = sum(min(len(own) * (len(own) - 1) // 2, MATCHES_EACH) for own in people)
    if not count:
        raise ValueError("no identity has two images, so there is no matching pair")
    if impostors is None:
        impostors = max(IMPOSTORS_PER_MATCH * count, FEWEST_IMPOSTORS)
    check_limit("the number of pairs", count + positive_integer("impostors", impostors), MAX_PAIRS)
    found = [
        own[_draw(np.arange(1, len(own) + 1), len(own), MATCHES_EACH, generator)]
        for own in people
        if len(own) > 1
    ]
    # In order of fold and identity, an image's impostors run from its identity's end to its fold's.
    keys = fold * len(names) + codes
    order = keys.argsort(kind="stable")
    starts, ends = (np.searchsorted(k[order], k[order], side="right") for k in (keys, fold))
    pairs = np.concatenate([*found, order[_draw(starts, ends, impostors, generator)]])
    return pairs, np.arange(len(pairs)) < count, fold[pairs[:, 0]] + 1


def _draw(starts: np.ndarray, ends: Any, most: int, generator: np.random.Generator) -> np.ndarray:
    """Up to `most` distinct (i, j), with j from starts[i] up to ends[i]."""
    reach = (ends - starts).cumsum()
    picks = np.sort(generator.choice(reach[-1], min(most, reach[-1]), replace=False, shuffle=False))
    left = np.searchsorted(reach, picks, side="right")
    return np.stack([left, (ends - reach)[left] + picks], axis=1)
