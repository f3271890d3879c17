"""FairCal as published: scikit-learn's KMeans, and one betacal fit for each cluster."""

import warnings
from functools import partial

import numpy as np
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize


class Peer:
    """Tuned: float32 embeddings, one k-means run, and cosines in pieces that stay in the cache."""

    def __init__(self, clusters=100, kept=None):
        self.means, self.kept = KMeans(clusters, n_init=1, random_state=0), kept

    def fit(self, embeddings, pairs, same):
        from betacal import BetaCalibration

        unit = normalize(embeddings.astype(np.float32, copy=False))
        self.means.fit(unit[np.flatnonzero(np.bincount(pairs.ravel()))])
        if self.kept is not None:  # without the centres that FairCal leaves out as templates
            gaps = np.abs(self.means.cluster_centers_[:, None] - self.kept).max(axis=2).min(axis=1)
            self.means.cluster_centers_ = self.means.cluster_centers_[gaps < 1e-4]
        scores, (first, second) = self.scores(unit, pairs)
        self.maps, self.sizes = {}, np.zeros(self.means.n_clusters)
        with warnings.catch_warnings(action="ignore"):
            for k in range(self.means.n_clusters):
                rows = np.flatnonzero((first == k) | (second == k))
                self.sizes[k] = len(rows)
                if 0 < same[rows].sum() < len(rows):
                    self.maps[k] = BetaCalibration("abm").fit(scores[rows], same[rows])
        return self

    def scores(self, unit, pairs):
        parts = (pairs[start : start + 128].T for start in range(0, len(pairs), 128))
        cosines = np.concatenate([np.einsum("ij,ij->i", unit[a], unit[b]) for a, b in parts])
        return (cosines.astype(float) + 1) / 2, self.means.predict(unit).astype(np.int16)[
            pairs.T.copy()
        ]

    def predict_proba(self, embeddings, pairs):
        """NaN for a pair with an image in a cluster that has one class."""
        scores, sides = self.scores(normalize(embeddings.astype(np.float32, copy=False)), pairs)
        found = np.full(sides.shape, np.nan)
        for k, fitted in self.maps.items():
            for side, out in zip(sides, found, strict=True):
                if len(rows := np.flatnonzero(side == k)):
                    out[rows] = fitted.predict(scores[rows])
        return np.average(found, axis=0, weights=self.sizes[sides])


def converge(peer, embeddings, pairs, same):
    """betacal leaves L-BFGS at its default tolerance. Give its regressions a tight one."""
    from unittest import mock

    from sklearn.linear_model import LogisticRegression

    exact = partial(LogisticRegression, solver="newton-cholesky", tol=1e-10)
    with mock.patch("betacal.beta_calibration.LogisticRegression", exact):
        return peer.fit(embeddings, pairs, same)
