"""Generated embeddings of a biased face model, for tests and benchmarks."""

from typing import NamedTuple

import numpy as np

from fastflow.faircal import make_pairs


class Faces(NamedTuple):
    embeddings: np.ndarray
    pairs: np.ndarray
    same: np.ndarray
    groups: np.ndarray  # of the images
    folds: np.ndarray


def faces(
    people=800,
    each=25,
    width=512,
    impostors=680_000,
    packing=(0.1, 0.2, 0.3, 0.45),
    noise=1.0,
    folds=5,
    seed=0,
) -> Faces:
    """`packing` is, for each group, the share of a person's vector that the whole group has.

    People differ in 48 directions at most, as trained embeddings use few of theirs, and images
    differ in quality. Impostors come from one group, as in RFW.
    """
    rng, rank = np.random.default_rng(seed), min(width, 48)
    basis = np.linalg.qr(rng.normal(size=(width, rank)))[0].T

    def directions(count):
        return rng.normal(size=(count, rank)) @ basis / np.sqrt(rank)

    group = np.arange(people) % len(packing)
    share = np.array(packing)[group, None]
    centres = np.sqrt(share) * basis[group] + np.sqrt(1 - share) * directions(people)
    person = np.repeat(np.arange(people), each)
    embeddings = centres.astype(np.float32)[person]
    blur = noise * np.sqrt((1 - share[person]) / width) * rng.lognormal(0, 0.35, (len(person), 1))
    embeddings += blur.astype(np.float32) * rng.standard_normal(embeddings.shape, np.float32)
    parts = []
    for own in range(len(packing)):
        rows = np.flatnonzero(group[person] == own)
        count = impostors // len(packing)
        pairs, same, fold = make_pairs(person[rows], folds=folds, impostors=count, seed=seed)
        parts.append((rows[pairs], same, fold))
    pairs, same, fold = map(np.concatenate, zip(*parts, strict=True))
    return Faces(embeddings, pairs, same, group[person], fold)
