"""Scores of named images, as tables of bounded size: listed pairs, or probes against a gallery."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from fastflow.common.checks import positive_integer
from fastflow.common.tensors import slices
from fastflow.faircal.base import Calibrator
from fastflow.faircal.files.embeddings import Embeddings
from fastflow.faircal.files.pairs import Pairs
from fastflow.faircal.files.protocol import naming_images

TABLE_ROWS = 1 << 18

Scored = tuple[np.ndarray, np.ndarray, np.ndarray]  # rows on each side, and probabilities


def score_pairs(
    calibrator: Calibrator, embeddings: Embeddings, pairs: Pairs
) -> Iterator[pd.DataFrame]:
    """The pairs in order, as file1, file2, probability and, with a set threshold, accepted."""
    with naming_images(embeddings):
        scores = calibrator.predict_proba(embeddings.vectors, pairs.pairs, pairs.groups)[:, 1]
    left, right = pairs.pairs.T
    parts = ((left[own], right[own], scores[own]) for own in slices(len(scores), TABLE_ROWS))
    return _tables(calibrator, embeddings, embeddings, parts)


def search_gallery(
    calibrator: Calibrator, probes: Embeddings, gallery: Embeddings, *, top: int | None = None
) -> Iterator[pd.DataFrame]:
    """Each probe's `top` matches, best first, or its scores against the gallery in order.

    The columns are those of `score_pairs`, and one probe's rows are all in one table.
    """
    size = len(gallery.vectors)
    kept = size if top is None else min(positive_integer("top", top), size)
    for side in (probes, gallery):  # one at a time, so that a bad vector's file is known
        with naming_images(side):
            groups = side.groups and side.groups[:1], side.groups
            calibrator.best_matches(side.vectors[:1], side.vectors, groups)

    def score(part: slice) -> Scored:
        vectors = probes.vectors[part]
        groups = probes.groups and probes.groups[part], gallery.groups
        if top:
            rows, scores = calibrator.best_matches(vectors, gallery.vectors, groups, top=top)
        else:
            rows, scores = np.tile(np.arange(size), len(vectors)), np.empty((len(vectors), size))
            calibrator.score_gallery(vectors, gallery.vectors, groups, out=scores)
        return part.start + np.arange(len(vectors)).repeat(kept), rows.ravel(), scores.ravel()

    parts = slices(len(probes.vectors), max(1, TABLE_ROWS // kept))
    return _tables(calibrator, probes, gallery, map(score, parts))


def column_types(calibrator: Calibrator) -> dict[str, type]:
    types: dict[str, type] = {"file1": str, "file2": str, "probability": float}
    return types if calibrator.fpr_ is None else types | {"accepted": bool}


def _tables(
    calibrator: Calibrator, first: Embeddings, second: Embeddings, parts: Iterable[Scored]
) -> Iterator[pd.DataFrame]:
    names = [
        np.array([*map(side.name, range(len(side.vectors)))], object) for side in (first, second)
    ]
    for left, right, scores in parts:
        # As objects, since pandas' own text cannot hold a file name that is not UTF-8.
        table = pd.DataFrame({"file1": names[0][left], "file2": names[1][right]}, dtype=object)
        table = table.assign(probability=scores, accepted=scores > calibrator.threshold_)
        yield table[list(column_types(calibrator))]
