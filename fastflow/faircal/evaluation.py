"""`evaluate`: methods side by side, each on pairs that it was not fitted to."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
from sklearn.base import clone

from fastflow.audit.groups import EVERYONE, code_groups
from fastflow.common.checks import check_limit
from fastflow.common.labels import listed
from fastflow.faircal.base import Calibrator
from fastflow.faircal.groups import by_index, side_groups
from fastflow.faircal.measures import MIXED
from fastflow.faircal.methods import METHODS
from fastflow.faircal.pairing import deal, linked
from fastflow.faircal.report import VerificationReport
from fastflow.faircal.vectors import BadVector, as_matrix, as_pairs, as_same

FOLDS = 5  # where none are given
MAX_FOLDS = 100


def evaluate(
    embeddings: Any,
    pairs: Any,
    same: Any,
    *,
    groups: Any = None,
    folds: Any = None,
    methods: Sequence[str] | Mapping[str, Calibrator] | None = None,
    refit: bool = True,
    seed: int = 0,
) -> VerificationReport:
    """Cross-validate calibrators, and measure accuracy, calibration and error rates by group.

    Args:
        groups: One for each image, one for each pair, or [pairs, 2].
        folds: Each pair's fold. By default identities are dealt into five, and the pairs that
            join two folds are left out.
        methods: Calibrators by name, or names from `METHODS`: by default all. Oracle and GST
            are left out where there are no groups.
        refit: False takes fitted calibrators as they are, and scores every pair.
    """
    if not refit and folds is not None:
        raise ValueError("folds has no effect with refit=False, which scores every pair")
    same, groups, folds = by_index(embeddings, pairs, same=same, groups=groups, folds=folds)
    matrix = as_matrix(embeddings)
    pairs = as_pairs(pairs, len(matrix))
    same = as_same(same, len(pairs))
    if same.all() or not same.any():
        raise ValueError("evaluating needs both matches and impostors among the pairs")
    sides, names = np.zeros(pairs.T.shape, np.int32), [EVERYONE]
    if groups is not None:
        sides, names = side_groups(groups, pairs, len(matrix))
    chosen, notes = _methods(methods), []
    fold, fold_names = np.zeros(len(pairs), int), [EVERYONE]
    identities = linked(pairs, same, len(matrix))
    if refit and folds is None:
        first, second = deal(identities, FOLDS, seed).take(pairs.T)
        kept = first == second
        if not kept.all():
            notes.append(
                f"No folds were given, so identities were dealt into {FOLDS}. That leaves out the "
                f"{(~kept).sum():,} impostor pairs that join two folds."
            )
        pairs, same, sides, folds = pairs[kept], same[kept], sides[:, kept], first[kept] + 1
    if refit:
        fold, fold_names = _folds(folds, len(pairs))
        if shared := (_fold_counts(pairs.T, fold, len(matrix)) > 1).sum():
            notes.append(
                f"{shared:,} images are in more than one fold, which may flatter the clusters."
            )

    def held_out(name: str, method: Calibrator) -> np.ndarray:
        def groups_of(rows: np.ndarray) -> np.ndarray | None:
            if not method.needs_groups or groups is None:
                return None
            codes = sides.compress(rows, axis=1).T
            return codes if refit else np.array(names, object)[codes]

        found = np.empty(len(pairs))
        for index, title in enumerate(fold_names):
            test, fitted = fold == index, method
            try:
                if refit:
                    rest = pairs.compress(~test, axis=0), same[~test], groups_of(~test)
                    fitted = clone(method).fit(matrix, *rest)
                tested = pairs.compress(test, axis=0)
                found[test] = fitted.predict_proba(matrix, tested, groups_of(test))[:, 1]
            except BadVector:
                raise
            except ValueError as error:
                raise ValueError(f"{name}, on fold {title}: {error}" if refit else error) from error
        return found

    scores = {}
    for name, method in chosen.items():
        optional = refit and method.needs_groups and len(chosen) > 1
        if optional and len(names) == 1:
            continue
        if optional and (lone := [*compress(names, _fold_counts(sides, fold, len(names)) == 1)]):
            notes.append(f"{name} is left out, as only one fold has the group {listed(lone, 3)}.")
        else:
            scores[name] = held_out(name, method)
    if not scores:
        raise ValueError(f"{listed(list(chosen))} need groups, each in at least two folds")
    group = np.where(sides[0] == sides[1], sides[0], len(names))
    people = identities.take(pairs.T)
    return VerificationReport(scores, same, group, [*names, MIXED], fold, fold_names, notes, people)


def _methods(methods: Sequence[str] | Mapping[str, Calibrator] | None) -> Mapping[str, Calibrator]:
    if methods is None:
        methods = list(METHODS)
    if isinstance(methods, Mapping) and methods:
        return methods
    names = [methods] if isinstance(methods, str) else methods
    if not isinstance(names, Sequence) or not names or any(name not in METHODS for name in names):
        raise ValueError(
            f"methods must be a dict of calibrators, or names from {listed(list(METHODS))}"
        )
    return {name: METHODS[name]() for name in names}


def _folds(folds: Any, pairs: int) -> tuple[np.ndarray, list[str]]:
    fold, names = code_groups(folds)
    check_limit("the number of folds", len(names), MAX_FOLDS)
    if fold.shape != (pairs,):
        raise ValueError(f"folds has shape {list(fold.shape)}: give one for each of {pairs} pairs")
    if len(names) < 2:
        raise ValueError("cross-validation needs at least two folds, and all the pairs are in one")
    return fold, names


def _fold_counts(sides: np.ndarray, fold: np.ndarray, count: int) -> np.ndarray:
    """How many folds each of `count` images or groups is in, from their [2, pairs] indices."""
    present = np.zeros((fold.max() + 1, count), bool)
    present[fold, sides] = True
    return present.sum(axis=0)
