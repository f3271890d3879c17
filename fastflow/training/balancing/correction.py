"""Fits what to add to one attribute's logits, and cross-validates the whole of that procedure."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax
from torch import Tensor

from fastflow.head.network import LOWEST_LOG_PRIOR
from fastflow.head.reader import run_layers
from fastflow.head.space import Space
from fastflow.inference.encoded import EncodedSet
from fastflow.training.balancing.cells import FOLDS, Cells
from fastflow.training.design import Design, Scaling, all_rows
from fastflow.training.loss import cross_entropy
from fastflow.training.ridge import Layers, Ridge
from fastflow.training.validation import best_temperature

PENALTIES = (0.1, 0.01, 0.003, 0.001)
STEPS = np.linspace(1, 0, 41).tolist()  # the shares of a correction that a cap chooses from
# A point of overall accuracy is worth this many of the worst cell's.
EXCHANGE = 0.75
# Accuracy and the worst of the cells are made smooth: over 1/4 of a logit, and over 10 points.
SHARPNESS, FOCUS = 4.0, 10.0
LONGEST, FURTHEST = 1.4, 1.0  # that the regression is stretched, and a class's logit is moved

Folds = frozenset[int]


class Correction(NamedTuple):
    """The new logits are (log-probabilities + weight·standardised features + bias)/temperature."""

    scaling: Scaling
    weight: Tensor
    bias: Tensor
    temperature: float

    def on(self, mean: Tensor, deviation: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and the bias for features that are standardised in another way."""
        raw = self.weight / self.scaling.deviation
        return raw * deviation, self.bias + raw @ (mean - self.scaling.mean)


class Choice(NamedTuple):
    """step·(stretch·the regression's logits + shift) is added."""

    penalty: int  # its index
    stretch: float
    shift: Tensor
    step: float

    def of(self, logits: Tensor) -> Tensor:
        return self.step * (self.stretch * logits + self.shift)


@dataclass(frozen=True)
class Attribute:
    """What the model makes of one attribute now, on some images."""

    features: Tensor
    scaling: Scaling
    log_probs: Tensor  # of the reader, or else of the classifier
    right: np.ndarray  # with the UNet too
    cells: Cells


class Refit:
    """Ridge regression on the features, from the model's own answers, with cells weighted alike.

    Taps would overfit, as the rarest cell may have twenty images. A `Choice` is made by
    cross-validation, so `held_out` makes it again without each fold.
    """

    def __init__(self, given: Attribute, max_price: float | None, guessed: bool, seed: int) -> None:
        """With no cap, groups that are `guessed` may not cost any of the classes' mean recall."""
        self.given, self.cells, self.max_price = given, given.cells, max_price
        self.guessed, self.folds = guessed, self.cells.folds(seed)
        self.space = Space((given.log_probs.shape[1],))
        self.start = given.log_probs.clamp(min=LOWEST_LOG_PRIOR)
        self.labels = torch.from_numpy(self.cells.labels)[:, None]
        self.weights = torch.from_numpy(self.cells.weights).float()
        unnamed = torch.zeros_like(self.labels[:, 0])
        self.data = EncodedSet(
            given.features[None], self.start[None], self.labels, unnamed, self.weights
        )
        self.inputs = self._design(Folds()).take(all_rows(self.data))
        self._fits: dict[Folds, list[Layers]] = {}

    def held_out(self) -> np.ndarray:
        """Whether each image is answered rightly by a correction that owes nothing to its fold."""
        right = np.zeros_like(self.given.right)
        for fold, rows in self._folds(Folds()):
            choice = self._choose(without := Folds([fold]))
            logits = run_layers(self.inputs[rows], *self._fit(without)[choice.penalty])
            right[rows] = self._right(rows, choice.of(logits))
        return right

    def correction(self) -> Correction:
        """From all the images."""
        choice = self._choose(Folds())
        (weight,), (bias,) = self._fit(Folds())[choice.penalty]
        logits = self.given.log_probs + choice.of(self._crossed(Folds(), choice.penalty))
        # Half a correction suits images that are halfway to being evenly spread.
        weights = self.weights[:, None] ** choice.step
        temperature = best_temperature(logits.double(), self.labels[:, 0], weights)
        weight = choice.step * choice.stretch * weight
        return Correction(self.given.scaling, weight, choice.of(bias), temperature)

    def _choose(self, without: Folds) -> Choice:
        rows = self._rows(without)
        crossed = [self._crossed(without, penalty)[rows] for penalty in range(len(PENALTIES))]
        losses = [
            cross_entropy(self.space, self.start[rows] + own, self.labels[rows]) for own in crossed
        ]
        penalty = int((torch.stack(losses) @ self.weights[rows]).argmin())
        whole = Choice(penalty, *self._aim(rows, crossed[penalty]), 1)
        added = whole.of(crossed[penalty])
        step = next((s for s in STEPS if self._affordable(rows, self._right(rows, s * added))), 0)
        return whole._replace(step=step)

    def _aim(self, rows: np.ndarray, logits: Tensor) -> tuple[float, Tensor]:
        """The stretch and shift that suit the worst cell, which equal weights still leave short."""
        start, added = (own.double().numpy() for own in (self.start[rows], logits))
        cells, truth = self.cells, (np.arange(len(rows)), self.cells.labels[rows])

        def objective(numbers: np.ndarray) -> tuple[float, np.ndarray]:
            probs = softmax(SHARPNESS * (start + numbers[0] * added + numbers[1:]), axis=1)
            right = probs[truth]
            rates = cells.rates(right, rows)
            lacks = np.where(cells.judged, -FOCUS * rates.value, -np.inf)
            by_cell = softmax(lacks) / np.maximum(rates.count, 1)
            by_right = SHARPNESS * right * (by_cell[cells.index[rows]] + EXCHANGE / len(rows))
            probs[truth] -= 1
            slopes = probs * by_right[:, None]
            loss = logsumexp(lacks) / FOCUS - EXCHANGE * right.mean()
            return loss, np.append((slopes * added).sum(), slopes.sum(axis=0))

        classes = self.space.width
        bounds = [(0, LONGEST), *[(-FURTHEST / 2, FURTHEST / 2)] * classes]
        first = np.append(1.0, np.zeros(classes))
        found = minimize(objective, first, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-5).x
        return float(found[0]), torch.from_numpy(found[1:]).float()

    def _affordable(self, rows: np.ndarray, right: np.ndarray) -> bool:
        lost = self.given.right[rows].astype(float) - right
        if self.max_price is not None:
            # With a standard error to spare, so that the cap tends to hold on new images too.
            return bool(lost.mean() + lost.std() / np.sqrt(len(rows)) <= self.max_price)
        labels = self.cells.labels[rows]
        return not self.guessed or bool((lost / np.bincount(labels)[labels]).sum() <= 0)

    def _crossed(self, without: Folds, penalty: int) -> Tensor:
        """The regression's logits for the other folds, each with itself left out as well."""
        logits = torch.zeros_like(self.start)
        for fold, rows in self._folds(without):
            logits[rows] = run_layers(self.inputs[rows], *self._fit(without | {fold})[penalty])
        return logits

    def _fit(self, without: Folds) -> list[Layers]:
        if without not in self._fits:
            ridge = Ridge(self.space, self._design(without), self.start.__getitem__)
            self._fits[without] = [ridge.fit(penalty) for penalty in PENALTIES]
        return self._fits[without]

    def _design(self, without: Folds) -> Design:
        rows = torch.from_numpy(self._rows(without))
        return Design(self.data, (), self.given.scaling, rows, rows.device)

    def _rows(self, without: Folds) -> np.ndarray:
        return np.flatnonzero(~np.isin(self.folds, list(without)))

    def _folds(self, without: Folds) -> Iterator[tuple[int, np.ndarray]]:
        return ((k, np.flatnonzero(self.folds == k)) for k in range(FOLDS) if k not in without)

    def _right(self, rows: np.ndarray, added: Tensor) -> np.ndarray:
        return (self.start[rows] + added).argmax(dim=1).numpy() == self.cells.labels[rows]
