"""`FlowClassifier`: a linear probe and a head, as a scikit-learn estimator."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from fastflow.inference.encoded import EncodedSet
from fastflow.inference.sample import sample_features
from fastflow.model.model import Model
from fastflow.sampler.options import Options
from fastflow.sampler.result import Result
from fastflow.training.head_trainer import train_head
from fastflow.training.probe import fit_linear, with_logits
from fastflow.training.settings import Settings
from fastflow.training.split import split_rows

# Up to this many rows, training takes a step for each. Early stopping would wait about as long.
FEW_ROWS = 400
# A step moves the head's gates in proportion to the number of features, so fewer than its rate was
# chosen for need a higher one. At 1e-2, training on two features was unstable.
USUAL_WIDTH, MAX_RATE = 512, 3e-3


class FlowClassifier(ClassifierMixin, BaseEstimator):
    """Classifies rows of features. A linear probe gives logits, and the head corrects them.

    Args:
        method, anchored: As for `Model`.
        n: The draws behind each probability.
        max_iter: Steps of training for the UNet. By default, until validation stops improving.
        validation_fraction: The share of rows that sets the probe's penalty and the temperature,
            and picks the head's weights.
        random_state: For that split and for training.
        device: Where the head trains and runs.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns.
        model_: The head, as a `Model`.
        report_: What training did, as a `FitReport`.
    """

    def __init__(
        self,
        *,
        method: str = "ccfm",
        anchored: bool = True,
        n: int = 100,
        max_iter: int | None = None,
        validation_fraction: float = 0.15,
        random_state: int | np.random.RandomState | None = 0,
        device: str = "cpu",
    ) -> None:
        self.method = method
        self.anchored = anchored
        self.n = n
        self.max_iter = max_iter
        self.validation_fraction = validation_fraction
        self.random_state = random_state
        self.device = device

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> "FlowClassifier":
        """A row of weight 2 counts as two copies of it, and one of weight 0 as none."""
        if not 0 < self.validation_fraction < 1:
            raise ValueError("validation_fraction must lie between 0 and 1")
        rows, labels = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(labels)
        weights = _weights(sample_weight, len(rows))
        classes, labels = np.unique(labels[weights > 0], return_inverse=True)
        if len(classes) < 2:
            raise ValueError("y has only one class among the rows that have weight")
        # Copies of a row become one, so they stay on one side of the split, in any order.
        distinct, row_ids = np.unique(rows[weights > 0], axis=0, return_inverse=True)
        pairs, pair_ids = np.unique(np.c_[row_ids, labels], axis=0, return_inverse=True)
        weights = np.bincount(pair_ids.ravel(), weights[weights > 0])
        row_ids, labels = pairs.T

        scaler = StandardScaler().fit(distinct[row_ids], sample_weight=weights)
        features = _features(scaler, distinct[row_ids]).float()
        model = Model.from_features(
            features.shape[1], list(classes), method=self.method, anchored=self.anchored
        ).to(self.device)
        Options.resolve(model.default_solver, None, self.n, None, None, None)
        seed = int(check_random_state(self.random_state).randint(2**31))
        try:
            sides = split_rows(labels.tolist(), row_ids.tolist(), self.validation_fraction, seed)
        except ValueError:  # with one row of each class, there is none to spare
            sides = ([*range(len(labels))],) * 2
        train, val = (_encoded(features[side], labels[side], weights[side]) for side in sides)

        few = self.anchored and len(labels) <= FEW_ROWS
        steps = len(labels) if few and self.max_iter is None else self.max_iter
        lr = float(np.clip(Settings.lr * USUAL_WIDTH / features.shape[1], Settings.lr, MAX_RATE))
        settings = Settings(steps=steps, lr=lr, seed=seed, progress=False)
        with torch.inference_mode(False), torch.enable_grad():
            probe = fit_linear(model.space, train, val, model.device)
            train, val = with_logits(train, *probe), with_logits(val, *probe)
            # The probe alone is a fine answer, and `report_` says when it is the one.
            self.report_ = train_head(model, train, val, settings, warn=False)
        self.classes_, self.model_, self.n_iter_ = classes, model, max(self.report_.losses)
        self._scaler, self._probe = scaler, probe
        return self

    def sample(self, X: ArrayLike, n: int | None = None, **options: Any) -> Result:
        """Draw labels for each row. The options are those of `fastflow.sample`."""
        check_is_fitted(self, "model_")
        features = _features(self._scaler, validate_data(self, X, dtype=np.float64, reset=False))
        # In float64, so that a row's logits round to the same numbers in any batch.
        logits = torch.nn.functional.linear(features, *(part.double() for part in self._probe))
        return sample_features(self.model_, features, logits, self.n if n is None else n, **options)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        probs = self.sample(X, keep_draws=False).probs.cpu().double().numpy()
        return probs / probs.sum(axis=1, keepdims=True)

    def predict(self, X: ArrayLike) -> np.ndarray:
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]


def _weights(given: Any, count: int) -> np.ndarray:
    if given is None or np.isscalar(given):
        given = np.full(count, 1.0 if given is None else given)
    weights = check_array(
        given, ensure_2d=False, dtype=float, ensure_non_negative=True, input_name="sample_weight"
    )
    if weights.shape != (count,):
        raise ValueError(f"sample_weight has shape {weights.shape}, and X has {count} rows")
    if not weights.any():
        raise ValueError("sample_weight is zero for every row")
    return weights


def _features(scaler: StandardScaler, rows: np.ndarray) -> Tensor:
    # The head normalises each row. Two constants let it still tell the row's mean and spread,
    # which for a few columns are most of what there is.
    constants = np.broadcast_to([1.0, -1.0], (len(rows), 2))
    return torch.from_numpy(np.hstack([np.asarray(scaler.transform(rows)), constants]))


def _encoded(features: Tensor, labels: np.ndarray, weights: np.ndarray) -> EncodedSet:
    """With no logits yet, and no digests."""
    none = torch.empty(0)
    shares = torch.from_numpy(weights / weights.max()).float()
    return EncodedSet(features[None], none, torch.from_numpy(labels)[:, None], none, shares)
